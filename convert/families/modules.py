"""How transformers holds each kind of part, and the declarations that several families share."""

from dataclasses import dataclass, field
from typing import Any

from ..weights.rules import Rule, Rules


@dataclass(frozen=True)
class Module:
    """Names within it are relative to `path`, which is relative to the layer."""

    path: str
    class_suffix: str
    """Tells it from another module that may stand at the same path."""
    rules: Rules
    fused: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The parameters that loading makes of several stored tensors, end to end."""
    knobs: dict[str, tuple[str, ...]] = field(default_factory=dict)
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


def attention(*, qk_norm: bool = True, windows: bool = False, norm_shift: float = 0.0) -> Module:
    knobs: dict[str, tuple[str, ...]] = {"rope": ("head_dim",), "score_scale": ("scaling",)}
    knobs |= {"qk_norm_eps": ("q_norm", "k_norm")} if qk_norm else {}
    knobs["window"] = ("sliding_window",) if windows else ()
    rules = (
        Rule("w_q.*", "q_proj.*"),
        Rule("w_k.*", "k_proj.*"),
        Rule("w_v.*", "v_proj.*"),
        Rule("w_out.*", "o_proj.*"),
        Rule("q_norm.weight", "q_norm.weight", norm_shift),
        Rule("k_norm.weight", "k_norm.weight", norm_shift),
    )
    return Module("self_attn", "Attention", rules, knobs=knobs)


MLP = Module(
    "mlp",
    "MLP",
    (Rule("w1.*", "gate_proj.*"), Rule("w3.*", "up_proj.*"), Rule("w2.*", "down_proj.*")),
    knobs={"activation": ("act_fn",)},
)
EXPERTS = Module(
    "mlp",
    "SparseMoeBlock",
    (
        Rule("router.weight", "gate.weight"),
        Rule("experts.#.w1", "experts.#.gate_proj.weight"),
        Rule("experts.#.w3", "experts.#.up_proj.weight"),
        Rule("experts.#.w2", "experts.#.down_proj.weight"),
    ),
    fused={
        "experts.gate_up_proj": ("experts.#.gate_proj.weight", "experts.#.up_proj.weight"),
        "experts.down_proj": ("experts.#.down_proj.weight",),
    },
    knobs={"activation": ("experts.act_fn",), "normalized_routing": ("gate.norm_topk_prob",)},
    router="gate",
    experts="experts",
)
CONVOLUTIONS = tuple(f"{letter}_conv1d.weight" for letter in "qkv")
DELTA_NET = Module(
    "linear_attn",
    "GatedDeltaNet",
    (
        *(Rule(f"w_{letter}.weight", f"{letter}_proj.weight") for letter in "qkvabg"),
        Rule("w_out.weight", "o_proj.weight"),
        *(Rule(name, name) for name in (*CONVOLUTIONS, "o_norm.weight", "A_log", "dt_bias")),
    ),
    fused={"conv1d.weight": CONVOLUTIONS},
    knobs={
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
