"""Where transformers keeps a model's weights, with the tables that several families share."""

from dataclasses import dataclass, field
from typing import Any

from olmo_hybrid.convert.architecture import LayerSpec
from olmo_hybrid.convert.weights.rules import WeightRule, WeightRules

NormNames = dict[str, tuple[str, ...]]
"""The names of each sublayer's norms. A key is a part's role, or its kind if that matters."""


@dataclass(frozen=True)
class ModuleSpec:
    """The transformers module for one kind of part. Conversion uses only `path` and `rules`.

    Attributes:
        path: Its path within the layer. The other names are relative to it.
        class_suffix: The end of its class name, since several modules may share one path.
        rules: Pairs of OLMo-core's and transformers' weight names.
        fused: The parameters that loading makes by concatenating stored tensors.
        setting_attributes: For each setting that parity reads, the attributes that hold it.
            For an epsilon, these are the norms.
        fixed: The settings that parity reports but that no attribute holds.
        router: The submodule that chooses the experts.
        experts: The submodule whose weights are too large to hold in memory at once.
        convolution: The function that applies `conv1d` in place of that module's `forward`.
        window_method: The method that limits the attention mask to a window, if there is one.
        kernels: Functions that transformers replaces with GPU-only kernels if they are installed.
    """

    path: str
    class_suffix: str
    rules: WeightRules
    fused: dict[str, tuple[str, ...]] = field(default_factory=dict)
    setting_attributes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    fixed: dict[str, Any] = field(default_factory=dict)
    router: str | None = None
    experts: str | None = None
    convolution: str | None = None
    window_method: str | None = None
    kernels: tuple[str, ...] = ()


@dataclass(frozen=True)
class WeightTable:
    """Where a family keeps each weight.

    Attributes:
        modules: The module for each kind of part that the family has.
        norms: The names of a layer's norms, for each norm order that the family has.
        optional_kinds: The kinds in `modules` that a model does not need to have.
        order_by_layer_type: The norm order, if the class derives it from the layer's type.
        embed_norm: The path of the norm after the embeddings, if the family can have one.
        norm_shift: What is added to the weights of the norms outside the parts.
    """

    modules: dict[str, ModuleSpec]
    norms: dict[str, NormNames]
    optional_kinds: tuple[str, ...] = ()
    order_by_layer_type: dict[str, str] = field(default_factory=dict)
    embed_norm: str | None = None
    norm_shift: float = 0.0

    def norm_names(self, layer: LayerSpec) -> list[str]:
        """Return the names of a layer's norms, in the order of the forward pass."""
        names: list[str] = []
        for sublayer in layer.sublayers:
            order = self.order_by_layer_type.get(layer.layer_type, sublayer.norm_order)
            if order not in self.norms:
                # The family cannot express this model, but `diff` and `parity` still compare it.
                order = next(iter(self.norms))
            by_part = self.norms[order]
            names += by_part.get(sublayer.part.kind) or by_part[sublayer.part.role]
        return names

    def layer_norms(self) -> dict[str, tuple[str, ...]]:
        """Return all the norm names that a layer may have, for each norm order."""
        return {order: sum(by_part.values(), ()) for order, by_part in self.norms.items()}


PRE_NORMS: NormNames = {"mixer": ("input_layernorm",), "mlp": ("post_attention_layernorm",)}
POST_NORMS: NormNames = {
    "mixer": ("post_attention_layernorm",),
    "mlp": ("post_feedforward_layernorm",),
}


def attention(
    *, qk_norm: bool = True, windows: bool = False, norm_shift: float = 0.0
) -> ModuleSpec:
    """Return the usual attention module.

    Args:
        qk_norm: Whether it has `q_norm` and `k_norm`.
        windows: Whether it has a `sliding_window` attribute.
        norm_shift: What is added to the weights of the QK norms.
    """
    attributes: dict[str, tuple[str, ...]] = {"rope": ("head_dim",), "score_scale": ("scaling",)}
    if qk_norm:
        attributes["qk_norm_eps"] = ("q_norm", "k_norm")
    attributes["window"] = ("sliding_window",) if windows else ()
    rules = (
        WeightRule("w_q.*", "q_proj.*"),
        WeightRule("w_k.*", "k_proj.*"),
        WeightRule("w_v.*", "v_proj.*"),
        WeightRule("w_out.*", "o_proj.*"),
        WeightRule("q_norm.weight", "q_norm.weight", norm_shift),
        WeightRule("k_norm.weight", "k_norm.weight", norm_shift),
    )
    return ModuleSpec("self_attn", "Attention", rules, setting_attributes=attributes)


MLP = ModuleSpec(
    "mlp",
    "MLP",
    rules=(
        WeightRule("w1.*", "gate_proj.*"),
        WeightRule("w3.*", "up_proj.*"),
        WeightRule("w2.*", "down_proj.*"),
    ),
    setting_attributes={"activation": ("act_fn",)},
)
EXPERT_RULES = (
    WeightRule("experts.#.w1", "experts.#.gate_proj.weight"),
    WeightRule("experts.#.w3", "experts.#.up_proj.weight"),
    WeightRule("experts.#.w2", "experts.#.down_proj.weight"),
)
EXPERTS = ModuleSpec(
    "mlp",
    "SparseMoeBlock",
    rules=(WeightRule("router.weight", "gate.weight"), *EXPERT_RULES),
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
CONVOLUTIONS = ("q_conv1d.weight", "k_conv1d.weight", "v_conv1d.weight")
_SAME_IN_BOTH = (
    WeightRule("q_conv1d.weight", "q_conv1d.weight"),
    WeightRule("k_conv1d.weight", "k_conv1d.weight"),
    WeightRule("v_conv1d.weight", "v_conv1d.weight"),
    WeightRule("o_norm.weight", "o_norm.weight"),
    WeightRule("A_log", "A_log"),
    WeightRule("dt_bias", "dt_bias"),
)
DELTA_NET = ModuleSpec(
    "linear_attn",
    "GatedDeltaNet",
    rules=(
        WeightRule("w_q.weight", "q_proj.weight"),
        WeightRule("w_k.weight", "k_proj.weight"),
        WeightRule("w_v.weight", "v_proj.weight"),
        WeightRule("w_a.weight", "a_proj.weight"),
        WeightRule("w_b.weight", "b_proj.weight"),
        WeightRule("w_g.weight", "g_proj.weight"),
        WeightRule("w_out.weight", "o_proj.weight"),
        *_SAME_IN_BOTH,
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
KDA = ModuleSpec(
    "self_attn",
    "KimiDeltaAttention",
    rules=(
        WeightRule("w_q.weight", "q_proj.weight"),
        WeightRule("w_k.weight", "k_proj.weight"),
        WeightRule("w_v.weight", "v_proj.weight"),
        WeightRule("w_b.weight", "beta_proj.weight"),
        WeightRule("w_out.weight", "o_proj.weight"),
        WeightRule("f_proj_1.*", "f_proj_1.*"),
        WeightRule("f_proj_2.*", "f_proj_2.*"),
        WeightRule("g_proj_1.*", "g_proj_1.*"),
        WeightRule("g_proj_2.*", "g_proj_2.*"),
        *_SAME_IN_BOTH,
    ),
    setting_attributes={
        "output_norm_eps": ("o_norm",),
        "output_gate": ("o_norm.activation",),
        "negative_eigenvalues": ("allow_neg_eigval",),
    },
)
