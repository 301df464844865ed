"""The model shapes that are measured, as experiment configs."""

from typing import Any

from olmo_hybrid.checkpoint.native.classes import CLASS, CLASSES
from olmo_hybrid.configs import example_config

Config = dict[str, Any]


def _recipe(name: str, vocab: int) -> Config:
    """With the ids of the tokenizer that is generated for it."""
    config = example_config(name)
    ids = {"vocab_size": vocab, "eos_token_id": vocab - 2, "pad_token_id": vocab - 1}
    config["dataset"]["tokenizer"] = ids
    return config


def hybrid(width: int, heads: int, layers: int, mlp: int, vocab: int = 100_352) -> Config:
    """The 7B recipe at another size."""
    config = _recipe("hybrid-7b", vocab)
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


def sliding() -> Config:
    config = dense(hybrid(128, 2, 2, 352, vocab=384))
    config["model"]["block"]["sequence_mixer"]["sliding_window"] = {
        "pattern": [512],
        "force_full_attention_on_first_layer": False,
        "force_full_attention_on_last_layer": False,
    }
    return config


def olmo35(layers: int, width: int = 1024, heads: int = 8) -> Config:
    """The 12.5B recipe at another size."""
    config = _recipe("olmo3.5-12b", 100_352)
    model, special = config["model"], config["model"]["block_overrides"]
    model |= {"d_model": width, "n_layers": layers, "embed_scale": width**0.5}
    for block in (model["block"], special["0"], special["7"]):
        mixer, is_dense = block["sequence_mixer"], "routed_experts" not in block
        mixer["n_heads"] = heads
        mixer |= {"n_kv_heads": heads // 2} if "n_kv_heads" in mixer else {"n_v_heads": heads}
        block["shared_experts"] |= {"d_model": width, "hidden_size": width * (8 if is_dense else 1)}
        if not is_dense:
            sizes = {"d_model": width // 2, "hidden_size": width}
            block["routed_experts"] |= sizes
            block["latent_moe"]["latent_dim"] = width // 2
            block["routed_experts_router"]["d_model"] = width
    full = {str(n): special["7"] for n in range(min(7, layers - 1), layers, 8)}
    model["block_overrides"] = {"0": special["0"], **full}
    return config


SHAPES: dict[str, Config] = {
    "tiny": hybrid(128, 4, 4, 352, vocab=384),
    "1.36B": hybrid(2048, 16, 16, 5888),
    "1.36B-4-layers": hybrid(2048, 16, 4, 5888),
    "7B": hybrid(3840, 30, 32, 11_008),
    "narrow": hybrid(512, 4, 32, 1536, vocab=32_768),
    "odd": hybrid(1320, 11, 28, 3000, vocab=50_277),
    "sliding": sliding(),
    "olmo3.5-narrow": olmo35(4, 256, 2),
    "permuted": permuted(),
    "transposed": transposed(),
    "olmo3.5-1B": olmo35(2),
    "olmo3.5-6B": olmo35(8),
    "olmo3.5-72B": olmo35(40, 1536, 16),
}
