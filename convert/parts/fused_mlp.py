"""The shared expert of OLMo-core's fused blocks. Alone, it is how they store a dense MLP."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from olmo_hybrid.checkpoint.native.classes import bad_field
from olmo_hybrid.convert.parts.mlp import Mlp
from olmo_hybrid.convert.settings import values as v
from olmo_hybrid.convert.settings.fields import (
    OFF,
    ONE,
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

SWIGLU = Only(("swiglu",), "swiglu")
TRANSPOSED = Chain((Transpose(),))

_TABLES: Tables = {
    "SharedExperts": {
        "d_model": Read(v.SIZE),
        "hidden_size": Read(v.SIZE),
        "num_experts": ONE,
        "bias": OFF,
        "activation": SWIGLU,
        **inert("dtype"),
    }
}


@dataclass(frozen=True)
class FusedMlp(Mlp):
    module = ""
    key = "shared_experts"
    tables: ClassVar[Tables] = _TABLES

    bias: bool = False
    activation: str = "silu"

    @classmethod
    def read(cls, block: Section, reader: Reader) -> Self:
        fields = reader.required(block, cls.key)
        check_width(fields, cls.key, reader.width)
        return cls(fields["hidden_size"])

    def write(self, width: int) -> Section:
        sizes = {"d_model": width, "hidden_size": self.width, "num_experts": 1}
        return {self.key: section("SharedExperts", **sizes, bias=False, dtype="float32")}

    def lay_out(self, layout: Layout, prefix: str = "") -> None:
        # Both are input-first, and up comes before gate.
        both = layout.stored(f"{self.key}.w_up_gate", layout.width, 2 * self.width)
        down = layout.seen_as(
            f"{self.key}.w_down", (1, self.width, layout.width), self.width, layout.width
        )
        spans = {
            "w1": replace(both, columns=(self.width, 2 * self.width)),
            "w2": down,
            "w3": replace(both, columns=(0, self.width)),
        }
        for name, span in spans.items():
            layout.pieces[f"{prefix}{name}.weight"] = Piece(span, TRANSPOSED)


def check_width(fields: Section, key: str, wanted: int) -> None:
    if fields["d_model"] != wanted:
        raise bad_field(f"block.{key}.d_model", fields["d_model"], str(wanted))
