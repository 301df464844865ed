"""Where our bundled layers keep their weights and settings. Two families are built from them."""

from dataclasses import replace

from olmo_hybrid.convert.families import modules
from olmo_hybrid.convert.families.modules import ModuleSpec, NormNames
from olmo_hybrid.convert.weights.rules import WeightRule

PERI_NORMS: NormNames = {
    "mixer": ("pre_attention_layernorm", "post_attention_layernorm"),
    "mlp": ("pre_feedforward_layernorm", "post_feedforward_layernorm"),
}
EMBED_NORM = "model.embed_norm"

_USUAL_ATTENTION = modules.attention(windows=True)
ATTENTION = ModuleSpec(
    "self_attn",
    "OlmoCoreAttention",
    rules=(
        *_USUAL_ATTENTION.rules,
        WeightRule("w_g.*", "g_proj.*"),
        WeightRule("ssmax_scale", "ssmax_scale"),
    ),
    setting_attributes={
        **_USUAL_ATTENTION.setting_attributes,
        "rope": ("head_dim", "rotary_emb"),
        "attention_gate": ("gate_type",),
        "scalable_softmax": ("ssmax_scale",),
    },
)
DELTA_NET = ModuleSpec(
    "linear_attn",
    "OlmoCoreGatedDeltaNet",
    rules=modules.DELTA_NET.rules,
    setting_attributes={
        "conv_activation": ("activation",),
        "output_norm_eps": ("o_norm",),
        "negative_eigenvalues": ("allow_neg_eigval",),
    },
)
KDA = replace(
    DELTA_NET,
    class_suffix="OlmoCoreKimiDeltaAttention",
    rules=modules.KDA.rules,
    setting_attributes=DELTA_NET.setting_attributes | {"output_gate": ("o_norm.activation",)},
)
MLP = replace(modules.MLP, class_suffix="OlmoCoreMLP")
ROUTER_ATTRIBUTES: dict[str, tuple[str, ...]] = {
    "gating_function": ("router.gating_function",),
    "routing_norm": ("router.normalize_expert_weights",),
    "restore_weight_scale": ("router.restore_weight_scale",),
    "original_top_k": ("router.original_num_experts_per_tok",),
}
EXPERTS = ModuleSpec(
    "mlp",
    "OlmoCoreSparseMoeBlock",
    rules=(
        WeightRule("router.weight", "router.gate.weight"),
        *modules.EXPERT_RULES,
        WeightRule("latent_down_proj.*", "latent_down_proj.*"),
        WeightRule("latent_up_proj_input_norm.*", "latent_up_proj_input_norm.*"),
        WeightRule("latent_up_proj.*", "latent_up_proj.*"),
        WeightRule("shared.w1.*", "shared_expert.gate_proj.*"),
        WeightRule("shared.w3.*", "shared_expert.up_proj.*"),
        WeightRule("shared.w2.*", "shared_expert.down_proj.*"),
    ),
    fused=modules.EXPERTS.fused,
    setting_attributes={
        "activation": ("experts.act_fn",),
        **ROUTER_ATTRIBUTES,
    },
    router="router",
    experts="experts",
)
