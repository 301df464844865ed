"""What other runtimes cannot load or get wrong, at the releases that docs/support.md names."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from olmo_hybrid.checkpoint.formats.dtypes import DTYPES
from olmo_hybrid.convert.families.keys import FULL, SLIDING, Config

MLX, VLLM = "mlx-lm", "vLLM"
_WRONG = ", so its outputs will be wrong"
_QWEN3 = "qwen3 qwen3_moe"
_BUNDLED = "olmo3moe olmo_hybrid_custom"


class Limit(NamedTuple):
    runtime: str
    model_types: str
    """Empty for all."""
    words: str
    applies: Callable[[Config], object] = lambda config: True


def runtime_limits(config: Config) -> dict[str, list[str]]:
    """Sentences on each runtime that will not serve an export with this config."""
    found: dict[str, list[str]] = {}
    for runtime, types, words, applies in _LIMITS:
        if config["model_type"] in (types.split() or [config["model_type"]]) and applies(config):
            found.setdefault(runtime, []).append(f"{runtime} {words.format(**config)}.")
    return found


def _scaling(config: Config, layer_type: str = FULL) -> str | None:
    parameters: Config = config["rope_parameters"] or {}
    kind = (parameters.get(layer_type) or parameters).get("rope_type", "default")
    return None if kind == "default" else str(kind)


def _has_own_sliding_rope(config: Config) -> bool:
    theta = config["rope_parameters"][SLIDING]["rope_theta"]
    return bool(_scaling(config, SLIDING)) or theta != config["rope_theta"]


def _rounds_embed_scale(config: Config) -> bool:
    root = np.float32(config["hidden_size"] ** 0.5)
    return bool(root.astype(DTYPES["bfloat16"]).astype(np.float32) != root)


_LIMITS = (
    Limit(MLX, f"flex_olmo qwen3_5_text {_BUNDLED}", "cannot load {model_type}"),
    Limit(
        MLX, _QWEN3, "cannot load {model_type} with attention biases", lambda c: c["attention_bias"]
    ),
    Limit(
        MLX,
        "olmo3",
        "cannot load olmo3 without a full-attention layer",
        lambda c: FULL not in c["layer_types"],
    ),
    Limit(MLX, "olmo_hybrid qwen3_moe", "ignores RoPE scaling for {model_type}" + _WRONG, _scaling),
    Limit(
        MLX,
        "",
        "does not compute longrope as attention_rescale_factor needs it" + _WRONG,
        lambda c: _scaling(c) == "longrope",
    ),
    Limit(
        MLX,
        _QWEN3,
        "has no sliding window for {model_type}" + _WRONG,
        lambda c: c["sliding_window"],
    ),
    Limit(
        MLX,
        "olmo3",
        "gives sliding layers the full layers' theta, unscaled" + _WRONG,
        _has_own_sliding_rope,
    ),
    Limit(
        MLX,
        "gemma3_text",
        "does not scale RoPE in sliding layers" + _WRONG,
        lambda c: _scaling(c, SLIDING),
    ),
    Limit(
        MLX,
        "",
        "uses SiLU whatever hidden_act says" + _WRONG,
        lambda c: c.get("hidden_act", "silu") != "silu",
    ),
    Limit(
        MLX,
        "gemma3_text",
        "uses GELU whatever hidden_activation says" + _WRONG,
        lambda c: c["hidden_activation"] == "silu",
    ),
    Limit(
        MLX,
        "gemma3_text",
        "expects full attention at even intervals" + _WRONG,
        lambda c: "sliding_window_pattern" not in c,
    ),
    Limit(
        MLX,
        "gemma3_text",
        "rounds the embeddings' scale to bfloat16, so its outputs will be slightly off",
        _rounds_embed_scale,
    ),
    Limit(VLLM, _BUNDLED, "cannot load {model_type}"),
    Limit(
        VLLM,
        "olmo_hybrid",
        "0.32.0 cannot load any olmo_hybrid (its pull request 55858 mends that)",
    ),
    Limit(
        VLLM,
        "olmo_hybrid",
        "ignores head_dim ({head_dim}) for olmo_hybrid",
        lambda c: c["head_dim"] != c["hidden_size"] // c["num_attention_heads"],
    ),
    Limit(
        VLLM, "olmo_hybrid", "ignores attention_bias for olmo_hybrid", lambda c: c["attention_bias"]
    ),
    Limit(
        VLLM,
        _QWEN3,
        "does not serve {model_type} with a sliding window",
        lambda c: (
            c["sliding_window"] and (c["model_type"] == "qwen3_moe" or FULL in c["layer_types"])
        ),
    ),
    Limit(
        VLLM,
        "olmoe",
        "has a norm epsilon of 1e-5 for every olmoe" + _WRONG,
        lambda c: c["rms_norm_eps"] != 1e-5,
    ),
    Limit(
        "transformers",
        "olmo3",
        "before 5.13 also scales RoPE on the sliding layers. Use a later one",
        lambda c: _scaling(c) and not _has_own_sliding_rope(c),
    ),
)
