"""A mixture of experts, either dropless or with a capacity for each expert."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

from olmo_hybrid.checkpoint.native.classes import bad_field
from olmo_hybrid.convert.parts.mlp import TRANSPOSED
from olmo_hybrid.convert.parts.part import Part
from olmo_hybrid.convert.settings import values
from olmo_hybrid.convert.settings.fields import (
    ONLY_ABSENT,
    ONLY_DEFAULT,
    ONLY_FALSE,
    OPTIONAL_SECTION,
    REQUIRED,
    FieldTables,
    Only,
    Read,
    Section,
    SectionReader,
    ignored,
    section,
)
from olmo_hybrid.convert.settings.setting import setting
from olmo_hybrid.convert.weights.layout import Layout, Piece
from olmo_hybrid.convert.weights.transforms import Chain

_OTHER_FIELDS: FieldTables = {
    "MoE": {
        "name": Only(("default", "dropless"), "default"),
        "router": OPTIONAL_SECTION,
        "shared_mlp": ONLY_ABSENT,
        "latent_moe": ONLY_ABSENT,
        "lb_loss_weight": Read(values.LOSS_WEIGHT, 0.01),
        "z_loss_weight": Read(values.LOSS_WEIGHT, None),
        "scale_loss_by_num_layers": Read(values.FLAG, True),
        # Which tokens exceed the capacity depends on the batch. Parity reports how many do.
        **ignored("capacity_factor", "lb_loss_granularity", "dtype"),
    },
    "MoERouter": {
        "name": ONLY_DEFAULT,
        "gating_function": Only(("softmax",), "softmax"),
        "uniform_expert_assignment": ONLY_FALSE,
        "random_expert_assignment": ONLY_FALSE,
        "bias_gamma": ONLY_ABSENT,
        **ignored("jitter_eps", "dtype"),
    },
}


class RouterLosses(NamedTuple):
    """The weights of the router's auxiliary losses, which act only in training. Zero is off."""

    load_balancing: float = 0.0
    z_loss: float = 0.0
    divided_by_num_layers: bool = True
    """Whether each layer's loss gets the weight divided by the number of layers, or all of it."""


@dataclass(frozen=True, kw_only=True)
class Experts(Part):
    """OLMo-core's first mixture of experts (`MoEConfig`).

    It also declares the settings that only `FusedExperts` can have, so that the two compare.
    """

    kind = "feed_forward_moe"
    weight_prefix = "feed_forward_moe."
    block_field = "feed_forward_moe"
    config_class = "MoE"
    other_fields: ClassVar[FieldTables] = _OTHER_FIELDS

    intermediate_size: int = setting(
        "the experts' intermediate size",
        values.SIZE,
        field="hidden_size",
        defaults={"MoE": 256, "RoutedExperts": REQUIRED},
        hf_key="moe_intermediate_size",
    )
    num_experts: int = setting(
        "the number of experts",
        values.EXPERTS,
        field="num_experts",
        defaults={"MoE": 1, "RoutedExperts": REQUIRED, "MoERouterV2": REQUIRED},
        hf_key="num_experts",
    )
    top_k: int = setting(
        "the number of experts for each token",
        values.EXPERTS,
        field="top_k",
        defaults={"MoERouter": 1, "MoERouterV2": REQUIRED},
        hf_key="num_experts_per_tok",
        compared_as="router.top_k",
    )
    normalize_expert_weights: float | None = setting(
        "the norm of the experts' weights",
        values.POSITIVE,
        default=None,
        field="normalize_expert_weights",
        defaults={"MoERouter": None, "MoERouterV2": None},
        hf_key="normalize_expert_weights",
        hf_default=None,
        to_hf=float,
        compared_as="router.normalize_expert_weights",
        parity_key="routing_norm",
    )
    """The p of the p-norm by which the weights of a token's experts are divided."""
    activation: str = setting(
        "the experts' activation",
        values.ACTIVATION,
        default="silu",
        hf_key="hidden_act",
        compared_as="activation",
    )
    gating_function: str = setting(
        "the router's gating function",
        values.one_of("softmax", "sigmoid"),
        default="softmax",
        hf_key="gating_function",
        hf_default="softmax",
        compared_as="router.gating_function",
        parity_key="gating_function",
    )
    restore_weight_scale: bool = setting(
        "multiplying the experts' weights by their number",
        values.FLAG,
        default=False,
        field="restore_weight_scale",
        defaults={"MoERouterV2": False},
        hf_key="restore_weight_scale",
        compared_as="router.restore_weight_scale",
        parity_key="restore_weight_scale",
    )
    original_top_k: int | None = setting(
        "the number of experts that their weights are scaled for",
        values.EXPERTS,
        default=None,
        field="original_top_k",
        defaults={"MoERouterV2": None},
        hf_key="original_num_experts_per_tok",
        hf_default=None,
        compared_as="router.original_top_k",
        parity_key="original_top_k",
    )
    shared_intermediate_size: int | None = setting(
        "the shared expert's intermediate size",
        values.SIZE,
        default=None,
        hf_key="shared_expert_intermediate_size",
        hf_default=None,
        compared_as="shared_experts.hidden_size",
    )
    latent_dim: int | None = setting(
        "the size of the latent space in which the routed experts work",
        values.SIZE,
        default=None,
        field="latent_dim",
        defaults={"LatentMoE": REQUIRED},
        hf_key="latent_moe_dim",
        hf_default=None,
        compared_as="latent_moe.latent_dim",
    )
    latent_bias: bool = setting(
        "the latent projections' bias",
        values.FLAG,
        default=False,
        field="bias",
        defaults={"LatentMoE": False},
        hf_key="latent_moe_bias",
        hf_default=False,
        compared_as="latent_moe.bias",
    )
    latent_norm_eps: float | None = setting(
        "the epsilon of the norm before the latent up projection",
        values.EPSILON,
        default=None,
        compared_as="latent_moe.up_proj_input_norm.eps",
    )
    global_load_balancing: bool = setting(
        "balancing the load over all ranks",
        values.FLAG,
        default=False,
        field="global_load_balancing",
        defaults={"MoERouterV2": False},
        hf_key="global_load_balancing",
        hf_default=False,
        compared=False,
    )
    has_capacity: bool = False
    """Whether training dropped the tokens over an expert's capacity."""
    losses: RouterLosses = field(default_factory=RouterLosses)

    @classmethod
    def read(cls, block: Section, reader: SectionReader) -> Self:
        fields = reader.read_required(block, cls.block_field)
        router_path = "block.feed_forward_moe.router"
        router = reader.read(fields["router"] or section("MoERouter"), router_path)
        if router["top_k"] > fields["num_experts"]:
            raise bad_field(f"{router_path}.top_k", router["top_k"], "at most num_experts")
        losses = RouterLosses(
            load_balancing=fields["lb_loss_weight"] or 0.0,
            z_loss=fields["z_loss_weight"] or 0.0,
            divided_by_num_layers=bool(fields["scale_loss_by_num_layers"]),
        )
        return cls.from_sections(
            fields, router, has_capacity=fields["name"] == "default", losses=losses
        )

    def write(self, hidden_size: int) -> Section:
        fields = self.to_section(
            self.config_class,
            name="dropless",
            router=self.to_section("MoERouter"),
            # A zero is written out, because OLMo-core reads an absent weight as 0.01.
            lb_loss_weight=self.losses.load_balancing,
            z_loss_weight=self.losses.z_loss or None,
            scale_loss_by_num_layers=self.losses.divided_by_num_layers,
        )
        return {self.block_field: fields}

    def compared_value(self, name: str) -> Any:
        value = getattr(self, name)
        if name == "original_top_k" and value == self.top_k:
            return None
        return value

    def add_weights(self, layout: Layout) -> None:
        hidden_size = layout.hidden_size
        router = layout.stored("router.weight", self.num_experts * hidden_size)
        layout.pieces["router.weight"] = Piece(router, reshaped=(self.num_experts, hidden_size))
        for matrix in ("w1", "w2", "w3"):
            # Experts with a capacity store every matrix with the input dimension first.
            # Dropless experts store only w2 in that way.
            is_transposed = self.has_capacity or matrix == "w2"
            if self.has_capacity and matrix != "w2":
                rows, columns = hidden_size, self.intermediate_size
            else:
                rows, columns = self.intermediate_size, hidden_size
            stacked = layout.stored(f"experts.mlp.{matrix}", self.num_experts * rows, columns)
            transform = TRANSPOSED if is_transposed else Chain()
            for expert in range(self.num_experts):
                piece = Piece(stacked.part(expert * rows, rows), transform)
                layout.pieces[f"experts.{expert}.{matrix}"] = piece

    def describe(self) -> str:
        text = f"{self.top_k} of {self.num_experts} experts of size {self.intermediate_size}"
        if self.latent_dim:
            text += f" with a latent size of {self.latent_dim}"
        if self.shared_intermediate_size:
            text += f", a shared one of {self.shared_intermediate_size}"
        return text

    def expert_input_size(self, hidden_size: int) -> int:
        """Return the size of a routed expert's input and output."""
        return self.latent_dim or hidden_size

    def inactive_parameters(self, hidden_size: int) -> int:
        per_expert = 3 * self.intermediate_size * self.expert_input_size(hidden_size)
        return (self.num_experts - self.top_k) * per_expert

    def notes(self) -> list[str]:
        if self.has_capacity:
            return ["Training dropped tokens over an expert's capacity. The export drops none."]
        return []
