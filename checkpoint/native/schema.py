"""Bring the model config of any OLMo-core release to the current schema, as plain data.

The converter and the reference both start from this. Every section comes out labelled with a
known config class, so nothing that a checkpoint names is ever imported.
"""

import re
from typing import Any

from olmo_hybrid.checkpoint.native.classes import (
    CLASS,
    CLASSES,
    bad_field,
    current_class,
    fields_of,
    refuse_classes,
    unknown_class,
)
from olmo_hybrid.checkpoint.native.older_schemas import (
    current_block,
    current_keys,
    current_model,
    current_stepwise,
)
from olmo_hybrid.checkpoint.storage.documents import whole_floats_as_ints

MAX_LAYERS = 1024

_SCALINGS = "ABFRoPEScaling PIRoPEScaling StepwiseRoPEScaling YaRNRoPEScaling"
# The classes that each nested field may hold.
_SECTIONS = {
    "lm_head": "LMHead",
    "layer_norm": "LayerNorm",
    "embedding_norm": "LayerNorm",
    "qk_norm": "LayerNorm",
    "up_proj_input_norm": "LayerNorm",
    "sequence_mixer": "Attention GatedDeltaNet KimiDeltaAttention",
    "gate": "Gate",
    "sliding_window": "SlidingWindowAttention",
    "rope": "RoPE",
    "scaling": _SCALINGS,
    "feed_forward": "FeedForward",
    "shared_mlp": "FeedForward",
    "feed_forward_moe": "MoE",
    "latent_moe": "LatentMoE",
    "router": "MoERouter",
    "routed_experts": "RoutedExperts",
    "shared_experts": "SharedExperts",
    "routed_experts_router": "MoERouterV2",
    "shared_experts_router": "MoERouterV2",
    "emo": "EmoRouter",
}
_MIXER_TYPES = {
    "attention": "Attention",
    "gated_delta_net": "GatedDeltaNet",
    "kimi_delta_attention": "KimiDeltaAttention",
}
# How experts are spread over GPUs and multiplied there. They hold many classes, and no weights.
_GPU_SECTIONS = ("ep", "rowwise_fp8")


def current_model_config(stored: Any) -> dict[str, Any]:
    """The config with its layers spelled out: `blocks` lists one block config for each."""
    # Stored receipts identify a checkpoint by a digest of the result, so 2.0 and 2 must agree.
    model = current_model(fields_of(whole_floats_as_ints(stored), "model"))
    count = model.get("n_layers")
    if type(count) is not int or not 0 < count <= MAX_LAYERS:
        raise bad_field("model.n_layers", count, f"a whole number from 1 to {MAX_LAYERS}")
    block, pattern, overrides = (
        model.pop(k, None) for k in ("block", "block_pattern", "block_overrides")
    )
    section = _section(model, "model", "Transformer OLMoDDPModel")
    placed = _place_blocks(block, pattern, overrides, count)
    section["blocks"] = [_block(*placed[layer], layer, count) for layer in range(count)]
    return section


def _place_blocks(block: Any, pattern: Any, overrides: Any, count: int) -> list[tuple[Any, str]]:
    block = fields_of(block, "model.block")
    if pattern is not None:
        names = pattern if isinstance(pattern, list) else []
        if not names or not all(isinstance(name, str) and name in block for name in names):
            raise bad_field("model.block_pattern", pattern, "a list of names from model.block")
        if overrides is not None:
            raise bad_field("model.block_overrides", overrides, "absent beside a block_pattern")
        for name in block.keys() - set(names):
            refuse_classes(block[name], f"model.block.{name}", allowed=True)
        cycled = (names[layer % len(names)] for layer in range(count))
        return [(block[name], f"model.block.{name}") for name in cycled]
    placed: list[tuple[Any, str]] = [(block, "model.block")] * count
    for key, override in fields_of(overrides or {}, "model.block_overrides").items():
        if not re.fullmatch(r"-?[0-9]{1,4}", str(key)) or not -count <= int(key) < count:
            raise bad_field("a key of model.block_overrides", key, f"a layer below {count}")
        placed[int(key)] = (override, f"model.block_overrides.{key}")
    return placed


def _block(stored: Any, path: str, layer: int, count: int) -> dict[str, Any]:
    block = current_block(fields_of(stored, path), path, layer, count)
    return _section(block, path, "TransformerBlock OLMoDDPTransformerBlock")


def _section(stored: Any, path: str, kinds: str) -> dict[str, Any]:
    section = current_keys(fields_of(stored, path), path)
    for key in _GPU_SECTIONS:
        refuse_classes(section.pop(key, None), f"{path}.{key}", allowed=True)
    options, label, registered = kinds.split(), section.pop(CLASS, None), section.pop("type", None)
    if kinds == _SCALINGS and label in ("olmo_core.nn.rope.RoPEScalingConfig", "RoPEScalingConfig"):
        label, section = CLASSES["StepwiseRoPEScaling"], current_stepwise(section, path)
    if label is None and kinds != _SCALINGS:
        kind = options[0] if registered is None else _MIXER_TYPES.get(str(registered), "")
        label = CLASSES.get(kind, registered)
    if (label := current_class(label)) not in [CLASSES[kind] for kind in options]:
        raise unknown_class(path, label)
    for key, value in section.items():
        if key in _SECTIONS:
            section[key] = _section(value, f"{path}.{key}", _SECTIONS[key])
        else:
            refuse_classes(value, f"{path}.{key}", allowed=False)
    return {CLASS: label, **section}
