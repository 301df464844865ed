"""Read an OLMo-core model config as an `Architecture`."""

from olmo_hybrid.checkpoint.errors import Refusal, UnsupportedModelError
from olmo_hybrid.checkpoint.native.classes import CLASS, KINDS, bad_field
from olmo_hybrid.convert.architecture.blocks import BLOCKS, FIELDS, Block
from olmo_hybrid.convert.architecture.spec import (
    Architecture,
    LayerSpec,
    Mismatch,
    Sublayer,
    summarize_mismatches,
)
from olmo_hybrid.convert.parts import PARTS, Experts, Mixer
from olmo_hybrid.convert.settings.fields import Section, SectionReader

MAX_EXPERTS_IN_ALL = 65_536

_MIXERS = {part.config_class: part for part in PARTS if issubclass(part, Mixer)}


def read_native(model: Section) -> tuple[Architecture, list[Mismatch]]:
    """Return the architecture, and the settings that no Hugging Face family can express.

    Args:
        model: The model's config, as `current_model_config` returns it.
    """
    unsupported: list[Mismatch] = []
    try:
        return _read_model(model, unsupported), unsupported
    except Refusal as refusal:
        if not unsupported:
            raise
        # A model of an unknown kind may lack the fields of a known one, so name the real cause.
        reasons = summarize_mismatches(unsupported)
        if isinstance(refusal, UnsupportedModelError):
            reasons += refusal.reasons
        raise UnsupportedModelError(*reasons) from None


def _read_model(model: Section, unsupported: list[Mismatch]) -> Architecture:
    reader = SectionReader(FIELDS, unsupported)
    fields = reader.read(model, "model")
    head = reader.read(fields["lm_head"], "lm_head")
    if head["layer_norm"] is None:
        raise UnsupportedModelError("lm_head has no layer_norm, which every supported family has")
    embed_norm = reader.read_optional(fields, "model.embedding_norm")

    layers = []
    for index, block in enumerate(fields["blocks"]):
        layer_reader = SectionReader(
            FIELDS,
            unsupported,
            layer_index=index,
            num_layers=fields["n_layers"],
            hidden_size=fields["d_model"],
        )
        layers.append(_read_layer(block, layer_reader))

    arch = Architecture(
        hidden_size=fields["d_model"],
        vocab_size=fields["vocab_size"],
        layers=tuple(layers),
        final_norm_eps=reader.read(head["layer_norm"], "lm_head.layer_norm")["eps"],
        tie_word_embeddings=fields["tie_word_embeddings"],
        embed_scale=fields["embed_scale"],
        embed_norm_eps=embed_norm["eps"] if embed_norm else None,
    )
    num_experts = sum(experts.num_experts for experts in arch.parts(Experts))
    if num_experts > MAX_EXPERTS_IN_ALL:
        raise bad_field(
            "num_experts over all layers", num_experts, f"at most {MAX_EXPERTS_IN_ALL:,}"
        )
    return arch


def _read_layer(stored: Section, reader: SectionReader) -> LayerSpec:
    fields = reader.read(stored, "block")
    norm_eps = reader.read(fields["layer_norm"], "block.layer_norm")["eps"]
    if fields.get("use_pre_norm") and fields.get("use_peri_norm"):
        raise bad_field("block.use_pre_norm", True, "false when use_peri_norm is true")
    sublayers = []
    for slot in _nearest_block(fields).slots:
        part_class = slot.part_class
        if part_class is Mixer:
            part_class = _MIXERS[KINDS[fields[Mixer.block_field][CLASS]]]
        part = part_class.read(fields, reader)
        sublayers.append(Sublayer(part, slot.norm_order, slot.native_norms, slot.parallel))
    return LayerSpec(tuple(sublayers), norm_eps)


def _nearest_block(fields: Section) -> Block:
    """Return the kind of block that the config selects.

    An unknown name has already been reported. It is read as a block with the same parts, so that
    the user also learns of its other unsupported settings.
    """

    def fit(block: Block) -> tuple[bool, bool]:
        is_selected = block.fields.items() <= fields.items()
        has_all_parts = all(fields[slot.part_class.block_field] for slot in block.slots)
        return is_selected, has_all_parts

    candidates = [block for block in BLOCKS if block.config_class == KINDS[fields[CLASS]]]
    return max(candidates, key=fit)
