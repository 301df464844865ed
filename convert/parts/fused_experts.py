"""The mixture of experts of OLMo-core's fused blocks (MoE v2): routed, latent and shared."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

from olmo_hybrid.checkpoint.native.classes import bad_field
from olmo_hybrid.convert.parts.experts import LOSS_WEIGHT, Experts, Latent, RouterLosses
from olmo_hybrid.convert.parts.fused_mlp import SWIGLU, TRANSPOSED, FusedMlp, check_width
from olmo_hybrid.convert.settings import values as v
from olmo_hybrid.convert.settings.fields import (
    ABSENT,
    OFF,
    ONE,
    OPTIONAL_SECTION,
    Only,
    Read,
    Reader,
    Section,
    Tables,
    inert,
    rms_norm,
    section,
)
from olmo_hybrid.convert.weights.layout import Layout, Piece

_ROUTER = "routed_experts_router"
_SIGMOID_EPSILON = 1e-7

_TABLES: Tables = {
    "RoutedExperts": {
        "d_model": Read(v.SIZE),
        "hidden_size": Read(v.SIZE),
        "num_experts": Read(v.EXPERTS),
        "bias": OFF,
        "activation": SWIGLU,
        # Only another activation reads the first two.
        **inert("activation_alpha activation_limit dtype rowwise_fp8"),
    },
    "MoERouterV2": {
        "d_model": Read(v.SIZE),
        "num_experts": Read(v.EXPERTS),
        "top_k": Read(v.EXPERTS),
        "gating_function": Only(("softmax", "sigmoid", "topk_softmax"), "softmax"),
        "sigmoid_stability_epsilon": Read(v.EPSILON, _SIGMOID_EPSILON),
        "normalize_expert_weights": Read(v.POSITIVE, None),
        "restore_weight_scale": Read(v.FLAG, False),
        "original_top_k": Read(v.EXPERTS, None),
        "emo": OPTIONAL_SECTION,
        "global_load_balancing": Read(v.FLAG, False),
        "expert_weight_scale": ONE,
        "bias": OFF,
        "score_correction_bias": OFF,
        "uniform_expert_assignment": OFF,
        "random_expert_assignment": OFF,
        "bias_gamma": ABSENT,
        "n_group": ABSENT,
        "topk_group": ABSENT,
        **inert("jitter_eps dtype record_routing_batch_size use_recompute_fp32_cast"),
        "lb_loss_weight": Read(LOSS_WEIGHT, None),
        "z_loss_weight": Read(LOSS_WEIGHT, None),
        **inert("lb_loss_granularity orth_loss_weight"),
    },
    "EmoRouter": {
        "eos_token_id": Read(v.TOKEN_ID),
        "min_document_expert_pool": Read(v.EXPERTS),
        "max_document_expert_pool": Read(v.EXPERTS),
        "eval_document_expert_pool": Read(v.EXPERTS, None),
    },
    "LatentMoE": {
        "latent_dim": Read(v.SIZE),
        "bias": Read(v.FLAG, False),
        "up_proj_input_norm": OPTIONAL_SECTION,
        "up_proj_input_norm_enabled": Read(v.FLAG, False),
    },
}


class Emo(NamedTuple):
    """Training routes each document within a pool of experts. By OLMo-core's names."""

    eos_token_id: int
    min_document_expert_pool: int
    max_document_expert_pool: int
    eval_document_expert_pool: int


@dataclass(frozen=True)
class FusedExperts(Experts):
    """`emo` and `balances_globally` act only in training. They are kept for an import."""

    module = ""
    key = "routed_experts"
    tables: ClassVar[Tables] = _TABLES

    emo: Emo | None = None
    balances_globally: bool = False

    @classmethod
    def read(cls, block: Section, reader: Reader) -> Self:
        experts, router = reader.required(block, cls.key), reader.required(block, _ROUTER)
        latent, count = _latent(block, reader), experts["num_experts"]
        check_width(experts, cls.key, latent.width if latent else reader.width)
        check_width(router, _ROUTER, reader.width)
        if not router["top_k"] <= router["num_experts"] == count:
            raise bad_field(
                f"block.{_ROUTER}.num_experts",
                router["num_experts"],
                f"{count}, and at least top_k",
            )
        gating, normalize = str(router["gating_function"]), router["normalize_expert_weights"]
        if gating == "topk_softmax":
            # A softmax over the chosen logits is the softmax over all, normalised.
            gating, normalize = "softmax", normalize or 1.0
        if gating == "sigmoid" and router["sigmoid_stability_epsilon"] != _SIGMOID_EPSILON:
            reader.object_to(f"block.{_ROUTER}.sigmoid_stability_epsilon is not {_SIGMOID_EPSILON}")
        return cls(
            experts["hidden_size"],
            count,
            router["top_k"],
            normalize,
            gating=gating,
            restores_scale=router["restore_weight_scale"],
            original_top_k=router["original_top_k"],
            shared_width=block[FusedMlp.key] and FusedMlp.read(block, reader).width,
            latent=latent,
            losses=RouterLosses(
                router["lb_loss_weight"] or 0.0,
                router["z_loss_weight"] or 0.0,
                divided_by_num_layers=False,
            ),
            emo=_emo(router, reader),
            balances_globally=router["global_load_balancing"],
        )

    def write(self, width: int) -> Section:
        router = section(
            "MoERouterV2",
            d_model=width,
            num_experts=self.count,
            top_k=self.top_k,
            gating_function=self.gating,
            normalize_expert_weights=self.normalize,
            restore_weight_scale=self.restores_scale,
            original_top_k=self.original_top_k,
            global_load_balancing=self.balances_globally,
            lb_loss_weight=self.losses.load_balancing or None,
            z_loss_weight=self.losses.z_loss or None,
            emo=self.emo and section("EmoRouter", **self.emo._asdict()),
        )
        inner = self.routed_width(width)
        sizes = {"d_model": inner, "hidden_size": self.width, "num_experts": self.count}
        block = {
            self.key: section("RoutedExperts", **sizes, bias=False, dtype="float32"),
            _ROUTER: router,
        }
        if self.latent:
            block["latent_moe"] = section(
                "LatentMoE",
                latent_dim=inner,
                bias=self.latent.bias,
                up_proj_input_norm_enabled=self.latent.eps is not None,
                up_proj_input_norm=None if self.latent.eps is None else rms_norm(self.latent.eps),
            )
        return block | (FusedMlp(self.shared_width).write(width) if self.shared_width else {})

    def lay_out(self, layout: Layout) -> None:
        count, hidden, inner = self.count, self.width, self.routed_width(layout.width)
        router = layout.stored(f"{_ROUTER}.weight", count * layout.width)
        layout.pieces["router.weight"] = Piece(router, reshaped=(count, layout.width))
        both = layout.seen_as(
            f"{self.key}.w_up_gate", (count, 2 * hidden, inner), count * 2 * hidden, inner
        )
        down = layout.seen_as(f"{self.key}.w_down", (count, hidden, inner), count * hidden, inner)
        for expert in range(count):
            # Up comes before gate.
            layout.pieces |= {
                f"experts.{expert}.w1": Piece(both.part((2 * expert + 1) * hidden, hidden)),
                f"experts.{expert}.w2": Piece(down.part(expert * hidden, hidden), TRANSPOSED),
                f"experts.{expert}.w3": Piece(both.part(2 * expert * hidden, hidden)),
            }
        if self.latent:
            layout.linear("latent_down_proj", inner, layout.width, self.latent.bias)
            layout.linear("latent_up_proj", layout.width, inner, self.latent.bias)
            if self.latent.eps is not None:
                layout.add("latent_up_proj_input_norm.weight", inner)
        if self.shared_width:
            FusedMlp(self.shared_width).lay_out(layout, "shared.")


def _latent(block: Section, reader: Reader) -> Latent | None:
    if (fields := reader.nested(block, "block.latent_moe")) is None:
        return None
    eps = None
    if fields["up_proj_input_norm_enabled"]:
        # Left out, it has OLMo-core's default epsilon, not the model's.
        norm = fields["up_proj_input_norm"] or section("LayerNorm", name="rms", bias=False)
        eps = reader.fields(norm, "block.latent_moe.up_proj_input_norm")["eps"]
    return Latent(fields["latent_dim"], fields["bias"], eps)


def _emo(router: Section, reader: Reader) -> Emo | None:
    if (fields := reader.nested(router, f"block.{_ROUTER}.emo")) is None:
        return None
    eos, least, most, pool = (fields[name] for name in Emo._fields)
    pool = pool or (least + most) // 2
    if pool != router["num_experts"]:
        reader.object_to(
            f"block.{_ROUTER}.emo.eval_document_expert_pool is {pool} of {router['num_experts']} "
            "experts, so routing depends on later tokens, which transformers cannot express"
        )
    return Emo(eos, least, most, pool)
