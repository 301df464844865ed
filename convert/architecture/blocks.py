"""OLMo-core's kinds of block, and the fields of all that lies outside the parts."""

from typing import Any, NamedTuple

from olmo_hybrid.convert.parts import PARTS, Experts, FusedExperts, FusedMlp, Mlp, Part
from olmo_hybrid.convert.settings import values as v
from olmo_hybrid.convert.settings.fields import (
    ABSENT,
    DEFAULT,
    NO_BIAS,
    ONE,
    OPTIONAL_SECTION,
    SECTION,
    Only,
    Read,
    Tables,
    inert,
)


class Block(NamedTuple):
    fields: dict[str, Any]
    """What selects it in a config."""
    order: str
    mlp: type[Part]
    norms: tuple[str, ...] = ("attention_norm", "feed_forward_norm")
    """In the order of the forward pass."""
    model_name: str = "default"
    config_class: str = "TransformerBlock"


_FOUR_NORMS = (
    "attention_norm",
    "post_attention_norm",
    "feed_forward_norm",
    "post_feed_forward_norm",
)
FUSED = "moe_fused_v2"
_FUSED_NORMS = {
    "pre": ("attention_norm", "feed_forward_norm"),
    "post": ("attention_norm", "feed_forward_norm"),
    "peri": (
        "attention_input_norm",
        "attention_norm",
        "feed_forward_input_norm",
        "feed_forward_norm",
    ),
}
BLOCKS = (
    Block({"name": "default"}, "pre", Mlp),
    Block({"name": "reordered_norm"}, "post", Mlp),
    Block({"name": "peri_norm"}, "peri", Mlp, _FOUR_NORMS),
    Block({"name": "moe"}, "pre", Experts, model_name="moe"),
    Block({"name": "moe_reordered_norm"}, "post", Experts, model_name="moe"),
    *(
        Block(
            {"name": FUSED, "use_pre_norm": order == "pre", "use_peri_norm": order == "peri"},
            order,
            mlp,
            norms,
            FUSED,
            "OLMoDDPTransformerBlock",
        )
        for order, norms in _FUSED_NORMS.items()
        for mlp in (FusedExperts, FusedMlp)
    ),
)

FIELDS: Tables = {
    "Transformer": {
        "d_model": Read(v.SIZE),
        "vocab_size": Read(v.SIZE),
        "n_layers": Read(v.SIZE),
        # `block`, `block_pattern` and `block_overrides`, resolved to one block for each layer.
        "blocks": Read(v.list_of(v.OBJECT)),
        "lm_head": SECTION,
        "tie_word_embeddings": Read(v.FLAG, False),
        "name": Only(("default", "moe"), "default"),
        "embedding_norm": OPTIONAL_SECTION,
        "embed_scale": Read(v.POSITIVE, 1.0),
        **inert("dtype init_method init_seed init_std embedding_init_std freeze_params"),
    },
    "TransformerBlock": {
        "sequence_mixer": SECTION,
        "layer_norm": SECTION,
        "feed_forward": OPTIONAL_SECTION,
        "feed_forward_moe": OPTIONAL_SECTION,
        "name": Only(
            tuple(block.fields["name"] for block in BLOCKS if block.model_name != FUSED), "default"
        ),
        "attention_residual_alpha": ONE,
        "feed_forward_residual_alpha": ONE,
        **inert("dropout"),
    },
    "LayerNorm": {
        "name": Only(("rms", "fused_rms", "cute_rms", "qwen_rms", "nemotron_rms"), "default"),
        "eps": Read(v.EPSILON, 1e-5),
        "elementwise_affine": Only((True,), True),
        "bias": NO_BIAS,
        **inert("full_precision dtype"),
    },
    "LMHead": {
        "layer_norm": OPTIONAL_SECTION,
        "name": DEFAULT,
        "bias": NO_BIAS,
        **inert("dtype loss_implementation"),
    },
}
FIELDS["OLMoDDPModel"] = FIELDS["Transformer"] | {
    "name": Only((FUSED,), "default"),
    **inert(
        "two_batch_overlap recompute_all_blocks_by_chunk recompute_each_block recompute_block_keys"
    ),
}
FIELDS["OLMoDDPTransformerBlock"] = FIELDS["TransformerBlock"] | {
    "name": Only((FUSED,), "default"),
    "use_pre_norm": Read(v.FLAG, False),
    "use_peri_norm": Read(v.FLAG, False),
    **dict.fromkeys(
        ("routed_experts", "routed_experts_router", "shared_experts", "latent_moe"),
        OPTIONAL_SECTION,
    ),
    **dict.fromkeys(("feed_forward", "feed_forward_moe", "shared_experts_router"), ABSENT),
    **inert("checkpoint_attn checkpoint_permute_moe_unpermute checkpoint_second_unpermute"),
    **inert("ep rowwise_fp8"),
}
FIELDS |= {kind: table for part in PARTS for kind, table in part.tables.items()}
