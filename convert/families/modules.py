"""How transformers holds each kind of part, and the declarations that several families share."""

from dataclasses import dataclass, field
from typing import Any

from olmo_hybrid.convert.weights.rules import WeightRule, WeightRules


@dataclass(frozen=True)
class ModuleSpec:
    """Names within it are relative to `path`, which is relative to the layer."""

    path: str
    class_suffix: str
    """Tells it from another module that may stand at the same path."""
    rules: WeightRules
    fused: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The parameters that loading makes of several stored tensors, end to end."""
    setting_attributes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each setting parity reads, the attributes that hold it. An epsilon names norms."""
    fixed: dict[str, Any] = field(default_factory=dict)
    """Settings that no attribute holds."""
    router: str | None = None
    experts: str | None = None
    """The module whose weights are too many to hold at once."""
    convolution: str | None = None
    """The function that applies `conv1d`, in place of that module's own forward pass."""
    narrowing: str | None = None
    """The method that narrows the attention mask to a window, where the module does that."""
    kernels: tuple[str, ...] = ()
    """Functions that transformers swaps for GPU-only ones wherever such are installed."""


PRE_NORMS = ("input_layernorm", "post_attention_layernorm")
POST_NORMS = ("post_attention_layernorm", "post_feedforward_layernorm")


def attention(
    *, qk_norm: bool = True, windows: bool = False, norm_shift: float = 0.0
) -> ModuleSpec:
    setting_attributes: dict[str, tuple[str, ...]] = {
        "rope": ("head_dim",),
        "score_scale": ("scaling",),
    }
    setting_attributes |= {"qk_norm_eps": ("q_norm", "k_norm")} if qk_norm else {}
    setting_attributes["window"] = ("sliding_window",) if windows else ()
    rules = (
        WeightRule("w_q.*", "q_proj.*"),
        WeightRule("w_k.*", "k_proj.*"),
        WeightRule("w_v.*", "v_proj.*"),
        WeightRule("w_out.*", "o_proj.*"),
        WeightRule("q_norm.weight", "q_norm.weight", norm_shift),
        WeightRule("k_norm.weight", "k_norm.weight", norm_shift),
    )
    return ModuleSpec("self_attn", "Attention", rules, setting_attributes=setting_attributes)


MLP = ModuleSpec(
    "mlp",
    "MLP",
    (
        WeightRule("w1.*", "gate_proj.*"),
        WeightRule("w3.*", "up_proj.*"),
        WeightRule("w2.*", "down_proj.*"),
    ),
    setting_attributes={"activation": ("act_fn",)},
)
EXPERTS = ModuleSpec(
    "mlp",
    "SparseMoeBlock",
    (
        WeightRule("router.weight", "gate.weight"),
        WeightRule("experts.#.w1", "experts.#.gate_proj.weight"),
        WeightRule("experts.#.w3", "experts.#.up_proj.weight"),
        WeightRule("experts.#.w2", "experts.#.down_proj.weight"),
    ),
    fused={
        "experts.gate_up_proj": ("experts.#.gate_proj.weight", "experts.#.up_proj.weight"),
        "experts.down_proj": ("experts.#.down_proj.weight",),
    },
    setting_attributes={
        "activation": ("experts.act_fn",),
        "normalized_routing": ("gate.norm_topk_prob",),
    },
    router="gate",
    experts="experts",
)
CONVOLUTIONS = tuple(f"{letter}_conv1d.weight" for letter in "qkv")
DELTA_NET = ModuleSpec(
    "linear_attn",
    "GatedDeltaNet",
    (
        *(WeightRule(f"w_{letter}.weight", f"{letter}_proj.weight") for letter in "qkvabg"),
        WeightRule("w_out.weight", "o_proj.weight"),
        *(WeightRule(name, name) for name in (*CONVOLUTIONS, "o_norm.weight", "A_log", "dt_bias")),
    ),
    fused={"conv1d.weight": CONVOLUTIONS},
    setting_attributes={
        "conv_activation": ("activation",),
        "output_norm_eps": ("o_norm",),
        "negative_eigenvalues": ("allow_neg_eigval",),
    },
    convolution="causal_conv1d_fn",
    kernels=(
        "causal_conv1d_fn",
        "causal_conv1d_update",
        "torch_chunk_gated_delta_rule",
        "torch_recurrent_gated_delta_rule",
    ),
)
