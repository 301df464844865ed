"""OLMo-core's kinds of block, and the table of every config field that the converter knows."""

from typing import Any, NamedTuple

from olmo_hybrid.convert.parts import PARTS, Experts, FusedExperts, FusedMlp, Mixer, Mlp, Part
from olmo_hybrid.convert.settings import values
from olmo_hybrid.convert.settings.fields import (
    NO_BIAS,
    ONLY_ABSENT,
    ONLY_DEFAULT,
    ONLY_ONE,
    OPTIONAL_SECTION,
    SECTION,
    FieldTables,
    Only,
    Read,
    ignored,
)
from olmo_hybrid.convert.settings.setting import field_tables

FUSED = "moe_fused_v2"


class Slot(NamedTuple):
    """One sublayer of a kind of block. The last three attributes are those of `Sublayer`."""

    part_class: type[Part]
    """The class of its part. `Mixer` means whichever mixer the config names."""
    norm_order: str
    native_norms: tuple[str, ...]
    parallel: bool = False


class Block(NamedTuple):
    """A kind of block in OLMo-core."""

    fields: dict[str, Any]
    """The values that select it in a config."""
    slots: tuple[Slot, ...]
    model_name: str = "default"
    """The `name` of a model config that has such blocks."""
    config_class: str = "TransformerBlock"


def _mixer_then(
    mlp_class: type[Part],
    norm_order: str,
    mixer_norms: tuple[str, ...] = ("attention_norm",),
    mlp_norms: tuple[str, ...] = ("feed_forward_norm",),
) -> tuple[Slot, ...]:
    """Return the slots of the usual block: a mixer, and then an MLP."""
    mixer = Slot(Mixer, norm_order, mixer_norms)  # type: ignore[type-abstract]
    return mixer, Slot(mlp_class, norm_order, mlp_norms)


def _fused_blocks(norm_order: str, **norms: tuple[str, ...]) -> list[Block]:
    """Return the fused block with routed experts, and the one with only a shared expert."""
    fields = {
        "name": FUSED,
        "use_pre_norm": norm_order == "pre",
        "use_peri_norm": norm_order == "peri",
    }
    return [
        Block(fields, _mixer_then(mlp_class, norm_order, **norms), FUSED, "OLMoDDPTransformerBlock")
        for mlp_class in (FusedExperts, FusedMlp)
    ]


BLOCKS = (
    Block({"name": "default"}, _mixer_then(Mlp, "pre")),
    Block({"name": "reordered_norm"}, _mixer_then(Mlp, "post")),
    Block(
        {"name": "peri_norm"},
        _mixer_then(
            Mlp,
            "peri",
            mixer_norms=("attention_norm", "post_attention_norm"),
            mlp_norms=("feed_forward_norm", "post_feed_forward_norm"),
        ),
    ),
    Block({"name": "moe"}, _mixer_then(Experts, "pre"), model_name="moe"),
    Block({"name": "moe_reordered_norm"}, _mixer_then(Experts, "post"), model_name="moe"),
    *_fused_blocks("pre"),
    *_fused_blocks("post"),
    *_fused_blocks(
        "peri",
        mixer_norms=("attention_input_norm", "attention_norm"),
        mlp_norms=("feed_forward_input_norm", "feed_forward_norm"),
    ),
)

FIELDS: FieldTables = {
    "Transformer": {
        "d_model": Read(values.SIZE),
        "vocab_size": Read(values.SIZE),
        "n_layers": Read(values.SIZE),
        # `block`, `block_pattern` and `block_overrides`, resolved to one block for each layer.
        "blocks": Read(values.list_of(values.OBJECT)),
        "lm_head": SECTION,
        "tie_word_embeddings": Read(values.FLAG, False),
        "name": Only(("default", "moe"), "default"),
        "embedding_norm": OPTIONAL_SECTION,
        "embed_scale": Read(values.POSITIVE, 1.0),
        **ignored("init_method", "init_seed", "init_std", "embedding_init_std"),
        **ignored("dtype", "freeze_params"),
    },
    "TransformerBlock": {
        "sequence_mixer": SECTION,
        "layer_norm": SECTION,
        "feed_forward": OPTIONAL_SECTION,
        "feed_forward_moe": OPTIONAL_SECTION,
        "name": Only(
            tuple(block.fields["name"] for block in BLOCKS if block.model_name != FUSED), "default"
        ),
        "attention_residual_alpha": ONLY_ONE,
        "feed_forward_residual_alpha": ONLY_ONE,
        **ignored("dropout"),
    },
    "LayerNorm": {
        "name": Only(("rms", "fused_rms", "cute_rms", "qwen_rms", "nemotron_rms"), "default"),
        "eps": Read(values.EPSILON, 1e-5),
        "elementwise_affine": Only((True,), True),
        "bias": NO_BIAS,
        **ignored("full_precision", "dtype"),
    },
    "LMHead": {
        "layer_norm": OPTIONAL_SECTION,
        "name": ONLY_DEFAULT,
        "bias": NO_BIAS,
        **ignored("dtype", "loss_implementation"),
    },
}
FIELDS["OLMoDDPModel"] = FIELDS["Transformer"] | {
    "name": Only((FUSED,), "default"),
    **ignored("two_batch_overlap", "recompute_all_blocks_by_chunk"),
    **ignored("recompute_each_block", "recompute_block_keys"),
}
FIELDS["OLMoDDPTransformerBlock"] = FIELDS["TransformerBlock"] | {
    "name": Only((FUSED,), "default"),
    "use_pre_norm": Read(values.FLAG, False),
    "use_peri_norm": Read(values.FLAG, False),
    "routed_experts": OPTIONAL_SECTION,
    "routed_experts_router": OPTIONAL_SECTION,
    "shared_experts": OPTIONAL_SECTION,
    "latent_moe": OPTIONAL_SECTION,
    "feed_forward": ONLY_ABSENT,
    "feed_forward_moe": ONLY_ABSENT,
    "shared_experts_router": ONLY_ABSENT,
    **ignored("checkpoint_attn", "checkpoint_permute_moe_unpermute", "checkpoint_second_unpermute"),
    **ignored("ep", "rowwise_fp8"),
}
for _part_class in PARTS:
    FIELDS |= field_tables(_part_class, _part_class.other_fields)
