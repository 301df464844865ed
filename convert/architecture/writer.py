"""Write an architecture as an OLMo-core model config."""

from olmo_hybrid.checkpoint.errors import SEE_SUPPORTED_MODELS, Refusal
from olmo_hybrid.checkpoint.native.schema import current_model_config
from olmo_hybrid.convert.architecture.blocks import BLOCKS, FUSED, Block
from olmo_hybrid.convert.architecture.reader import read_native
from olmo_hybrid.convert.architecture.spec import (
    Architecture,
    LayerSpec,
    architecture_mismatches,
    summarize_mismatches,
)
from olmo_hybrid.convert.settings.fields import Section, rms_norm, section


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
    layout = arranged(
        [(layer.mixer.nickname, _block(layer, arch.hidden_size)) for layer in arch.layers]
    )
    names = {_kind(layer).model_name for layer in arch.layers}
    return section(
        "OLMoDDPModel" if FUSED in names else "Transformer",
        name=FUSED if FUSED in names else next(iter(names - {"default"}), "default"),
        d_model=arch.hidden_size,
        vocab_size=arch.vocab_size,
        n_layers=len(arch.layers),
        lm_head=section("LMHead", layer_norm=rms_norm(arch.final_eps), bias=False),
        tie_word_embeddings=arch.tie_word_embeddings,
        embed_scale=None if arch.embed_scale == 1 else arch.embed_scale,
        embedding_norm=None if arch.embed_eps is None else rms_norm(arch.embed_eps),
        **layout,
    )


def _kind(layer: LayerSpec) -> Block:
    return next(b for b in BLOCKS if (b.order, b.mlp) == (layer.order, type(layer.mlp)))


def _block(layer: LayerSpec, width: int) -> Section:
    kind, parts = _kind(layer), layer.mixer.write(width) | layer.mlp.write(width)
    return section(kind.config_class, layer_norm=rms_norm(layer.eps), **kind.fields, **parts)


def checked_native(arch: Architecture) -> tuple[Section, Architecture]:
    """The config, and the model as read back from it, which knows how OLMo-core stores it."""
    native = write_native(arch)
    echoed, _ = read_native(current_model_config(native))
    if reasons := summarize_mismatches(
        architecture_mismatches(arch, echoed, "the nearest OLMo-core model")
    ):
        lines = ["OLMo-core cannot express this model:", *(f"  {reason}" for reason in reasons)]
        raise Refusal("unsupported_model", "\n".join(lines), SEE_SUPPORTED_MODELS)
    return native, echoed
