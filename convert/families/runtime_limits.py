"""What other runtimes cannot load or get wrong, at the releases that docs/support.md names."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from olmo_hybrid.checkpoint.formats.dtypes import DTYPES
from olmo_hybrid.convert.families.hf_config import Config
from olmo_hybrid.convert.parts.part import FULL, SLIDING

MLX = "mlx-lm"
VLLM = "vLLM"
_WRONG = ", so its outputs will be wrong"
_QWEN3 = ("qwen3", "qwen3_moe")
_BUNDLED = ("olmo3moe", "olmo_hybrid_custom")
_ALL_TYPES = ()


class Limit(NamedTuple):
    """Something that a runtime cannot do for these model types, in the configs that it names."""

    runtime: str
    model_types: tuple[str, ...]
    text: str
    """The rest of a sentence that starts with the runtime. It may use the config's keys."""
    applies: Callable[[Config], object] = lambda config: True


def runtime_limits(config: Config) -> dict[str, list[str]]:
    """Return, for each runtime, sentences on why it will not run this config correctly."""
    found: dict[str, list[str]] = {}
    for limit in _LIMITS:
        if limit.model_types != _ALL_TYPES and config["model_type"] not in limit.model_types:
            continue
        if limit.applies(config):
            sentence = f"{limit.runtime} {limit.text.format(**config)}."
            found.setdefault(limit.runtime, []).append(sentence)
    return found


def _scaling(config: Config, layer_type: str = FULL) -> str | None:
    """Return the kind of RoPE scaling that layers of this type have, if any."""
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
    Limit(MLX, ("flex_olmo", "qwen3_5_text", *_BUNDLED), "cannot load {model_type}"),
    Limit(
        MLX,
        _QWEN3,
        "cannot load {model_type} with attention biases",
        lambda config: config["attention_bias"],
    ),
    Limit(
        MLX,
        ("olmo3",),
        "cannot load olmo3 without a full-attention layer",
        lambda config: FULL not in config["layer_types"],
    ),
    Limit(
        MLX,
        ("olmo_hybrid", "qwen3_moe"),
        "ignores RoPE scaling for {model_type}" + _WRONG,
        _scaling,
    ),
    Limit(
        MLX,
        _ALL_TYPES,
        "does not compute longrope as attention_rescale_factor needs it" + _WRONG,
        lambda config: _scaling(config) == "longrope",
    ),
    Limit(
        MLX,
        _QWEN3,
        "has no sliding window for {model_type}" + _WRONG,
        lambda config: config["sliding_window"],
    ),
    Limit(
        MLX,
        ("olmo3",),
        "gives sliding layers the full layers' theta, unscaled" + _WRONG,
        _has_own_sliding_rope,
    ),
    Limit(
        MLX,
        ("gemma3_text",),
        "does not scale RoPE in sliding layers" + _WRONG,
        lambda config: _scaling(config, SLIDING),
    ),
    Limit(
        MLX,
        _ALL_TYPES,
        "uses SiLU whatever hidden_act says" + _WRONG,
        lambda config: config.get("hidden_act", "silu") != "silu",
    ),
    Limit(
        MLX,
        ("gemma3_text",),
        "uses GELU whatever hidden_activation says" + _WRONG,
        lambda config: config["hidden_activation"] == "silu",
    ),
    Limit(
        MLX,
        ("gemma3_text",),
        "expects full attention at even intervals" + _WRONG,
        lambda config: "sliding_window_pattern" not in config,
    ),
    Limit(
        MLX,
        ("gemma3_text",),
        "rounds the embeddings' scale to bfloat16, so its outputs will be slightly off",
        _rounds_embed_scale,
    ),
    Limit(VLLM, _BUNDLED, "cannot load {model_type}"),
    Limit(
        VLLM,
        ("olmo_hybrid",),
        "0.32.0 cannot load any olmo_hybrid (its pull request 55858 fixes that)",
    ),
    Limit(
        VLLM,
        ("olmo_hybrid",),
        "ignores head_dim ({head_dim}) for olmo_hybrid",
        lambda config: config["head_dim"] != config["hidden_size"] // config["num_attention_heads"],
    ),
    Limit(
        VLLM,
        ("olmo_hybrid",),
        "ignores attention_bias for olmo_hybrid",
        lambda config: config["attention_bias"],
    ),
    Limit(
        VLLM,
        _QWEN3,
        "does not serve {model_type} with a sliding window",
        lambda config: (
            config["sliding_window"]
            and (config["model_type"] == "qwen3_moe" or FULL in config["layer_types"])
        ),
    ),
    Limit(
        VLLM,
        ("olmoe",),
        "has a norm epsilon of 1e-5 for every olmoe" + _WRONG,
        lambda config: config["rms_norm_eps"] != 1e-5,
    ),
    Limit(
        "transformers",
        ("olmo3",),
        "before 5.13 also scales RoPE on the sliding layers. Use a later one",
        lambda config: _scaling(config) and not _has_own_sliding_rope(config),
    ),
)
