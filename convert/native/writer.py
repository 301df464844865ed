"""Write an architecture as an OLMo-core model config."""

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.native.schema import current_model_config

from ..architecture import Architecture, Layer, differences, summarise
from .blocks import BLOCKS, FUSED, Block
from .fields import Section, rms_norm, section
from .reader import read_native


def arranged(layers: list[tuple[str, Section]]) -> Section:
    """The fields that place blocks, from each layer's block and a nickname for it."""
    blocks: dict[str, Section] = {}
    order = []
    for nickname, block in layers:
        name = next((name for name, known in blocks.items() if known == block), None)
        name = name or (f"{nickname}_{len(blocks)}" if nickname in blocks else nickname)
        blocks[name] = block
        order.append(name)
    if len(blocks) == 1:
        return {"block": blocks[order[0]]}
    count = len(order)
    period = next(n for n in range(1, count + 1) if order[:n] * (count // n) == order)
    return {"block": blocks, "block_pattern": order[:period]}


def write_native(arch: Architecture) -> Section:
    layout = arranged([(layer.mixer.nickname, _block(layer, arch.width)) for layer in arch.layers])
    names = {_kind(layer).model_name for layer in arch.layers}
    return section(
        "OLMoDDPModel" if FUSED in names else "Transformer",
        name=FUSED if FUSED in names else next(iter(names - {"default"}), "default"),
        d_model=arch.width,
        vocab_size=arch.vocab,
        n_layers=len(arch.layers),
        lm_head=section("LMHead", layer_norm=rms_norm(arch.final_eps), bias=False),
        tie_word_embeddings=arch.tied,
        embed_scale=None if arch.embed_scale == 1 else arch.embed_scale,
        embedding_norm=None if arch.embed_eps is None else rms_norm(arch.embed_eps),
        **layout,
    )


def _kind(layer: Layer) -> Block:
    return next(b for b in BLOCKS if (b.order, b.mlp) == (layer.order, type(layer.mlp)))


def _block(layer: Layer, width: int) -> Section:
    kind, parts = _kind(layer), layer.mixer.write(width) | layer.mlp.write(width)
    return section(kind.config_class, layer_norm=rms_norm(layer.eps), **kind.fields, **parts)


def checked_native(arch: Architecture) -> tuple[Section, Architecture]:
    """The config, and the model as read back from it, which knows how OLMo-core stores it."""
    native = write_native(arch)
    echoed, _ = read_native(current_model_config(native))
    if reasons := summarise(differences(arch, echoed, "the nearest OLMo-core model")):
        lines = ["OLMo-core cannot express this model:", *(f"  {reason}" for reason in reasons)]
        raise Refusal("\n".join([*lines, "See docs/support.md for what converts."]))
    return native, echoed
