"""Kimi Delta Attention: the delta rule with a decay for each key channel, and a sigmoid gate."""

from dataclasses import dataclass
from typing import ClassVar, Self

from olmo_hybrid.checkpoint.native.classes import bad_field
from olmo_hybrid.convert.parts.delta_net import DeltaNet
from olmo_hybrid.convert.settings import values as v
from olmo_hybrid.convert.settings.fields import Read, Reader, Section, Tables, inert
from olmo_hybrid.convert.weights.layout import Layout

_TABLES: Tables = {
    "KimiDeltaAttention": {
        **DeltaNet.tables["GatedDeltaNet"],
        "expand_v": Read(v.POSITIVE, 1.0),
        "allow_neg_eigval": Read(v.FLAG, False),
        **inert("use_experimental_kernels"),
    }
}


@dataclass(frozen=True)
class Kda(DeltaNet):
    kind = "kimi_delta_attention"
    tables: ClassVar[Tables] = _TABLES

    @classmethod
    def read(cls, block: Section, reader: Reader) -> Self:
        mixer = super().read(block, reader)
        if mixer.value_heads != mixer.key_heads:
            raise bad_field("sequence_mixer.n_v_heads", mixer.value_heads, "the same as n_heads")
        return mixer

    def _lay_out_gates(self, layout: Layout) -> None:
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        # The decay and the output gate each come through a bottleneck of one head's width.
        layout.linear("f_proj_1", self.value_dim, layout.width)
        layout.linear("f_proj_2", keys, self.value_dim)
        layout.linear("g_proj_1", self.value_dim, layout.width)
        layout.linear("g_proj_2", values, self.value_dim, bias=True)
        layout.linear("w_b", self.key_heads, layout.width)
        layout.add("A_log", self.key_heads)
        layout.add("dt_bias", keys)

    @property
    def nickname(self) -> str:
        return "kda"
