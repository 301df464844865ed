"""A mixture of experts, dropless or with a capacity."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

from olmo_hybrid.checkpoint.native.classes import bad_field
from olmo_hybrid.convert.parts.part import Part
from olmo_hybrid.convert.settings import values as v
from olmo_hybrid.convert.settings.fields import (
    ABSENT,
    DEFAULT,
    OFF,
    OPTIONAL_SECTION,
    Only,
    Read,
    Reader,
    Section,
    Tables,
    inert,
    section,
)
from olmo_hybrid.convert.weights.layout import Layout, Piece
from olmo_hybrid.convert.weights.transforms import Chain, Transpose

LOSS_WEIGHT = v.number("a number, 0 or more", lambda value: 0 <= value < 1e30)

_TABLES: Tables = {
    "MoE": {
        "name": Only(("default", "dropless"), "default"),
        "num_experts": Read(v.EXPERTS, 1),
        "hidden_size": Read(v.SIZE, 256),
        "router": OPTIONAL_SECTION,
        "shared_mlp": ABSENT,
        "latent_moe": ABSENT,
        # Dropping tokens over capacity depends on the batch; parity reports its extent.
        **inert("capacity_factor"),
        "lb_loss_weight": Read(LOSS_WEIGHT, 0.01),
        "z_loss_weight": Read(LOSS_WEIGHT, None),
        "scale_loss_by_num_layers": Read(v.FLAG, True),
        **inert("lb_loss_granularity dtype"),
    },
    "MoERouter": {
        "top_k": Read(v.EXPERTS, 1),
        "normalize_expert_weights": Read(v.POSITIVE, None),
        "name": DEFAULT,
        "gating_function": Only(("softmax",), "softmax"),
        "uniform_expert_assignment": OFF,
        "random_expert_assignment": OFF,
        "bias_gamma": ABSENT,
        **inert("jitter_eps dtype"),
    },
}


class Latent(NamedTuple):
    """A narrower space in which the routed experts work."""

    width: int
    bias: bool
    eps: float | None
    """Of the norm on the way out of it, if there is one."""


class RouterLosses(NamedTuple):
    """The weights of the router's auxiliary losses, which act only in training. Zero is off."""

    load_balancing: float = 0.0
    z_loss: float = 0.0
    divided_by_num_layers: bool = True
    """Whether each layer's loss gets the weight divided by the number of layers, or all of it."""


@dataclass(frozen=True)
class Experts(Part):
    kind = "feed_forward_moe"
    module = "feed_forward_moe."
    key = "feed_forward_moe"
    tables: ClassVar[Tables] = _TABLES

    width: int
    count: int
    top_k: int
    normalize: float | None
    activation: str = "silu"
    gating: str = "softmax"
    restores_scale: bool = False
    """The experts' weights are multiplied by `top_k`."""
    original_top_k: int | None = None
    shared_width: int | None = None
    latent: Latent | None = None
    has_capacity: bool = False
    losses: RouterLosses = field(default_factory=RouterLosses)

    @classmethod
    def read(cls, block: Section, reader: Reader) -> Self:
        fields, path = reader.required(block, "feed_forward_moe"), "block.feed_forward_moe.router"
        router = reader.fields(fields["router"] or section("MoERouter"), path)
        if router["top_k"] > fields["num_experts"]:
            raise bad_field(f"{path}.top_k", router["top_k"], "at most num_experts")
        return cls(
            fields["hidden_size"],
            fields["num_experts"],
            router["top_k"],
            router["normalize_expert_weights"],
            has_capacity=fields["name"] == "default",
            losses=RouterLosses(
                fields["lb_loss_weight"] or 0.0,
                fields["z_loss_weight"] or 0.0,
                divided_by_num_layers=bool(fields["scale_loss_by_num_layers"]),
            ),
        )

    def write(self, width: int) -> Section:
        router = section("MoERouter", top_k=self.top_k, normalize_expert_weights=self.normalize)
        experts = section(
            "MoE",
            name="dropless",
            router=router,
            num_experts=self.count,
            hidden_size=self.width,
            # A zero is written out, because OLMo-core reads an absent weight as 0.01.
            lb_loss_weight=self.losses.load_balancing,
            z_loss_weight=self.losses.z_loss or None,
            scale_loss_by_num_layers=self.losses.divided_by_num_layers,
        )
        return {"feed_forward_moe": experts}

    def lay_out(self, layout: Layout) -> None:
        router = layout.stored("router.weight", self.count * layout.width)
        layout.pieces["router.weight"] = Piece(router, reshaped=(self.count, layout.width))
        for matrix in ("w1", "w2", "w3"):
            # The capacity kind stores w1 and w3 input-first; both kinds store w2 so.
            wide_first = self.has_capacity and matrix != "w2"
            rows, columns = (layout.width, self.width) if wide_first else (self.width, layout.width)
            stack = layout.stored(f"experts.mlp.{matrix}", self.count * rows, columns)
            transform = Chain((Transpose(),) if wide_first or matrix == "w2" else ())
            for expert in range(self.count):
                piece = Piece(stack.part(expert * rows, rows), transform)
                layout.pieces[f"experts.{expert}.{matrix}"] = piece

    def settings(self) -> dict[str, Any]:
        return {
            "hidden_size": self.width,
            "num_experts": self.count,
            "router.top_k": self.top_k,
            "router.normalize_expert_weights": self.normalize or "off",
            "activation": self.activation,
            "router.gating_function": self.gating,
            "router.restore_weight_scale": self.restores_scale,
            "router.original_top_k": (self.original_top_k != self.top_k and self.original_top_k)
            or "off",
            "shared_experts.hidden_size": self.shared_width or "off",
            "latent_moe.latent_dim": self.latent.width if self.latent else "off",
            "latent_moe.bias": bool(self.latent and self.latent.bias),
            "latent_moe.up_proj_input_norm.eps": (self.latent and self.latent.eps) or "off",
        }

    def describe(self) -> str:
        text = f"{self.top_k} of {self.count} experts of width {self.width}"
        text += f" in a latent width of {self.latent.width}" if self.latent else ""
        return text + (f", a shared one of {self.shared_width}" if self.shared_width else "")

    def routed_width(self, width: int) -> int:
        """Of what the routed experts take and give, in a model of `width`."""
        return self.latent.width if self.latent else width

    def idle_parameters(self, width: int) -> int:
        return (self.count - self.top_k) * 3 * self.width * self.routed_width(width)

    def notes(self) -> list[str]:
        note = "Training dropped tokens over an expert's capacity. The export drops none."
        return [note] if self.has_capacity else []
