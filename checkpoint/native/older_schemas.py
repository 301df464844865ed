"""What earlier releases of OLMo-core wrote, in today's terms."""

import re
from typing import Any

from olmo_hybrid.checkpoint.errors import UnsupportedModelError, shorten
from olmo_hybrid.checkpoint.native.classes import (
    CLASS,
    CLASSES,
    bad_field,
    fields_of,
    refuse_classes,
)

# Training settings that sat in the model config before they moved to the train module.
_MOVED_OUT = ("compile", "dp_config", "tp_config", "ac_config", "float8_config")

_RENAMED_KEYS = {"use_cute_kernel": "use_experimental_kernels", "routed_expert_dim": "latent_dim"}

_FLA_DEFAULTS = {"head_dim": 256, "expand_v": 2.0, "allow_neg_eigval": False}
_FLA_KEPT = (*_FLA_DEFAULTS, "conv_size", "conv_bias", "norm_eps", "num_v_heads")
_OLDER_TENSORS = (
    (re.compile(r"^(norm|w_out)\."), r"lm_head.\1."),
    (re.compile(r"\.fla\.inner\.o_proj\."), ".attention.w_out."),
    (re.compile(r"\.fla\.inner\.([qkvabg])_proj\."), r".attention.w_\1."),
    (re.compile(r"\.fla\.inner\."), ".attention."),
    (re.compile(r"\.fla_norm\."), ".attention_norm."),
)


def current_tensor_name(name: str) -> str:
    for pattern, replacement in _OLDER_TENSORS:
        name = pattern.sub(replacement, name)
    return name


def current_model(model: dict[str, Any]) -> dict[str, Any]:
    """Before 1.7 the model itself held the final norm and the head."""
    model = {key: value for key, value in model.items() if key not in _MOVED_OUT}
    if "layer_norm" in model and "lm_head" not in model:
        model["lm_head"] = {key: model.pop(key) for key in ("layer_norm", "bias") if key in model}
    return model


def current_keys(section: dict[str, Any], path: str) -> dict[str, Any]:
    for older, current in _RENAMED_KEYS.items():
        if older in section and section.setdefault(current, section[older]) != section.pop(older):
            raise bad_field(f"{path}.{older}", "set", f"absent beside another {current}")
    return section


def current_block(block: dict[str, Any], path: str, layer: int, count: int) -> dict[str, Any]:
    """One layer's block, where `attention` named the mixer or one `fla_hybrid` block served all."""
    if "attention" in block and "sequence_mixer" not in block:
        block["sequence_mixer"] = block.pop("attention")
    fla, indices = block.pop("fla", None), block.pop("fla_hybrid_attention_indices", None)
    refuse_classes(fla, f"{path}.fla", allowed=True)
    if block.get("name") in ("fla", "fla_hybrid"):
        if indices is None:
            indices = list(range(0, count, 2))
        if not isinstance(indices, list) or not all(
            type(index) is int and -count <= index < count for index in indices
        ):
            raise bad_field(
                f"{path}.fla_hybrid_attention_indices", indices, f"layers below {count}"
            )
        if block["name"] == "fla_hybrid" and (layer in indices or layer - count in indices):
            block["name"] = "reordered_norm"
        else:
            heads = fields_of(block.get("sequence_mixer"), f"{path}.attention").get("n_heads", 16)
            refuse_classes(block["sequence_mixer"], f"{path}.attention", allowed=True)
            block |= {"name": "default", "sequence_mixer": _fla_mixer(fla, heads, f"{path}.fla")}
    return block


def _fla_mixer(stored: Any, heads: Any, path: str) -> dict[str, Any]:
    fla = fields_of(stored, path)
    if fla.get("name") != "GatedDeltaNet":
        raise UnsupportedModelError(
            f"{path}.name is {shorten(fla.get('name'))}, and only GatedDeltaNet converts"
        )
    path += ".fla_layer_kwargs"
    mixer = {CLASS: CLASSES["GatedDeltaNet"], "n_heads": heads, **_FLA_DEFAULTS}
    for key, value in fields_of(fla.get("fla_layer_kwargs", {}), path).items():
        if key in _FLA_KEPT:
            mixer["n_v_heads" if key == "num_v_heads" else key] = value
        elif key not in ("mode", "layer_idx") and not (
            key in ("use_gate", "use_short_conv") and value is True
        ):
            raise UnsupportedModelError(
                f"{path}.{shorten(key)} is {shorten(value)}, which neither today's OLMo-core nor "
                "transformers can express"
            )
    return mixer


def current_stepwise(section: dict[str, Any], path: str) -> dict[str, Any]:
    """Before 2.2 the base class was Llama 3.1's scaling, in terms of factors."""
    low, high = section.pop("low_freq_factor", 1.0), section.pop("high_freq_factor", 4.0)
    if not all(type(factor) in (int, float) and 1 <= factor < 1e9 for factor in (low, high)):
        raise bad_field(f"{path}.low_freq_factor and high_freq_factor", (low, high), "at least 1")
    return section | {"low_freq_proportion": 1 - 1 / low, "high_freq_proportion": 1 / high}
