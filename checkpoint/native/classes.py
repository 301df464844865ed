"""The OLMo-core config classes that a checkpoint may name, and the errors for a bad config."""

import re
from typing import Any

from olmo_hybrid.checkpoint.errors import (
    Refusal,
    UnsupportedModelError,
    shorten,
)

CLASS = "_CLASS_"
"""The key under which OLMo-core stores the class of a config section."""

CLASSES = {
    "Transformer": "olmo_core.nn.transformer.config.TransformerConfig",
    "TransformerBlock": "olmo_core.nn.transformer.config.TransformerBlockConfig",
    "OLMoDDPModel": "olmo_core.nn.transformer.config.OLMoDDPModelConfig",
    "OLMoDDPTransformerBlock": "olmo_core.nn.ddp.block.OLMoDDPTransformerBlockConfig",
    "KimiDeltaAttention": "olmo_core.nn.attention.kda.KimiDeltaAttentionConfig",
    "Attention": "olmo_core.nn.attention.AttentionConfig",
    "Gate": "olmo_core.nn.attention.GateConfig",
    "SlidingWindowAttention": "olmo_core.nn.attention.SlidingWindowAttentionConfig",
    "GatedDeltaNet": "olmo_core.nn.attention.recurrent.GatedDeltaNetConfig",
    "RoPE": "olmo_core.nn.rope.RoPEConfig",
    "ABFRoPEScaling": "olmo_core.nn.rope.ABFRoPEScalingConfig",
    "PIRoPEScaling": "olmo_core.nn.rope.PIRoPEScalingConfig",
    "StepwiseRoPEScaling": "olmo_core.nn.rope.StepwiseRoPEScalingConfig",
    "YaRNRoPEScaling": "olmo_core.nn.rope.YaRNRoPEScalingConfig",
    "LayerNorm": "olmo_core.nn.layer_norm.LayerNormConfig",
    "FeedForward": "olmo_core.nn.feed_forward.FeedForwardConfig",
    "LMHead": "olmo_core.nn.lm_head.LMHeadConfig",
    "MoE": "olmo_core.nn.moe.moe.MoEConfig",
    "LatentMoE": "olmo_core.nn.moe.moe.LatentMoEConfig",
    "MoERouter": "olmo_core.nn.moe.router.MoERouterConfig",
    "EmoRouter": "olmo_core.nn.moe.emo.EmoRouterConfig",
    "RoutedExperts": "olmo_core.nn.moe.v2.routed_experts.RoutedExpertsConfig",
    "SharedExperts": "olmo_core.nn.moe.v2.shared_experts.SharedExpertsConfig",
    "MoERouterV2": "olmo_core.nn.moe.v2.router.MoERouterConfigV2",
}
"""The full path of each known config class, by its short name."""
KINDS = {path: kind for kind, path in CLASSES.items()}
"""The short name of each known config class, by its full path."""

SEE_IMPORT_MODULE = (
    "If the class is your own, name its module or its .py file with --import-module "
    "(import_modules in Python)."
)

_PATH_BY_CLASS_NAME = {path.rpartition(".")[2]: path for path in KINDS}
_OLMO_CORE_CLASS = re.compile(r"(?:olmo_core\.nn\.(?:\w+\.)*)?(\w+Config(?:V\d)?)")


def bad_field(path: str, value: object, wanted: str) -> Refusal:
    """Return the error for a config field that has an invalid value.

    Args:
        path: The field's dotted path, such as `model.n_layers`.
        value: Its value, or None if it is missing.
        wanted: What it should be, such as "a whole number".
    """
    found = "missing" if value is None else shorten(repr(value), 80)
    return Refusal(
        "invalid_config",
        f"In the config, {path} is {found}, but should be {wanted}.",
        "Fix it, or pass the right config with --config.",
    )


def check_no_classes(value: Any, path: str, *, allow_olmo_core: bool) -> None:
    """Raise an error if a config value names a class, at any level.

    Args:
        value: Any JSON value.
        path: Its dotted path, for messages.
        allow_olmo_core: Accept OLMo-core's own config classes.
    """
    if isinstance(value, dict):
        if CLASS in value:
            label = str(value[CLASS])
            if not (allow_olmo_core and _OLMO_CORE_CLASS.fullmatch(label)):
                raise unknown_class(path, label)
        for key, child in value.items():
            check_no_classes(child, f"{path}.{key}", allow_olmo_core=allow_olmo_core)
    elif isinstance(value, list):
        for index, child in enumerate(value):
            check_no_classes(child, f"{path}.{index}", allow_olmo_core=allow_olmo_core)


def current_class(label: Any) -> Any:
    """Return the current path of a config class, or the label itself if the class is unknown.

    Classes have moved between modules, and before OLMo-core 1.9 a config had only their names.
    """
    found = _OLMO_CORE_CLASS.fullmatch(str(label))
    return _PATH_BY_CLASS_NAME.get(found[1], label) if found else label


def unknown_class(path: str, label: object) -> Refusal:
    """Return the error for a config section whose class we do not know."""
    if _OLMO_CORE_CLASS.fullmatch(str(label)) or re.fullmatch(r"\w+", str(label)):
        return UnsupportedModelError(f"{path} is {shorten(label)}, which no supported family has")
    return Refusal(
        "unknown_class",
        f"In the config, {path} has {CLASS} '{shorten(label)}', which is not one of the OLMo-core "
        "config classes that can be converted there. Nothing was imported.",
        "If the class is your own, write a port and check it with parity --import-module. Run "
        "`olmo-hybrid docs porting`.",
    )


def fields_of(value: Any, path: str) -> dict[str, Any]:
    """Return a copy of a JSON object without its nulls, which OLMo-core treats as missing."""
    if not isinstance(value, dict):
        raise bad_field(path, value, "an object")
    return {key: item for key, item in value.items() if item is not None}
