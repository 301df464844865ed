"""GatedDeltaNet."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from olmo_hybrid.checkpoint.native.classes import bad_field
from olmo_hybrid.convert.parts.part import Mixer
from olmo_hybrid.convert.settings import values as v
from olmo_hybrid.convert.settings.fields import (
    OFF,
    Read,
    Reader,
    Section,
    Tables,
    inert,
    section,
)
from olmo_hybrid.convert.weights.layout import Layout

_TABLES: Tables = {
    "GatedDeltaNet": {
        "n_heads": Read(v.HEADS, 16),
        "n_v_heads": Read(v.HEADS, None),
        "head_dim": Read(v.HEAD_DIM, None),
        "expand_v": Read(v.POSITIVE, 2.0),
        "allow_neg_eigval": Read(v.FLAG, True),
        "conv_size": Read(v.HEAD_DIM, 4),
        "norm_eps": Read(v.EPSILON, 1e-5),
        "conv_bias": OFF,
        **inert("dtype"),
    },
}


@dataclass(frozen=True)
class DeltaNet(Mixer):
    kind = "gated_delta_net"
    tables: ClassVar[Tables] = _TABLES

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int
    negative_eigenvalues: bool
    eps: float
    conv_activation: str = "silu"

    @classmethod
    def read(cls, block: Section, reader: Reader) -> Self:
        fields = reader.fields(block["sequence_mixer"], "sequence_mixer")
        heads, key_dim, expansion = fields["n_heads"], reader.head_dim(fields), fields["expand_v"]
        value_heads, value_dim = fields["n_v_heads"] or heads, int(key_dim * expansion)
        if value_heads % heads:
            raise bad_field("sequence_mixer.n_v_heads", value_heads, f"a multiple of {heads}")
        if not math.isclose(value_dim, key_dim * expansion, rel_tol=1e-5):
            raise bad_field("sequence_mixer.expand_v", expansion, f"a multiple of 1/{key_dim}")
        sizes = heads, value_heads, key_dim, value_dim, fields["conv_size"]
        return cls(*sizes, fields["allow_neg_eigval"], fields["norm_eps"])

    def write(self, width: int) -> Section:
        expansion = self.value_dim / self.key_dim
        # OLMo-core truncates the product, which can fall just short of the whole number.
        if int(self.key_dim * expansion) < self.value_dim:
            expansion = math.nextafter(expansion, math.inf)
        mixer = section(
            next(iter(self.tables)),
            type=self.kind,
            n_heads=self.key_heads,
            n_v_heads=self.value_heads,
            head_dim=self.key_dim,
            expand_v=expansion,
            allow_neg_eigval=self.negative_eigenvalues,
            conv_size=self.conv_size,
            norm_eps=self.eps,
        )
        return {"sequence_mixer": mixer}

    def lay_out(self, layout: Layout) -> None:
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        for letter, rows in {"q": keys, "k": keys, "v": values}.items():
            layout.linear(f"w_{letter}", rows, layout.width)
            layout.add(f"{letter}_conv1d.weight", rows, 1, self.conv_size)
        self._lay_out_gates(layout)
        layout.add("o_norm.weight", self.value_dim)
        layout.linear("w_out", layout.width, values)

    def _lay_out_gates(self, layout: Layout) -> None:
        heads = self.value_heads
        for letter, rows in {"a": heads, "b": heads, "g": heads * self.value_dim}.items():
            layout.linear(f"w_{letter}", rows, layout.width)
        layout.add("A_log", heads)
        layout.add("dt_bias", heads)

    def settings(self) -> dict[str, Any]:
        return {
            "n_heads": self.key_heads,
            "n_v_heads": self.value_heads,
            "head_dim": self.key_dim,
            "head_dim * expand_v": self.value_dim,
            "conv_size": self.conv_size,
            "allow_neg_eigval": self.negative_eigenvalues,
            "norm_eps": self.eps,
            "convolution activation (hidden_act, shared with the MLP)": self.conv_activation,
        }

    def describe(self) -> str:
        return (
            f"{next(iter(self.tables))}, {self.key_heads} key heads of {self.key_dim}, "
            f"{self.value_heads} value heads of {self.value_dim}"
        )

    @property
    def layer_type(self) -> str:
        return "linear_attention"

    @property
    def nickname(self) -> str:
        return "gdn"
