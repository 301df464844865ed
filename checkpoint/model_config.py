"""Bring the model config of any OLMo-core release to the current schema, as plain data.

The converter and the reference both start from this. Every section comes out labelled with a
known config class, so nothing that a checkpoint names is ever imported.
"""

import re
from typing import Any

from .errors import Refusal, brief

CLASS = "_CLASS_"
MAX_LAYERS = 1024

_MODULES = {
    "transformer.config": "Transformer TransformerBlock",
    "attention": "Attention Gate SlidingWindowAttention",
    "attention.recurrent": "GatedDeltaNet",
    "rope": "RoPE ABFRoPEScaling PIRoPEScaling StepwiseRoPEScaling YaRNRoPEScaling",
    "layer_norm": "LayerNorm",
    "feed_forward": "FeedForward",
    "lm_head": "LMHead",
    "moe.moe": "MoE LatentMoE",
    "moe.router": "MoERouter",
}
CLASSES = {
    kind: f"olmo_core.nn.{module}.{kind}Config"
    for module, kinds in _MODULES.items()
    for kind in kinds.split()
}
KINDS = {path: kind for kind, path in CLASSES.items()}

_SCALINGS = "ABFRoPEScaling PIRoPEScaling StepwiseRoPEScaling YaRNRoPEScaling"
# The classes that each nested field may hold.
_SECTIONS = {
    "lm_head": "LMHead",
    "layer_norm": "LayerNorm",
    "embedding_norm": "LayerNorm",
    "qk_norm": "LayerNorm",
    "up_proj_input_norm": "LayerNorm",
    "sequence_mixer": "Attention GatedDeltaNet",
    "gate": "Gate",
    "sliding_window": "SlidingWindowAttention",
    "rope": "RoPE",
    "scaling": _SCALINGS,
    "feed_forward": "FeedForward",
    "shared_mlp": "FeedForward",
    "feed_forward_moe": "MoE",
    "latent_moe": "LatentMoE",
    "router": "MoERouter",
}
_MIXER_TYPES = {"attention": "Attention", "gated_delta_net": "GatedDeltaNet"}
# Training settings that sat in the model config before they moved to the train module.
_MOVED_OUT = ("compile", "dp_config", "tp_config", "ac_config", "float8_config")

_FLA_DEFAULTS = {"head_dim": 256, "expand_v": 2.0, "allow_neg_eigval": False}
_FLA_KEPT = (*_FLA_DEFAULTS, "conv_size", "conv_bias", "norm_eps", "num_v_heads")
_FLA_TENSORS = (
    (re.compile(r"\.fla\.inner\.o_proj\."), ".attention.w_out."),
    (re.compile(r"\.fla\.inner\.([qkvabg])_proj\."), r".attention.w_\1."),
    (re.compile(r"\.fla\.inner\."), ".attention."),
    (re.compile(r"\.fla_norm\."), ".attention_norm."),
)


def current_tensor_name(name: str) -> str:
    for pattern, replacement in _FLA_TENSORS:
        name = pattern.sub(replacement, name)
    return name


def current_model_config(stored: Any) -> dict[str, Any]:
    """The config with its layers spelled out: `blocks` lists one block config for each."""
    model = {k: v for k, v in _fields(stored, "model").items() if k not in _MOVED_OUT}
    count = model.get("n_layers")
    if type(count) is not int or not 0 < count <= MAX_LAYERS:
        raise bad_field("model.n_layers", count, f"a whole number from 1 to {MAX_LAYERS}")
    block, pattern, overrides = (
        model.pop(k, None) for k in ("block", "block_pattern", "block_overrides")
    )
    section = _section(model, "model", "Transformer")
    placed = _place_blocks(block, pattern, overrides, count)
    section["blocks"] = [_block(*placed[layer], layer, count) for layer in range(count)]
    return section


def bad_field(path: str, value: object, wanted: str) -> Refusal:
    found = "missing" if value is None else brief(repr(value), 80)
    return Refusal(
        f"In the config, {path} is {found}, but should be {wanted}. Mend it, or pass the right "
        "config with --config."
    )


def _place_blocks(block: Any, pattern: Any, overrides: Any, count: int) -> list[tuple[Any, str]]:
    block = _fields(block, "model.block")
    if pattern is not None:
        names = pattern if isinstance(pattern, list) else []
        if not names or not all(isinstance(name, str) and name in block for name in names):
            raise bad_field("model.block_pattern", pattern, "a list of names from model.block")
        if overrides is not None:
            raise bad_field("model.block_overrides", overrides, "absent beside a block_pattern")
        for name in block.keys() - set(names):
            _refuse_classes(block[name], f"model.block.{name}", allowed=True)
        cycled = (names[layer % len(names)] for layer in range(count))
        return [(block[name], f"model.block.{name}") for name in cycled]
    placed: list[tuple[Any, str]] = [(block, "model.block")] * count
    for key, override in _fields(overrides or {}, "model.block_overrides").items():
        if not re.fullmatch(r"-?[0-9]{1,4}", str(key)) or not -count <= int(key) < count:
            raise bad_field("a key of model.block_overrides", key, f"a layer below {count}")
        placed[int(key)] = (override, f"model.block_overrides.{key}")
    return placed


def _block(stored: Any, path: str, layer: int, count: int) -> dict[str, Any]:
    block = _fields(stored, path)
    if "attention" in block and "sequence_mixer" not in block:
        block["sequence_mixer"] = block.pop("attention")
    fla, indices = block.pop("fla", None), block.pop("fla_hybrid_attention_indices", None)
    _refuse_classes(fla, f"{path}.fla", allowed=True)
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
            heads = _fields(block.get("sequence_mixer"), f"{path}.attention").get("n_heads", 16)
            _refuse_classes(block["sequence_mixer"], f"{path}.attention", allowed=True)
            block |= {"name": "default", "sequence_mixer": _fla_mixer(fla, heads, f"{path}.fla")}
    return _section(block, path, "TransformerBlock")


def _fla_mixer(stored: Any, heads: Any, path: str) -> dict[str, Any]:
    fla = _fields(stored, path)
    if fla.get("name") != "GatedDeltaNet":
        raise bad_field(f"{path}.name", fla.get("name"), "'GatedDeltaNet'")
    path += ".fla_layer_kwargs"
    mixer = {CLASS: CLASSES["GatedDeltaNet"], "n_heads": heads, **_FLA_DEFAULTS}
    for key, value in _fields(fla.get("fla_layer_kwargs", {}), path).items():
        if key in _FLA_KEPT:
            mixer["n_v_heads" if key == "num_v_heads" else key] = value
        elif key not in ("mode", "layer_idx") and not (
            key in ("use_gate", "use_short_conv") and value is True
        ):
            raise Refusal(
                f"{path}.{brief(key)} is {brief(value)}, which neither today's OLMo-core nor "
                "transformers can express. Run this model with the code that trained it."
            )
    return mixer


def _section(stored: Any, path: str, kinds: str) -> dict[str, Any]:
    section = _fields(stored, path)
    options, label, registered = kinds.split(), section.pop(CLASS, None), section.pop("type", None)
    if kinds == _SCALINGS and label == "olmo_core.nn.rope.RoPEScalingConfig":
        label, section = CLASSES["StepwiseRoPEScaling"], _stepwise(section, path)
    if label is None and kinds != _SCALINGS:
        kind = options[0] if registered is None else _MIXER_TYPES.get(str(registered), "")
        label = CLASSES.get(kind, registered)
    if label not in [CLASSES[kind] for kind in options]:
        raise _unknown_class(path, label)
    for key, value in section.items():
        if key in _SECTIONS:
            section[key] = _section(value, f"{path}.{key}", _SECTIONS[key])
        else:
            _refuse_classes(value, f"{path}.{key}", allowed=False)
    return {CLASS: label, **section}


def _stepwise(section: dict[str, Any], path: str) -> dict[str, Any]:
    """Before 2.2 the base class was Llama 3.1's scaling, in terms of factors."""
    low, high = section.pop("low_freq_factor", 1.0), section.pop("high_freq_factor", 4.0)
    if not all(type(factor) in (int, float) and 1 <= factor < 1e9 for factor in (low, high)):
        raise bad_field(f"{path}.low_freq_factor and high_freq_factor", (low, high), "at least 1")
    return section | {"low_freq_proportion": 1 - 1 / low, "high_freq_proportion": 1 / high}


def _refuse_classes(value: Any, path: str, *, allowed: bool) -> None:
    """Refuse any class named within `value`, or with `allowed`, any that is not OLMo-core's."""
    if isinstance(value, dict) and CLASS in value:
        label = str(value[CLASS])
        if not (allowed and label.startswith("olmo_core.nn.") and label.endswith("Config")):
            raise _unknown_class(path, label)
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            _refuse_classes(child, f"{path}.{key}", allowed=allowed)


def _unknown_class(path: str, label: object) -> Refusal:
    return Refusal(
        f"In the config, {path} has {CLASS} '{brief(label)}', which is not one of the OLMo-core "
        "config classes that can be converted there. Nothing was imported. See docs/support.md "
        "for what converts."
    )


def _fields(value: Any, path: str) -> dict[str, Any]:
    """A copy of a JSON object without its nulls, which OLMo-core treats as absent."""
    if not isinstance(value, dict):
        raise bad_field(path, value, "an object")
    return {key: item for key, item in value.items() if item is not None}
