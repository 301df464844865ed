"""Write an `Architecture` as an OLMo-core model config."""

from typing import TypeVar

from olmo_hybrid.checkpoint.errors import SEE_SUPPORTED_MODELS, Refusal, UnsupportedModelError
from olmo_hybrid.checkpoint.native.schema import current_model_config
from olmo_hybrid.convert.architecture.blocks import BLOCKS, FUSED, Block
from olmo_hybrid.convert.architecture.reader import read_native
from olmo_hybrid.convert.architecture.spec import (
    Architecture,
    LayerSpec,
    architecture_mismatches,
    summarize_mismatches,
)
from olmo_hybrid.convert.parts import Mixer
from olmo_hybrid.convert.settings.fields import Section, rms_norm, section

BlockT = TypeVar("BlockT")


def checked_native(arch: Architecture) -> tuple[Section, Architecture]:
    """Write the config, and refuse a model that does not read back the same.

    Returns:
        The config, and the architecture as read back from it. Only that one has the names and
        forms in which OLMo-core stores the weights.
    """
    config = write_native(arch)
    read_back, _ = read_native(current_model_config(config))
    mismatches = architecture_mismatches(arch, read_back, "the nearest OLMo-core model")
    reasons = summarize_mismatches(mismatches)
    if reasons:
        cause = "\n  ".join(["OLMo-core cannot express this model:", *reasons])
        raise Refusal("unsupported_model", cause, SEE_SUPPORTED_MODELS)
    return config, read_back


def write_native(arch: Architecture) -> Section:
    """Return the nearest OLMo-core config. Settings that it has no field for are lost."""
    named_blocks = []
    model_names = set()
    for layer in arch.layers:
        block = _block_for(layer)
        model_names.add(block.model_name)
        fields = {"layer_norm": rms_norm(layer.norm_eps), **block.fields}
        for sublayer in layer.sublayers:
            fields |= sublayer.part.write(arch.hidden_size)
        named_blocks.append((layer.block_name, section(block.config_class, **fields)))

    if FUSED in model_names:
        model_name = FUSED
    else:
        model_name = min(model_names - {"default"}, default="default")
    return section(
        "OLMoDDPModel" if model_name == FUSED else "Transformer",
        name=model_name,
        d_model=arch.hidden_size,
        vocab_size=arch.vocab_size,
        n_layers=len(arch.layers),
        lm_head=section("LMHead", layer_norm=rms_norm(arch.final_norm_eps), bias=False),
        tie_word_embeddings=arch.tie_word_embeddings,
        embed_scale=None if arch.embed_scale == 1 else arch.embed_scale,
        embedding_norm=None if arch.embed_norm_eps is None else rms_norm(arch.embed_norm_eps),
        **block_pattern_fields(named_blocks),
    )


def block_pattern_fields(named_blocks: list[tuple[str, Section]]) -> Section:
    """Return the `block` and `block_pattern` fields of a model config.

    Args:
        named_blocks: For each layer, a suggested name for its block, and the block's config.
    """
    blocks, pattern = name_blocks(named_blocks)
    if len(blocks) == 1:
        return {"block": blocks[pattern[0]]}
    return {"block": blocks, "block_pattern": pattern}


def name_blocks(named_blocks: list[tuple[str, BlockT]]) -> tuple[dict[str, BlockT], list[str]]:
    """Return each distinct block by name, and the shortest pattern that repeats over the layers.

    Args:
        named_blocks: For each layer, a suggested name for its block, and the block.
    """
    blocks: dict[str, BlockT] = {}
    pattern = []
    for name, block in named_blocks:
        equal_blocks = [known for known in blocks if blocks[known] == block]
        if equal_blocks:
            name = equal_blocks[0]
        elif name in blocks:
            name = f"{name}_{len(blocks)}"
        blocks[name] = block
        pattern.append(name)
    period = 1
    while pattern[:period] * (len(pattern) // period) != pattern:
        period += 1
    return blocks, pattern[:period]


def _block_for(layer: LayerSpec) -> Block:
    """Return the kind of block that has the layer's sublayers."""
    slots = []
    for sublayer in layer.sublayers:
        part_class = Mixer if isinstance(sublayer.part, Mixer) else type(sublayer.part)
        slots.append((part_class, sublayer.norm_order, sublayer.parallel))
    for block in BLOCKS:
        if slots == [(slot.part_class, slot.norm_order, slot.parallel) for slot in block.slots]:
            return block
    raise UnsupportedModelError(f"no supported OLMo-core block has {layer.describe()}")
