"""The dense, gated MLP, in the two forms in which OLMo-core stores it."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from olmo_hybrid.checkpoint.native.classes import bad_field
from olmo_hybrid.convert.parts.part import Part
from olmo_hybrid.convert.settings import values
from olmo_hybrid.convert.settings.fields import (
    ONLY_DEFAULT,
    ONLY_FALSE,
    ONLY_ONE,
    REQUIRED,
    FieldTables,
    Only,
    Read,
    Section,
    SectionReader,
    ignored,
)
from olmo_hybrid.convert.settings.setting import setting
from olmo_hybrid.convert.weights.layout import Layout, Piece
from olmo_hybrid.convert.weights.transforms import Chain, Transpose

ONLY_SWIGLU = Only(("swiglu",), "swiglu")
TRANSPOSED = Chain((Transpose(),))


@dataclass(frozen=True, kw_only=True)
class Mlp(Part):
    """A gated MLP: `w2(activation(w1(x)) * w3(x))`."""

    kind = "dense"
    weight_prefix = "feed_forward."
    block_field = "feed_forward"
    config_class = "FeedForward"
    other_fields: ClassVar[FieldTables] = {
        "FeedForward": {"name": ONLY_DEFAULT, **ignored("dtype")}
    }

    intermediate_size: int = setting(
        "the MLP's intermediate size",
        values.SIZE,
        field="hidden_size",
        defaults={"FeedForward": REQUIRED, "SharedExperts": REQUIRED},
        hf_key="intermediate_size",
    )
    bias: bool = setting(
        "the MLP's bias", values.FLAG, default=False, field="bias", defaults={"FeedForward": True}
    )
    activation: str = setting(
        "the MLP's activation",
        values.ACTIVATION,
        default="silu",
        field="activation",
        defaults={"FeedForward": "silu"},
        hf_key="hidden_act",
        parity_key="activation",
    )

    @classmethod
    def read(cls, block: Section, reader: SectionReader) -> Self:
        return cls.from_sections(reader.read_required(block, cls.block_field))

    def write(self, hidden_size: int) -> Section:
        return {self.block_field: self.to_section(self.config_class)}

    def add_weights(self, layout: Layout) -> None:
        layout.linear("w1", self.intermediate_size, layout.hidden_size, self.bias)
        layout.linear("w2", layout.hidden_size, self.intermediate_size, self.bias)
        layout.linear("w3", self.intermediate_size, layout.hidden_size, self.bias)

    def describe(self) -> str:
        return f"MLP of size {self.intermediate_size}"


@dataclass(frozen=True, kw_only=True)
class FusedMlp(Mlp):
    """The shared expert of a fused (MoE v2) block. Without routed experts, it is a dense MLP."""

    weight_prefix = ""
    block_field = "shared_experts"
    config_class = "SharedExperts"
    other_fields: ClassVar[FieldTables] = {
        "SharedExperts": {
            "d_model": Read(values.SIZE),
            "num_experts": ONLY_ONE,
            "bias": ONLY_FALSE,
            "activation": ONLY_SWIGLU,
            **ignored("dtype"),
        }
    }

    @classmethod
    def read(cls, block: Section, reader: SectionReader) -> Self:
        fields = reader.read_required(block, cls.block_field)
        require_d_model(fields, cls.block_field, reader.hidden_size)
        return cls.from_sections(fields)

    def write(self, hidden_size: int) -> Section:
        fields = self.to_section(
            self.config_class, d_model=hidden_size, num_experts=1, bias=False, dtype="float32"
        )
        return {self.block_field: fields}

    def add_weights(self, layout: Layout, prefix: str = "") -> None:
        hidden_size = layout.hidden_size
        size = self.intermediate_size
        # Both tensors have the input dimension first, and the up projection comes before the gate.
        up_and_gate = layout.stored(f"{self.block_field}.w_up_gate", hidden_size, 2 * size)
        down = layout.viewed_as(
            f"{self.block_field}.w_down", (1, size, hidden_size), size, hidden_size
        )
        slices = {
            "w1": replace(up_and_gate, columns=(size, 2 * size)),
            "w2": down,
            "w3": replace(up_and_gate, columns=(0, size)),
        }
        for name, tensor_slice in slices.items():
            layout.pieces[f"{prefix}{name}.weight"] = Piece(tensor_slice, TRANSPOSED)


def require_d_model(fields: Section, block_field: str, expected: int) -> None:
    """Refuse a section of a fused block whose `d_model` is not the size of its input."""
    if fields["d_model"] != expected:
        raise bad_field(f"block.{block_field}.d_model", fields["d_model"], str(expected))
