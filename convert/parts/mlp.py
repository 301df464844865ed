"""The dense, gated MLP."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from olmo_hybrid.convert.parts.part import Part
from olmo_hybrid.convert.settings import values as v
from olmo_hybrid.convert.settings.fields import (
    DEFAULT,
    Read,
    Reader,
    Section,
    Tables,
    inert,
    section,
)
from olmo_hybrid.convert.weights.layout import Layout

_TABLES: Tables = {
    "FeedForward": {
        "hidden_size": Read(v.SIZE),
        "bias": Read(v.FLAG, True),
        "activation": Read(v.one_of(*v.HF_ACTIVATIONS), "silu"),
        "name": DEFAULT,
        **inert("dtype"),
    },
}


@dataclass(frozen=True)
class Mlp(Part):
    kind = "dense"
    module = "feed_forward."
    key = "feed_forward"
    tables: ClassVar[Tables] = _TABLES

    width: int
    bias: bool
    activation: str

    @classmethod
    def read(cls, block: Section, reader: Reader) -> Self:
        fields = reader.required(block, "feed_forward")
        return cls(fields["hidden_size"], fields["bias"], fields["activation"])

    def write(self, width: int) -> Section:
        fields = {"hidden_size": self.width, "bias": self.bias, "activation": self.activation}
        return {"feed_forward": section("FeedForward", **fields)}

    def lay_out(self, layout: Layout) -> None:
        layout.linear("w1", self.width, layout.width, self.bias)
        layout.linear("w2", layout.width, self.width, self.bias)
        layout.linear("w3", self.width, layout.width, self.bias)

    def settings(self) -> dict[str, Any]:
        return {"hidden_size": self.width, "bias": self.bias, "activation": self.activation}

    def describe(self) -> str:
        return f"MLP of width {self.width}"
