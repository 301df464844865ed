"""The mixture of experts of OLMo-core's fused (MoE v2) blocks: routed, latent and shared."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

from olmo_hybrid.checkpoint.native.classes import bad_field
from olmo_hybrid.convert.parts.experts import Experts, RouterLosses
from olmo_hybrid.convert.parts.mlp import ONLY_SWIGLU, TRANSPOSED, FusedMlp, require_d_model
from olmo_hybrid.convert.settings import values
from olmo_hybrid.convert.settings.fields import (
    ONLY_ABSENT,
    ONLY_FALSE,
    ONLY_ONE,
    OPTIONAL_SECTION,
    FieldTables,
    Only,
    Read,
    Section,
    SectionReader,
    ignored,
    rms_norm,
    section,
)
from olmo_hybrid.convert.weights.layout import Layout, Piece

_ROUTER = "routed_experts_router"
_SIGMOID_EPSILON = 1e-7

_OTHER_FIELDS: FieldTables = {
    "RoutedExperts": {
        "d_model": Read(values.SIZE),
        "bias": ONLY_FALSE,
        "activation": ONLY_SWIGLU,
        # SwiGLU does not use the first two.
        **ignored("activation_alpha", "activation_limit", "dtype", "rowwise_fp8"),
    },
    "MoERouterV2": {
        "d_model": Read(values.SIZE),
        "gating_function": Only(("softmax", "sigmoid", "topk_softmax"), "softmax"),
        "sigmoid_stability_epsilon": Read(values.EPSILON, _SIGMOID_EPSILON),
        "emo": OPTIONAL_SECTION,
        "expert_weight_scale": ONLY_ONE,
        "bias": ONLY_FALSE,
        "score_correction_bias": ONLY_FALSE,
        "uniform_expert_assignment": ONLY_FALSE,
        "random_expert_assignment": ONLY_FALSE,
        "bias_gamma": ONLY_ABSENT,
        "n_group": ONLY_ABSENT,
        "topk_group": ONLY_ABSENT,
        "lb_loss_weight": Read(values.LOSS_WEIGHT, None),
        "z_loss_weight": Read(values.LOSS_WEIGHT, None),
        **ignored("jitter_eps", "dtype", "record_routing_batch_size", "use_recompute_fp32_cast"),
        **ignored("lb_loss_granularity", "orth_loss_weight"),
    },
    "EmoRouter": {
        "eos_token_id": Read(values.TOKEN_ID),
        "min_document_expert_pool": Read(values.EXPERTS),
        "max_document_expert_pool": Read(values.EXPERTS),
        "eval_document_expert_pool": Read(values.EXPERTS, None),
    },
    "LatentMoE": {
        "up_proj_input_norm": OPTIONAL_SECTION,
        "up_proj_input_norm_enabled": Read(values.FLAG, False),
    },
}


class Emo(NamedTuple):
    """OLMo-core's `EmoRouterConfig`: training routes each document within a pool of experts."""

    eos_token_id: int
    min_document_expert_pool: int
    max_document_expert_pool: int
    eval_document_expert_pool: int


@dataclass(frozen=True, kw_only=True)
class FusedExperts(Experts):
    """OLMo-core's second mixture of experts (`RoutedExpertsConfig`)."""

    weight_prefix = ""
    block_field = "routed_experts"
    config_class = "RoutedExperts"
    other_fields: ClassVar[FieldTables] = _OTHER_FIELDS

    emo: Emo | None = None
    """It acts only in training, and is kept for a later import."""

    @classmethod
    def read(cls, block: Section, reader: SectionReader) -> Self:
        experts = reader.read_required(block, cls.block_field)
        router = reader.read_required(block, _ROUTER)
        sections = [experts, router]
        input_size = reader.hidden_size
        latent_norm_eps = None
        latent = reader.read_optional(block, "block.latent_moe")
        if latent:
            sections.append(latent)
            input_size = latent["latent_dim"]
            latent_norm_eps = _read_latent_norm_eps(latent, reader)
        require_d_model(experts, cls.block_field, input_size)
        require_d_model(router, _ROUTER, reader.hidden_size)
        if not router["top_k"] <= router["num_experts"] == experts["num_experts"]:
            raise bad_field(
                f"block.{_ROUTER}.num_experts",
                router["num_experts"],
                f"{experts['num_experts']}, and at least top_k",
            )

        gating_function = str(router["gating_function"])
        normalize = router["normalize_expert_weights"]
        if gating_function == "topk_softmax":
            # A softmax over the chosen logits equals a softmax over all that is then normalized.
            gating_function = "softmax"
            normalize = normalize or 1.0
        if gating_function == "sigmoid" and router["sigmoid_stability_epsilon"] != _SIGMOID_EPSILON:
            reader.report_unsupported(
                f"block.{_ROUTER}.sigmoid_stability_epsilon is not {_SIGMOID_EPSILON}"
            )
        shared_size = None
        if block[FusedMlp.block_field]:
            shared_size = FusedMlp.read(block, reader).intermediate_size
        losses = RouterLosses(
            load_balancing=router["lb_loss_weight"] or 0.0,
            z_loss=router["z_loss_weight"] or 0.0,
            divided_by_num_layers=False,
        )
        return cls.from_sections(
            *sections,
            gating_function=gating_function,
            normalize_expert_weights=normalize,
            shared_intermediate_size=shared_size,
            latent_norm_eps=latent_norm_eps,
            losses=losses,
            emo=_read_emo(router, reader),
        )

    def write(self, hidden_size: int) -> Section:
        block = {
            self.block_field: self.to_section(
                self.config_class,
                d_model=self.expert_input_size(hidden_size),
                bias=False,
                dtype="float32",
            ),
            _ROUTER: self.to_section(
                "MoERouterV2",
                d_model=hidden_size,
                gating_function=self.gating_function,
                lb_loss_weight=self.losses.load_balancing or None,
                z_loss_weight=self.losses.z_loss or None,
                emo=section("EmoRouter", **self.emo._asdict()) if self.emo else None,
            ),
        }
        if self.latent_dim:
            norm = None if self.latent_norm_eps is None else rms_norm(self.latent_norm_eps)
            block["latent_moe"] = self.to_section(
                "LatentMoE", up_proj_input_norm_enabled=norm is not None, up_proj_input_norm=norm
            )
        if self.shared_intermediate_size:
            block |= FusedMlp(intermediate_size=self.shared_intermediate_size).write(hidden_size)
        return block

    def add_weights(self, layout: Layout) -> None:
        hidden_size = layout.hidden_size
        input_size = self.expert_input_size(hidden_size)
        num_experts = self.num_experts
        size = self.intermediate_size
        router = layout.stored(f"{_ROUTER}.weight", num_experts * hidden_size)
        layout.pieces["router.weight"] = Piece(router, reshaped=(num_experts, hidden_size))
        up_and_gate = layout.viewed_as(
            f"{self.block_field}.w_up_gate",
            (num_experts, 2 * size, input_size),
            num_experts * 2 * size,
            input_size,
        )
        down = layout.viewed_as(
            f"{self.block_field}.w_down",
            (num_experts, size, input_size),
            num_experts * size,
            input_size,
        )
        for expert in range(num_experts):
            # Each expert's up projection comes before its gate.
            layout.pieces |= {
                f"experts.{expert}.w1": Piece(up_and_gate.part((2 * expert + 1) * size, size)),
                f"experts.{expert}.w2": Piece(down.part(expert * size, size), TRANSPOSED),
                f"experts.{expert}.w3": Piece(up_and_gate.part(2 * expert * size, size)),
            }
        if self.latent_dim:
            layout.linear("latent_down_proj", input_size, hidden_size, self.latent_bias)
            layout.linear("latent_up_proj", hidden_size, input_size, self.latent_bias)
            if self.latent_norm_eps is not None:
                layout.add("latent_up_proj_input_norm.weight", input_size)
        if self.shared_intermediate_size:
            FusedMlp(intermediate_size=self.shared_intermediate_size).add_weights(layout, "shared.")


def _read_latent_norm_eps(latent: Section, reader: SectionReader) -> float | None:
    if not latent["up_proj_input_norm_enabled"]:
        return None
    # If the norm is left out, it has OLMo-core's default epsilon and not the model's.
    norm = latent["up_proj_input_norm"] or section("LayerNorm", name="rms", bias=False)
    return reader.read(norm, "block.latent_moe.up_proj_input_norm")["eps"]


def _read_emo(router: Section, reader: SectionReader) -> Emo | None:
    fields = reader.read_optional(router, f"block.{_ROUTER}.emo")
    if fields is None:
        return None
    min_pool = fields["min_document_expert_pool"]
    max_pool = fields["max_document_expert_pool"]
    eval_pool = fields["eval_document_expert_pool"] or (min_pool + max_pool) // 2
    if eval_pool != router["num_experts"]:
        reader.report_unsupported(
            f"block.{_ROUTER}.emo.eval_document_expert_pool is {eval_pool} of "
            f"{router['num_experts']} experts, so routing depends on later tokens, "
            "which transformers cannot express"
        )
    return Emo(fields["eos_token_id"], min_pool, max_pool, eval_pool)
