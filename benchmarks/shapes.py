"""The model shapes that are measured, as experiment configs."""

from typing import Any

from olmo_hybrid.checkpoint.native.classes import CLASS, CLASSES
from olmo_hybrid.configs import example_config

Config = dict[str, Any]


def _recipe(name: str, vocab_size: int) -> Config:
    """Return an example config, with the token ids of the tokenizer that is generated for it."""
    config = example_config(name)
    config["dataset"]["tokenizer"] = {
        "vocab_size": vocab_size,
        "eos_token_id": vocab_size - 2,
        "pad_token_id": vocab_size - 1,
    }
    return config


def hybrid(
    hidden_size: int,
    num_heads: int,
    num_layers: int,
    intermediate_size: int,
    vocab_size: int = 100_352,
) -> Config:
    """Return the 7B's recipe at another size."""
    config = _recipe("hybrid-7b", vocab_size)
    model = config["model"]
    model |= {"d_model": hidden_size, "n_layers": num_layers, "vocab_size": vocab_size}
    for block in model["block"].values():
        block["sequence_mixer"]["n_heads"] = num_heads
        block["feed_forward"]["hidden_size"] = intermediate_size
    model["block"]["gdn"]["sequence_mixer"]["head_dim"] = 3 * hidden_size // (4 * num_heads)
    return config


def attention_only(config: Config) -> Config:
    """Change a hybrid's config so that every layer is full attention, and return it."""
    model = config["model"]
    model["block"] = model["block"]["attn"]
    del model["block_pattern"]
    del model["block"]["sequence_mixer"]["sliding_window"]
    return config


def permuted() -> Config:
    """Return a model with complex RoPE, whose query and key rows are permuted on export."""
    config = attention_only(hybrid(2048, 16, 24, 2048, vocab_size=32_000))
    config["model"]["block"]["sequence_mixer"]["rope"]["name"] = "complex"
    return config


def transposed() -> Config:
    """Return a capacity-based MoE, whose three expert matrices are transposed on export."""
    config = attention_only(hybrid(2048, 16, 4, 1, vocab_size=32_000))
    block = config["model"]["block"]
    del block["feed_forward"]
    router = {CLASS: CLASSES["MoERouter"], "top_k": 2}
    block["feed_forward_moe"] = {
        CLASS: CLASSES["MoE"],
        "num_experts": 8,
        "hidden_size": 4096,
        "router": router,
    }
    block["name"] = "moe_reordered_norm"
    config["model"]["name"] = "moe"
    return config


def sliding() -> Config:
    """Return a tiny model with a sliding window in every layer."""
    config = attention_only(hybrid(128, 2, 2, 352, vocab_size=384))
    config["model"]["block"]["sequence_mixer"]["sliding_window"] = {
        "pattern": [512],
        "force_full_attention_on_first_layer": False,
        "force_full_attention_on_last_layer": False,
    }
    return config


def olmo35(num_layers: int, hidden_size: int = 1024, num_heads: int = 8) -> Config:
    """Return the recipe of OLMo 3.5 12.5B at another size."""
    config = _recipe("olmo3.5-12b", 100_352)
    model = config["model"]
    model |= {"d_model": hidden_size, "n_layers": num_layers, "embed_scale": hidden_size**0.5}
    kda_block = model["block"]
    dense_block = model["block_overrides"]["0"]
    attention_block = model["block_overrides"]["7"]

    attention_block["sequence_mixer"] |= {"n_heads": num_heads, "n_kv_heads": num_heads // 2}
    for block in (kda_block, dense_block):
        block["sequence_mixer"] |= {"n_heads": num_heads, "n_v_heads": num_heads}

    dense_block["shared_experts"] |= {"d_model": hidden_size, "hidden_size": 8 * hidden_size}
    for block in (kda_block, attention_block):
        block["shared_experts"] |= {"d_model": hidden_size, "hidden_size": hidden_size}
        block["routed_experts"] |= {"d_model": hidden_size // 2, "hidden_size": hidden_size}
        block["latent_moe"]["latent_dim"] = hidden_size // 2
        block["routed_experts_router"]["d_model"] = hidden_size

    # Every eighth layer is attention. In a model with fewer layers, the last one is.
    model["block_overrides"] = {"0": dense_block}
    for layer in range(min(7, num_layers - 1), num_layers, 8):
        model["block_overrides"][str(layer)] = attention_block
    return config


SHAPES: dict[str, Config] = {
    "tiny": hybrid(128, 4, 4, 352, vocab_size=384),
    "1.36B": hybrid(2048, 16, 16, 5888),
    "1.36B-4-layers": hybrid(2048, 16, 4, 5888),
    "7B": hybrid(3840, 30, 32, 11_008),
    "narrow": hybrid(512, 4, 32, 1536, vocab_size=32_768),
    "odd": hybrid(1320, 11, 28, 3000, vocab_size=50_277),
    "sliding": sliding(),
    "olmo3.5-narrow": olmo35(4, 256, 2),
    "permuted": permuted(),
    "transposed": transposed(),
    "olmo3.5-1B": olmo35(2),
    "olmo3.5-6B": olmo35(8),
    "olmo3.5-72B": olmo35(40, 1536, 16),
}
