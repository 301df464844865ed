"""The OLMo-core config classes that a checkpoint may name, and refusals of what it holds."""

import re
from typing import Any

from olmo_hybrid.checkpoint.errors import Refusal, UnsupportedModelError, shorten

CLASS = "_CLASS_"

_MODULES = {
    "transformer.config": "Transformer TransformerBlock OLMoDDPModel",
    "ddp.block": "OLMoDDPTransformerBlock",
    "attention.kda": "KimiDeltaAttention",
    "attention": "Attention Gate SlidingWindowAttention",
    "attention.recurrent": "GatedDeltaNet",
    "rope": "RoPE ABFRoPEScaling PIRoPEScaling StepwiseRoPEScaling YaRNRoPEScaling",
    "layer_norm": "LayerNorm",
    "feed_forward": "FeedForward",
    "lm_head": "LMHead",
    "moe.moe": "MoE LatentMoE",
    "moe.router": "MoERouter",
    "moe.emo": "EmoRouter",
    "moe.v2.routed_experts": "RoutedExperts",
    "moe.v2.shared_experts": "SharedExperts",
}
CLASSES = {
    kind: f"olmo_core.nn.{module}.{kind}Config"
    for module, kinds in _MODULES.items()
    for kind in kinds.split()
}
CLASSES["MoERouterV2"] = "olmo_core.nn.moe.v2.router.MoERouterConfigV2"
KINDS = {path: kind for kind, path in CLASSES.items()}
_BY_NAME = {path.rpartition(".")[2]: path for path in KINDS}
_OWN_CLASS = re.compile(r"(?:olmo_core\.nn\.(?:\w+\.)*)?(\w+Config(?:V\d)?)")


def bad_field(path: str, value: object, wanted: str) -> Refusal:
    found = "missing" if value is None else shorten(repr(value), 80)
    return Refusal(
        "invalid_config",
        f"In the config, {path} is {found}, but should be {wanted}. Mend it, or pass the right "
        "config with --config.",
    )


def refuse_classes(value: Any, path: str, *, allowed: bool) -> None:
    """Refuse any class named within `value`, or with `allowed`, any that is not OLMo-core's."""
    if isinstance(value, dict) and CLASS in value:
        label = str(value[CLASS])
        if not (allowed and _OWN_CLASS.fullmatch(label)):
            raise unknown_class(path, label)
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            refuse_classes(child, f"{path}.{key}", allowed=allowed)


def current_class(label: Any) -> Any:
    """Classes have moved between modules, and before 1.9 a config gave only their names."""
    found = _OWN_CLASS.fullmatch(str(label))
    return _BY_NAME.get(found[1], label) if found else label


def unknown_class(path: str, label: object) -> Refusal:
    if _OWN_CLASS.fullmatch(str(label)) or re.fullmatch(r"\w+", str(label)):
        return UnsupportedModelError(f"{path} is {shorten(label)}, which no supported family has")
    return Refusal(
        "unknown_class",
        f"In the config, {path} has {CLASS} '{shorten(label)}', which is not one of the OLMo-core "
        "config classes that can be converted there. Nothing was imported. See docs/support.md "
        "for what converts.",
    )


def fields_of(value: Any, path: str) -> dict[str, Any]:
    """A copy of a JSON object without its nulls, which OLMo-core treats as absent."""
    if not isinstance(value, dict):
        raise bad_field(path, value, "an object")
    return {key: item for key, item in value.items() if item is not None}
