"""The runtimes that load Hugging Face models, and what each one cannot load or gets wrong.

docs/support.md shows both tables. After a change, run `python -m tests.runtime_tables`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from olmo_hybrid.checkpoint.formats.dtypes import DTYPES
from olmo_hybrid.convert.families.hf_config import Config
from olmo_hybrid.convert.parts.part import FULL, SLIDING

TRANSFORMERS = "transformers"
SERVE = "transformers serve"
VLLM = "vLLM"
AI2_PLUGINS = "Ai2's plugins"
MLX = "mlx-lm"
LLAMA_CPP = "llama.cpp"

_QWEN3 = ("qwen3", "qwen3_moe")
_BUNDLED = ("olmo_core", "olmo3moe", "olmo_hybrid_custom")
_COMMON = ("llama", "olmo2", "olmo3", "olmoe", *_QWEN3, "gemma3_text")
"""The model types for which every runtime has a class."""


@dataclass(frozen=True)
class Runtime:
    """A program that runs Hugging Face models.

    Attributes:
        name: Its name in messages.
        tested_version: The release in which small models were compared with their originals.
        tested_types: The model types that were correct there, apart from their `LIMITS`.
        only_for: The one model type that it serves, if it is not a general runtime.
    """

    name: str
    tested_version: str | None = None
    tested_types: tuple[str, ...] = ()
    only_for: str | None = None


RUNTIMES = (
    Runtime(
        TRANSFORMERS, "5.27.1", (*_COMMON, "flex_olmo", "olmo_hybrid", "qwen3_5_text", *_BUNDLED)
    ),
    Runtime(SERVE),
    Runtime(VLLM, "0.32.0", (*_COMMON, "flex_olmo")),
    Runtime(AI2_PLUGINS, only_for="olmo3moe"),
    Runtime(MLX, "0.32.2", (*_COMMON, "olmo_hybrid")),
    Runtime(LLAMA_CPP, "1.0.0", _COMMON),
)

OLDEST_TRANSFORMERS = "5.0"
"""The oldest release that is known to read all the RoPE settings that we write."""


@dataclass(frozen=True, kw_only=True)
class Limit:
    """Something that some releases of a runtime cannot do.

    Attributes:
        runtime: The runtime's name.
        versions: The releases that are known to have the limit.
        fixed_in: The first release without it, if there is one.
        model_types: The model types that it concerns.
        effect: Whether the runtime fails with an error, or loads the model and is silently wrong.
        reason: The rest of a sentence whose subject is the runtime.
        evidence: Whether the limit was seen in a run, or only read in the runtime's source.
        applies: Whether a model has the limit, given the config that its family writes.
    """

    runtime: str
    versions: str
    fixed_in: str | None = None
    model_types: tuple[str, ...]
    effect: Literal["cannot load", "wrong"]
    reason: str
    evidence: Literal["measured", "read in source"]
    applies: Callable[[Config], object] = lambda config: True


def _rope_parameters(config: Config, layer_type: str = FULL) -> Config:
    parameters: Config = config["rope_parameters"] or {}
    return parameters.get(layer_type) or parameters


def _scaling(config: Config, layer_type: str = FULL) -> str | None:
    """Return the kind of RoPE scaling that layers of this type have, if any."""
    kind = _rope_parameters(config, layer_type).get("rope_type", "default")
    return None if kind == "default" else str(kind)


def _has_own_sliding_rope(config: Config) -> bool:
    theta = _rope_parameters(config, SLIDING)["rope_theta"]
    return bool(_scaling(config, SLIDING)) or theta != config["rope_theta"]


def _has_two_ropes(config: Config) -> bool:
    return _rope_parameters(config, SLIDING) != _rope_parameters(config, FULL)


def _has_other_yarn_betas(config: Config) -> bool:
    parameters = _rope_parameters(config)
    return (parameters.get("beta_fast", 32), parameters.get("beta_slow", 1)) != (32, 1)


def _has_other_activation(config: Config) -> bool:
    return bool(config.get("hidden_act", "silu") != "silu")


def _has_own_head_dim(config: Config) -> bool:
    return bool(config["head_dim"] != config["hidden_size"] // config["num_attention_heads"])


def _rounds_embed_scale(config: Config) -> bool:
    root = np.float32(config["hidden_size"] ** 0.5)
    return bool(root.astype(DTYPES["bfloat16"]).astype(np.float32) != root)


def _has_config_in_modeling_file(config: Config) -> bool:
    return str(config["auto_map"].get("AutoConfig")).startswith("modeling_")


LIMITS = (
    Limit(
        runtime=TRANSFORMERS,
        versions="before 5.3",
        fixed_in="5.3",
        model_types=("olmo_hybrid",),
        effect="cannot load",
        reason="has no class for this model",
        evidence="measured",
    ),
    Limit(
        runtime=TRANSFORMERS,
        versions="before 5.2",
        fixed_in="5.2",
        model_types=("qwen3_5_text",),
        effect="cannot load",
        reason="has no class for this model",
        evidence="measured",
    ),
    Limit(
        runtime=TRANSFORMERS,
        versions="before 5.24",
        fixed_in="5.24",
        model_types=_BUNDLED,
        effect="cannot load",
        reason="is older than the export's own code needs",
        evidence="measured",
    ),
    Limit(
        runtime=TRANSFORMERS,
        versions="5.0 to 5.12",
        fixed_in="5.13",
        model_types=("olmo3",),
        effect="wrong",
        reason="uses one RoPE for both sliding and full layers",
        evidence="measured",
        applies=_has_two_ropes,
    ),
    Limit(
        runtime=TRANSFORMERS,
        versions="4.57",
        fixed_in="5.0",
        model_types=("olmo3",),
        effect="wrong",
        reason="ignores the sliding layers' own RoPE settings",
        evidence="measured",
        applies=_has_own_sliding_rope,
    ),
    Limit(
        runtime=TRANSFORMERS,
        versions="4.57",
        fixed_in="5.0",
        model_types=("gemma3_text",),
        effect="wrong",
        reason="does not scale RoPE in sliding layers",
        evidence="measured",
        applies=lambda config: _scaling(config, SLIDING),
    ),
    Limit(
        runtime=SERVE,
        versions="5.24.1",
        model_types=_BUNDLED,
        effect="cannot load",
        reason="does not use a model's own code",
        evidence="measured",
    ),
    Limit(
        runtime=VLLM,
        versions="0.32 to 0.36",
        model_types=("olmo_core", "olmo_hybrid_custom"),
        effect="cannot load",
        reason="has no class for this model",
        evidence="read in source",
    ),
    Limit(
        runtime=VLLM,
        versions="0.32 to 0.36",
        model_types=("olmo3moe",),
        effect="cannot load",
        reason="has no class for this model without Ai2's plugin",
        evidence="read in source",
    ),
    Limit(
        runtime=VLLM,
        versions="0.32 to 0.34",
        fixed_in="0.35",
        model_types=("olmo_hybrid",),
        effect="cannot load",
        reason="has a bug in its weight loader",
        evidence="measured",
    ),
    Limit(
        runtime=VLLM,
        versions="0.32 to 0.36",
        model_types=("olmo_hybrid",),
        effect="wrong",
        reason="ignores head_dim",
        evidence="read in source",
        applies=_has_own_head_dim,
    ),
    Limit(
        runtime=VLLM,
        versions="0.32 to 0.36",
        model_types=("olmo_hybrid",),
        effect="wrong",
        reason="ignores attention_bias",
        evidence="read in source",
        applies=lambda config: config["attention_bias"],
    ),
    Limit(
        runtime=VLLM,
        versions="0.32",
        model_types=("qwen3",),
        effect="cannot load",
        reason="refuses a sliding window on only some layers",
        evidence="measured",
        applies=lambda config: config["sliding_window"] and FULL in config["layer_types"],
    ),
    Limit(
        runtime=VLLM,
        versions="0.32",
        model_types=("qwen3_moe",),
        effect="wrong",
        reason="ignores the sliding window",
        evidence="read in source",
        applies=lambda config: config["sliding_window"],
    ),
    Limit(
        runtime=VLLM,
        versions="0.32 to 0.35",
        fixed_in="0.36",
        model_types=("olmoe",),
        effect="wrong",
        reason="always uses a norm epsilon of 1e-5",
        evidence="measured",
        applies=lambda config: config["rms_norm_eps"] != 1e-5,
    ),
    Limit(
        runtime=AI2_PLUGINS,
        versions="olmo-sglang on transformers 5.12.1",
        model_types=("olmo3moe",),
        effect="cannot load",
        reason="cannot read the config of an export from before olmo-hybrid 0.3.0",
        evidence="measured",
        applies=_has_config_in_modeling_file,
    ),
    Limit(
        runtime=MLX,
        versions="0.32.2",
        model_types=("flex_olmo", "qwen3_5_text", *_BUNDLED),
        effect="cannot load",
        reason="has no class for this model",
        evidence="measured",
    ),
    Limit(
        runtime=MLX,
        versions="0.32.2",
        model_types=_QWEN3,
        effect="cannot load",
        reason="has no attention biases",
        evidence="measured",
        applies=lambda config: config["attention_bias"],
    ),
    Limit(
        runtime=MLX,
        versions="0.32.2",
        model_types=("olmo3",),
        effect="cannot load",
        reason="needs at least one full-attention layer",
        evidence="measured",
        applies=lambda config: FULL not in config["layer_types"],
    ),
    Limit(
        runtime=MLX,
        versions="0.32.2",
        model_types=("olmo_hybrid", "qwen3_moe"),
        effect="wrong",
        reason="ignores RoPE scaling",
        evidence="measured",
        applies=_scaling,
    ),
    Limit(
        runtime=MLX,
        versions="0.32.2",
        model_types=(*_COMMON, "olmo_hybrid"),
        effect="wrong",
        reason="computes longrope differently",
        evidence="measured",
        applies=lambda config: _scaling(config) == "longrope",
    ),
    Limit(
        runtime=MLX,
        versions="0.32.2",
        model_types=_QWEN3,
        effect="wrong",
        reason="ignores the sliding window",
        evidence="measured",
        applies=lambda config: config["sliding_window"],
    ),
    Limit(
        runtime=MLX,
        versions="0.32.2",
        model_types=("olmo3",),
        effect="wrong",
        reason="gives sliding layers the full layers' RoPE theta, unscaled",
        evidence="measured",
        applies=_has_own_sliding_rope,
    ),
    Limit(
        runtime=MLX,
        versions="0.32.2",
        model_types=("llama", "olmo2", "olmo3", "qwen3"),
        effect="wrong",
        reason="ignores hidden_act and uses SiLU",
        evidence="measured",
        applies=_has_other_activation,
    ),
    Limit(
        runtime=MLX,
        versions="0.32.2",
        model_types=("gemma3_text",),
        effect="wrong",
        reason="does not scale RoPE in sliding layers",
        evidence="read in source",
        applies=lambda config: _scaling(config, SLIDING),
    ),
    Limit(
        runtime=MLX,
        versions="0.32.2",
        model_types=("gemma3_text",),
        effect="wrong",
        reason="ignores hidden_activation and uses GELU",
        evidence="read in source",
        applies=lambda config: config["hidden_activation"] == "silu",
    ),
    Limit(
        runtime=MLX,
        versions="0.32.2",
        model_types=("gemma3_text",),
        effect="wrong",
        reason="expects full attention at even intervals",
        evidence="measured",
        applies=lambda config: "sliding_window_pattern" not in config,
    ),
    Limit(
        runtime=MLX,
        versions="0.32.2",
        model_types=("gemma3_text",),
        effect="wrong",
        reason="rounds the embeddings' scale to bfloat16",
        evidence="measured",
        applies=_rounds_embed_scale,
    ),
    Limit(
        runtime=LLAMA_CPP,
        versions="b9222 and 1.0.0",
        model_types=("olmo_hybrid", "flex_olmo", *_BUNDLED),
        effect="cannot load",
        reason="has no architecture for this model",
        evidence="read in source",
    ),
    Limit(
        runtime=LLAMA_CPP,
        versions="b9222 and 1.0.0",
        model_types=("olmo3",),
        effect="wrong",
        reason="ignores the sliding layers' own RoPE settings",
        evidence="measured",
        applies=_has_own_sliding_rope,
    ),
    Limit(
        runtime=LLAMA_CPP,
        versions="b9222 and 1.0.0",
        model_types=("olmo3",),
        effect="wrong",
        reason="ignores YaRN betas other than 32 and 1",
        evidence="measured",
        applies=_has_other_yarn_betas,
    ),
    Limit(
        runtime=LLAMA_CPP,
        versions="b9222 and 1.0.0",
        model_types=("olmo2",),
        effect="wrong",
        reason="ignores stepwise (llama3) RoPE scaling",
        evidence="measured",
        applies=lambda config: _scaling(config) == "llama3",
    ),
    Limit(
        runtime=LLAMA_CPP,
        versions="b9222 and 1.0.0",
        model_types=("olmo2",),
        effect="wrong",
        reason="ignores hidden_act and uses SiLU",
        evidence="measured",
        applies=_has_other_activation,
    ),
    Limit(
        runtime=LLAMA_CPP,
        versions="b9222 and 1.0.0",
        model_types=("olmoe",),
        effect="wrong",
        reason="ignores norm_topk_prob and never normalizes the experts' weights",
        evidence="measured",
        applies=lambda config: config["norm_topk_prob"],
    ),
    Limit(
        runtime=LLAMA_CPP,
        versions="b9222 and 1.0.0",
        model_types=("qwen3_moe",),
        effect="wrong",
        reason="ignores norm_topk_prob and always normalizes the experts' weights",
        evidence="measured",
        applies=lambda config: not config["norm_topk_prob"],
    ),
    Limit(
        runtime=LLAMA_CPP,
        versions="b9222 and 1.0.0",
        model_types=("qwen3",),
        effect="wrong",
        reason="ignores the sliding window",
        evidence="measured",
        applies=lambda config: config["sliding_window"],
    ),
    Limit(
        runtime=LLAMA_CPP,
        versions="b9222 and 1.0.0",
        model_types=("gemma3_text",),
        effect="wrong",
        reason="expects full attention in every sixth layer",
        evidence="measured",
        applies=lambda config: config.get("sliding_window_pattern") != 6,
    ),
)
