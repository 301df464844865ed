"""The model shapes that are measured, as experiment configs."""

from typing import Any

from olmo_hybrid.checkpoint.native.classes import CLASS, CLASSES
from olmo_hybrid.configs import example_config

Config = dict[str, Any]


def hybrid(width: int, heads: int, layers: int, mlp: int, vocab: int = 100_352) -> Config:
    """The 7B recipe at another size."""
    config = example_config("hybrid-7b")
    ids = {"vocab_size": vocab, "eos_token_id": vocab - 2, "pad_token_id": vocab - 1}
    config["dataset"]["tokenizer"] = ids
    model = config["model"]
    model |= {"d_model": width, "n_layers": layers, "vocab_size": vocab}
    for block in model["block"].values():
        block["sequence_mixer"]["n_heads"] = heads
        block["feed_forward"]["hidden_size"] = mlp
    model["block"]["gdn"]["sequence_mixer"]["head_dim"] = 3 * width // (4 * heads)
    return config


def dense(config: Config) -> Config:
    model = config["model"]
    model["block"] = model["block"]["attn"]
    del model["block_pattern"], model["block"]["sequence_mixer"]["sliding_window"]
    return config


def permuted() -> Config:
    """Complex RoPE, so that the rows of every q and k are permuted."""
    config = dense(hybrid(2048, 16, 24, 2048, vocab=32_000))
    config["model"]["block"]["sequence_mixer"]["rope"]["name"] = "complex"
    return config


def transposed() -> Config:
    """Capacity experts, all three of whose matrices are transposed."""
    config = dense(hybrid(2048, 16, 4, 1, vocab=32_000))
    block = config["model"]["block"]
    del block["feed_forward"]
    router = {CLASS: CLASSES["MoERouter"], "top_k": 2}
    block["feed_forward_moe"] = {
        CLASS: CLASSES["MoE"],
        "num_experts": 8,
        "hidden_size": 4096,
        "router": router,
    }
    block["name"], config["model"]["name"] = "moe_reordered_norm", "moe"
    return config


SHAPES: dict[str, Config] = {
    "tiny": hybrid(128, 4, 4, 352, vocab=384),
    "1.36B": hybrid(2048, 16, 16, 5888),
    "1.36B-4-layers": hybrid(2048, 16, 4, 5888),
    "7B": hybrid(3840, 30, 32, 11_008),
    "narrow": hybrid(512, 4, 32, 1536, vocab=32_768),
    "odd": hybrid(1320, 11, 28, 3000, vocab=50_277),
    "permuted": permuted(),
    "transposed": transposed(),
}
