"""Upgrade the model config of any OLMo-core release to the current schema, as plain data.

The converter and the reference both start from the result. Nothing is imported here.
"""

import re
from typing import Any

from olmo_hybrid.checkpoint.native.classes import (
    CLASS,
    CLASSES,
    bad_field,
    check_no_classes,
    current_class,
    fields_of,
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

_SCALINGS = ["ABFRoPEScaling", "PIRoPEScaling", "StepwiseRoPEScaling", "YaRNRoPEScaling"]
# The classes that each nested field may have. The first is the default.
_SECTIONS = {
    "lm_head": ["LMHead"],
    "layer_norm": ["LayerNorm"],
    "embedding_norm": ["LayerNorm"],
    "qk_norm": ["LayerNorm"],
    "up_proj_input_norm": ["LayerNorm"],
    "sequence_mixer": ["Attention", "GatedDeltaNet", "KimiDeltaAttention"],
    "gate": ["Gate"],
    "sliding_window": ["SlidingWindowAttention"],
    "rope": ["RoPE"],
    "scaling": _SCALINGS,
    "feed_forward": ["FeedForward"],
    "shared_mlp": ["FeedForward"],
    "feed_forward_moe": ["MoE"],
    "latent_moe": ["LatentMoE"],
    "router": ["MoERouter"],
    "routed_experts": ["RoutedExperts"],
    "shared_experts": ["SharedExperts"],
    "routed_experts_router": ["MoERouterV2"],
    "shared_experts_router": ["MoERouterV2"],
    "emo": ["EmoRouter"],
}
_MIXER_TYPES = {
    "attention": "Attention",
    "gated_delta_net": "GatedDeltaNet",
    "kimi_delta_attention": "KimiDeltaAttention",
}
# These sections say how experts run on GPUs. They do not affect the weights, so they are dropped.
GPU_SECTIONS = ("ep", "rowwise_fp8")


def current_model_config(stored: Any, *, any_class: bool = False) -> dict[str, Any]:
    """Return a `model` config in the current schema, with one entry in `blocks` per layer.

    Args:
        stored: The config as it was saved.
        any_class: Keep the sections whose classes are not in `CLASSES`, instead of refusing them.
            Their class names are untrusted.
    """
    # Stored receipts identify a checkpoint by a digest of the result, so 2.0 and 2 must agree.
    model = current_model(fields_of(whole_floats_as_ints(stored), "model"))
    num_layers = model.get("n_layers")
    if type(num_layers) is not int or not 0 < num_layers <= MAX_LAYERS:
        raise bad_field("model.n_layers", num_layers, f"a whole number from 1 to {MAX_LAYERS}")
    block = model.pop("block", None)
    pattern = model.pop("block_pattern", None)
    overrides = model.pop("block_overrides", None)
    config = _section(model, "model", ["Transformer", "OLMoDDPModel"], any_class)
    config["blocks"] = []
    stored_blocks = _block_of_each_layer(block, pattern, overrides, num_layers, any_class)
    for layer, (stored_block, path) in enumerate(stored_blocks):
        upgraded = current_block(fields_of(stored_block, path), path, layer, num_layers)
        kinds = ["TransformerBlock", "OLMoDDPTransformerBlock"]
        config["blocks"].append(_section(upgraded, path, kinds, any_class))
    return config


def _block_of_each_layer(
    block: Any, pattern: Any, overrides: Any, num_layers: int, any_class: bool
) -> list[tuple[Any, str]]:
    """Return each layer's stored block config, and its dotted path for messages."""
    block = fields_of(block, "model.block")
    if pattern is not None:
        names = pattern if isinstance(pattern, list) else []
        if not names or not all(isinstance(name, str) and name in block for name in names):
            raise bad_field("model.block_pattern", pattern, "a list of names from model.block")
        if overrides is not None:
            raise bad_field("model.block_overrides", overrides, "absent beside a block_pattern")
        if not any_class:
            for name in block.keys() - set(names):
                check_no_classes(block[name], f"model.block.{name}", allow_olmo_core=True)
        layer_names = (names[layer % len(names)] for layer in range(num_layers))
        return [(block[name], f"model.block.{name}") for name in layer_names]
    blocks: list[tuple[Any, str]] = [(block, "model.block")] * num_layers
    for key, override in fields_of(overrides or {}, "model.block_overrides").items():
        if not re.fullmatch(r"-?[0-9]{1,4}", str(key)) or not -num_layers <= int(key) < num_layers:
            raise bad_field("a key of model.block_overrides", key, f"a layer below {num_layers}")
        blocks[int(key)] = (override, f"model.block_overrides.{key}")
    return blocks


def _section(stored: Any, path: str, kinds: list[str], any_class: bool) -> dict[str, Any]:
    """Upgrade one config section and those within it. `kinds` are the classes that we know."""
    section = current_keys(fields_of(stored, path), path)
    for key in GPU_SECTIONS:
        check_no_classes(section.pop(key, None), f"{path}.{key}", allow_olmo_core=True)

    # A section names its class directly, or by a registered `type`, or not at all.
    label = section.pop(CLASS, None)
    registered_type = section.pop("type", None)
    if kinds == _SCALINGS:
        if label in ("olmo_core.nn.rope.RoPEScalingConfig", "RoPEScalingConfig"):
            label = CLASSES["StepwiseRoPEScaling"]
            section = current_stepwise(section, path)
    elif label is None:
        kind = kinds[0] if registered_type is None else _MIXER_TYPES.get(str(registered_type), "")
        label = CLASSES.get(kind, registered_type)
    label = current_class(label)
    if label not in [CLASSES[kind] for kind in kinds]:
        if any_class:
            # Its fields may mean anything, so they are left as they are.
            return dict(stored)
        raise unknown_class(path, label)

    for key, value in section.items():
        if key in _SECTIONS:
            section[key] = _section(value, f"{path}.{key}", _SECTIONS[key], any_class)
        elif not any_class:
            check_no_classes(value, f"{path}.{key}", allow_olmo_core=False)
    return {CLASS: label, **section}
