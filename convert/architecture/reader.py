"""Read an OLMo-core model config as an architecture."""

from olmo_hybrid.checkpoint.errors import Refusal, UnsupportedModelError
from olmo_hybrid.checkpoint.native.classes import CLASS, KINDS, bad_field
from olmo_hybrid.convert.architecture.blocks import BLOCKS, FIELDS
from olmo_hybrid.convert.architecture.spec import (
    Architecture,
    LayerSpec,
    Mismatch,
    summarize_mismatches,
)
from olmo_hybrid.convert.parts import PARTS, Experts, Mixer
from olmo_hybrid.convert.settings.fields import Reader, Section

MAX_EXPERTS_IN_ALL = 65_536

_MIXERS = {next(iter(part.tables)): part for part in PARTS if issubclass(part, Mixer)}


def read_native(model: Section) -> tuple[Architecture, list[Mismatch]]:
    """The architecture, and the settings that no Hugging Face model has a place for."""
    mismatches: list[Mismatch] = []
    try:
        return _architecture(model, mismatches), mismatches
    except Refusal as refusal:
        # A model of an unknown kind need not have the fields of a known one.
        if mismatches:
            own = refusal.reasons if isinstance(refusal, UnsupportedModelError) else []
            raise UnsupportedModelError(*summarize_mismatches(mismatches), *own) from None
        raise


def _architecture(model: Section, mismatches: list[Mismatch]) -> Architecture:
    outside = Reader(FIELDS, lambda text: mismatches.append(Mismatch(text)))
    fields = outside.fields(model, "model")
    head = outside.fields(fields["lm_head"], "lm_head")
    if head["layer_norm"] is None:
        raise UnsupportedModelError("lm_head has no layer_norm, which every supported family has")
    embed_norm = outside.nested(fields, "model.embedding_norm")

    def layer(index: int, block: Section) -> LayerSpec:
        def object_to(text: str) -> None:
            mismatches.append(Mismatch(text, index))

        return _layer(
            block, Reader(FIELDS, object_to, fields["d_model"], index, fields["n_layers"])
        )

    arch = Architecture(
        fields["d_model"],
        fields["vocab_size"],
        tuple(layer(index, block) for index, block in enumerate(fields["blocks"])),
        outside.fields(head["layer_norm"], "lm_head.layer_norm")["eps"],
        fields["tie_word_embeddings"],
        fields["embed_scale"],
        embed_norm["eps"] if embed_norm else None,
    )
    experts = sum(part.count for part in arch.parts(Experts))
    if experts > MAX_EXPERTS_IN_ALL:
        raise bad_field("num_experts over all layers", experts, f"at most {MAX_EXPERTS_IN_ALL:,}")
    return arch


def _layer(stored: Section, reader: Reader) -> LayerSpec:
    fields = reader.fields(stored, "block")
    mixer = _MIXERS[KINDS[fields["sequence_mixer"][CLASS]]].read(fields, reader)
    eps = reader.fields(fields["layer_norm"], "block.layer_norm")["eps"]
    if fields.get("use_pre_norm") and fields.get("use_peri_norm"):
        raise bad_field("block.use_pre_norm", True, "false beside use_peri_norm")
    # An unknown name has drawn its objection. The rest is read as a block with the same MLP.
    block = max(
        (block for block in BLOCKS if block.config_class == KINDS[fields[CLASS]]),
        key=lambda block: (block.fields.items() <= fields.items(), bool(fields[block.mlp.key])),
    )
    return LayerSpec.of(mixer, block.mlp.read(fields, reader), block.order, eps, block.norms)
