"""Upgrade the configs and tensor names of earlier OLMo-core releases to the current schema."""

import re
from typing import Any

from olmo_hybrid.checkpoint.errors import UnsupportedModelError, shorten
from olmo_hybrid.checkpoint.native.classes import (
    CLASS,
    CLASSES,
    bad_field,
    check_no_classes,
    fields_of,
)

# Training settings that were in the model config before they moved to the train module.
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
    """Return the name that the current OLMo-core gives a tensor."""
    for pattern, replacement in _OLDER_TENSORS:
        name = pattern.sub(replacement, name)
    return name


def current_model(model: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a model config. Before 1.7 it had the fields of the final norm and the LM head."""
    model = {key: value for key, value in model.items() if key not in _MOVED_OUT}
    if "layer_norm" in model and "lm_head" not in model:
        model["lm_head"] = {key: model.pop(key) for key in ("layer_norm", "bias") if key in model}
    return model


def current_keys(section: dict[str, Any], path: str) -> dict[str, Any]:
    """Rename the keys of a config section that OLMo-core has renamed, and return the section."""
    for old_key, new_key in _RENAMED_KEYS.items():
        if old_key not in section:
            continue
        value = section.pop(old_key)
        if section.setdefault(new_key, value) != value:
            raise bad_field(f"{path}.{old_key}", "set", f"absent beside another {new_key}")
    return section


def current_block(block: dict[str, Any], path: str, layer: int, num_layers: int) -> dict[str, Any]:
    """Upgrade the block config of one layer.

    Earlier releases called the mixer `attention`, or described all layers by one `fla_hybrid`
    block with a list of the attention layers.

    Args:
        block: The stored block config. It is changed in place.
        path: Its dotted path, for messages.
        layer: The layer's index.
        num_layers: The number of layers in the model.
    """
    if "attention" in block and "sequence_mixer" not in block:
        block["sequence_mixer"] = block.pop("attention")
    fla = block.pop("fla", None)
    indices = block.pop("fla_hybrid_attention_indices", None)
    check_no_classes(fla, f"{path}.fla", allow_olmo_core=True)
    if block.get("name") not in ("fla", "fla_hybrid"):
        return block

    if indices is None:
        indices = list(range(0, num_layers, 2))
    are_valid = isinstance(indices, list) and all(
        type(index) is int and -num_layers <= index < num_layers for index in indices
    )
    if not are_valid:
        raise bad_field(
            f"{path}.fla_hybrid_attention_indices", indices, f"layers below {num_layers}"
        )
    is_listed = layer in indices or layer - num_layers in indices
    if block["name"] == "fla_hybrid" and is_listed:
        block["name"] = "reordered_norm"
        return block

    # A GatedDeltaNet layer took its number of heads from the attention config.
    attention = fields_of(block.get("sequence_mixer"), f"{path}.attention")
    check_no_classes(attention, f"{path}.attention", allow_olmo_core=True)
    block["name"] = "default"
    block["sequence_mixer"] = _fla_mixer(fla, attention.get("n_heads", 16), f"{path}.fla")
    return block


def _fla_mixer(stored: Any, num_heads: Any, path: str) -> dict[str, Any]:
    fla = fields_of(stored, path)
    if fla.get("name") != "GatedDeltaNet":
        raise UnsupportedModelError(
            f"{path}.name is {shorten(fla.get('name'))}, and only GatedDeltaNet converts"
        )
    path += ".fla_layer_kwargs"
    mixer = {CLASS: CLASSES["GatedDeltaNet"], "n_heads": num_heads, **_FLA_DEFAULTS}
    for key, value in fields_of(fla.get("fla_layer_kwargs", {}), path).items():
        has_no_effect = key in ("mode", "layer_idx")
        is_default = key in ("use_gate", "use_short_conv") and value is True
        if key in _FLA_KEPT:
            mixer["n_v_heads" if key == "num_v_heads" else key] = value
        elif not (has_no_effect or is_default):
            raise UnsupportedModelError(
                f"{path}.{shorten(key)} is {shorten(value)}, which neither today's OLMo-core nor "
                "transformers can express"
            )
    return mixer


def current_stepwise(section: dict[str, Any], path: str) -> dict[str, Any]:
    """Upgrade a RoPE scaling from before 2.2, when the base class was Llama 3.1's scaling."""
    low = section.pop("low_freq_factor", 1.0)
    high = section.pop("high_freq_factor", 4.0)
    if not all(type(factor) in (int, float) and 1 <= factor < 1e9 for factor in (low, high)):
        raise bad_field(f"{path}.low_freq_factor and high_freq_factor", (low, high), "at least 1")
    return section | {"low_freq_proportion": 1 - 1 / low, "high_freq_proportion": 1 / high}
