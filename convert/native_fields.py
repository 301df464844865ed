"""Every field of OLMo-core's model config: translated, without effect on inference, or refused.

Defaults are those of the modules that the configs build, since `None` is left out of the JSON.
"""

from typing import Any, NamedTuple

from . import values as v


class Read(NamedTuple):
    """A field that is translated. Without a default it must be present."""

    kind: v.Kind
    default: Any = ...


class Only(NamedTuple):
    """A field of which Hugging Face models can express only some values."""

    allowed: tuple[Any, ...]
    default: Any = None


INERT = None
"""A field that sets initialisation, losses, dropout, precision or the choice of kernel."""

_SECTION = Read(v.OBJECT)
_OPTIONAL_SECTION = Read(v.OBJECT, None)
_ABSENT = Only((None,))
_OFF = Only((False,), False)
_ONE = Only((1,), 1)
_DEFAULT = Only(("default",), "default")
_NO_BIAS = Only((False,), True)
_GAIN = {"attention_rescale_factor": Read(v.POSITIVE, 1.0)}
_OLD_CONTEXT = {"old_context_len": Read(v.LENGTH, 8192)}


def _inert(names: str) -> dict[str, None]:
    return dict.fromkeys(names.split(), INERT)


FIELDS: dict[str, dict[str, Read | Only | None]] = {
    "Transformer": {
        "d_model": Read(v.SIZE),
        "vocab_size": Read(v.SIZE),
        "n_layers": Read(v.SIZE),
        # `block`, `block_pattern` and `block_overrides`, resolved to one block for each layer.
        "blocks": Read(v.list_of(v.OBJECT)),
        "lm_head": _SECTION,
        "tie_word_embeddings": Read(v.FLAG, False),
        "name": Only(("default", "moe"), "default"),
        "embedding_norm": _ABSENT,
        "embed_scale": _ONE,
        **_inert("dtype init_method init_seed init_std embedding_init_std freeze_params"),
    },
    "TransformerBlock": {
        "sequence_mixer": _SECTION,
        "layer_norm": _SECTION,
        "feed_forward": _OPTIONAL_SECTION,
        "feed_forward_moe": _OPTIONAL_SECTION,
        "name": Only(("default", "reordered_norm", "moe", "moe_reordered_norm"), "default"),
        "attention_residual_alpha": _ONE,
        "feed_forward_residual_alpha": _ONE,
        **_inert("dropout"),
    },
    "Attention": {
        "name": Only(("default", "fused", "fused_v2"), "default"),
        "n_heads": Read(v.HEADS, 16),
        "n_kv_heads": Read(v.HEADS, None),
        "head_dim": Read(v.HEAD_DIM, None),
        "bias": Read(v.FLAG, True),
        "gate": _OPTIONAL_SECTION,
        "rope": _OPTIONAL_SECTION,
        "qk_norm": _OPTIONAL_SECTION,
        "sliding_window": _OPTIONAL_SECTION,
        "use_head_qk_norm": Read(v.FLAG, False),
        "clip_qkv": _ABSENT,
        "scalable_softmax": _OFF,
        "qk_norm_per_head_gains": _OFF,
        "attention_sinks": _OFF,
        **_inert("dropout use_flash backend dtype use_recompute_qkv_prep"),
        **_inert("mxfp8_projections mxfp8_qkv_projection mxfp8_out_projection"),
        **_inert("mxfp8_save_qkv_for_backward"),
    },
    "Gate": {"granularity": Only(("elementwise",), "headwise"), **_inert("full_precision")},
    "SlidingWindowAttention": {
        "pattern": Read(v.list_of(v.WINDOW)),
        "force_full_attention_on_first_layer": Read(v.FLAG, True),
        "force_full_attention_on_last_layer": Read(v.FLAG, True),
    },
    "GatedDeltaNet": {
        "n_heads": Read(v.HEADS, 16),
        "n_v_heads": Read(v.HEADS, None),
        "head_dim": Read(v.HEAD_DIM, None),
        "expand_v": Read(v.POSITIVE, 2.0),
        "allow_neg_eigval": Read(v.FLAG, True),
        "conv_size": Read(v.HEAD_DIM, 4),
        "norm_eps": Read(v.EPSILON, 1e-5),
        "conv_bias": _OFF,
        **_inert("dtype"),
    },
    "RoPE": {
        "name": Only(("default", "fused", "complex"), "default"),
        "theta": Read(v.THETA, 500_000),
        "no_global_rope": Read(v.FLAG, False),
        "scaling": _OPTIONAL_SECTION,
        "partial_rotary_factor": Read(v.FRACTION, 1.0),
        **_inert("full_precision"),
    },
    "ABFRoPEScaling": {"new_theta": Read(v.THETA, 8_000_000), **_GAIN},
    "PIRoPEScaling": {"factor": Read(v.POSITIVE, 2.0), **_GAIN},
    "StepwiseRoPEScaling": {
        "factor": Read(v.POSITIVE, 32.0),
        "low_freq_proportion": Read(v.PROPORTION, 0.0),
        "high_freq_proportion": Read(v.FRACTION, 0.25),
        **_OLD_CONTEXT,
        **_GAIN,
    },
    "YaRNRoPEScaling": {
        "factor": Read(v.POSITIVE, 8.0),
        "beta_fast": Read(v.POSITIVE, 32),
        "beta_slow": Read(v.POSITIVE, 1),
        **_OLD_CONTEXT,
        # OLMo-core 2.x wrote this field for YaRN but never used it.
        **_inert("attention_rescale_factor"),
    },
    "LayerNorm": {
        "name": Only(("rms", "fused_rms", "cute_rms", "qwen_rms", "nemotron_rms"), "default"),
        "eps": Read(v.EPSILON, 1e-5),
        "elementwise_affine": Only((True,), True),
        "bias": _NO_BIAS,
        **_inert("full_precision dtype"),
    },
    "FeedForward": {
        "hidden_size": Read(v.SIZE),
        "bias": Read(v.FLAG, True),
        "activation": Read(v.one_of("silu", "gelu_tanh"), "silu"),
        "name": _DEFAULT,
        **_inert("dtype"),
    },
    "LMHead": {
        "layer_norm": _SECTION,
        "name": _DEFAULT,
        "bias": _NO_BIAS,
        **_inert("dtype loss_implementation"),
    },
    "MoE": {
        "name": Only(("default", "dropless"), "default"),
        "num_experts": Read(v.EXPERTS, 1),
        "hidden_size": Read(v.SIZE, 256),
        "router": _OPTIONAL_SECTION,
        "shared_mlp": _ABSENT,
        "latent_moe": _ABSENT,
        # Dropping tokens over capacity depends on the batch; parity reports its extent.
        **_inert("capacity_factor"),
        **_inert("lb_loss_weight lb_loss_granularity z_loss_weight scale_loss_by_num_layers dtype"),
    },
    "MoERouter": {
        "top_k": Read(v.EXPERTS, 1),
        "normalize_expert_weights": Read(v.POSITIVE, None),
        "name": _DEFAULT,
        "gating_function": Only(("softmax",), "softmax"),
        "uniform_expert_assignment": _OFF,
        "random_expert_assignment": _OFF,
        "bias_gamma": _ABSENT,
        **_inert("jitter_eps dtype"),
    },
}
