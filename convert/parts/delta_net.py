"""Linear attention with the delta rule: GatedDeltaNet and Kimi Delta Attention (KDA)."""

import math
from dataclasses import dataclass
from typing import ClassVar, Self

from olmo_hybrid.checkpoint.native.classes import bad_field
from olmo_hybrid.convert.parts.part import LINEAR, Mixer
from olmo_hybrid.convert.settings import values
from olmo_hybrid.convert.settings.fields import (
    ONLY_FALSE,
    FieldTables,
    Section,
    SectionReader,
    ignored,
)
from olmo_hybrid.convert.settings.setting import setting
from olmo_hybrid.convert.weights.layout import Layout

GDN = "GatedDeltaNet"
KDA = "KimiDeltaAttention"


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Mixer):
    """GatedDeltaNet, which has one decay for each head."""

    kind = "gated_delta_net"
    config_class = GDN
    other_fields: ClassVar[FieldTables] = {GDN: {"conv_bias": ONLY_FALSE, **ignored("dtype")}}

    num_key_heads: int = setting(
        "the number of key heads",
        values.HEADS,
        field="n_heads",
        defaults={GDN: 16, KDA: 16},
        hf_key="linear_num_key_heads",
    )
    num_value_heads: int = setting(
        "the number of value heads",
        values.HEADS,
        field="n_v_heads",
        defaults={GDN: None, KDA: None},
        hf_key="linear_num_value_heads",
    )
    key_head_dim: int = setting(
        "the size of a key head",
        values.HEAD_DIM,
        field="head_dim",
        defaults={GDN: None, KDA: None},
        hf_key="linear_key_head_dim",
    )
    value_head_dim: int = setting(
        "the size of a value head",
        values.SIZE,
        field="expand_v",
        field_type=values.POSITIVE,
        defaults={GDN: 2.0, KDA: 1.0},
        hf_key="linear_value_head_dim",
        compared_as="head_dim * expand_v",
    )
    conv_size: int = setting(
        "the convolution's kernel size",
        values.HEAD_DIM,
        field="conv_size",
        defaults={GDN: 4, KDA: 4},
        hf_key="linear_conv_kernel_dim",
        hf_default=4,
    )
    allow_neg_eigval: bool = setting(
        "doubling beta",
        values.FLAG,
        field="allow_neg_eigval",
        defaults={GDN: True, KDA: False},
        hf_key="linear_allow_neg_eigval",
        hf_default=False,
        parity_key="negative_eigenvalues",
    )
    norm_eps: float = setting(
        "the output norm's epsilon",
        values.EPSILON,
        field="norm_eps",
        defaults={GDN: 1e-5, KDA: 1e-5},
        hf_key="linear_norm_eps",
        hf_default=1e-5,
        to_hf=float,
        parity_key="output_norm_eps",
    )
    conv_activation: str = setting(
        "the convolution's activation",
        values.ACTIVATION,
        default="silu",
        hf_key="hidden_act",
        compared_as="convolution activation (hidden_act, shared with the MLP)",
        parity_key="conv_activation",
    )

    @classmethod
    def read(cls, block: Section, reader: SectionReader) -> Self:
        fields = reader.read(block["sequence_mixer"], "sequence_mixer")
        num_key_heads = fields["n_heads"]
        num_value_heads = fields["n_v_heads"] or num_key_heads
        key_head_dim = reader.head_dim(fields)
        expand_v = fields["expand_v"]
        value_head_dim = int(key_head_dim * expand_v)
        if num_value_heads % num_key_heads:
            raise bad_field(
                "sequence_mixer.n_v_heads", num_value_heads, f"a multiple of {num_key_heads}"
            )
        if not math.isclose(value_head_dim, key_head_dim * expand_v, rel_tol=1e-5):
            raise bad_field("sequence_mixer.expand_v", expand_v, f"a multiple of 1/{key_head_dim}")
        return cls.from_sections(
            fields,
            num_value_heads=num_value_heads,
            key_head_dim=key_head_dim,
            value_head_dim=value_head_dim,
        )

    def write(self, hidden_size: int) -> Section:
        expand_v = self.value_head_dim / self.key_head_dim
        # OLMo-core truncates the product, which can fall just short of the whole number.
        if int(self.key_head_dim * expand_v) < self.value_head_dim:
            expand_v = math.nextafter(expand_v, math.inf)
        fields = self.to_section(self.config_class, type=self.kind, expand_v=expand_v)
        return {self.block_field: fields}

    @property
    def key_size(self) -> int:
        return self.num_key_heads * self.key_head_dim

    @property
    def value_size(self) -> int:
        return self.num_value_heads * self.value_head_dim

    def add_weights(self, layout: Layout) -> None:
        sizes = {"q": self.key_size, "k": self.key_size, "v": self.value_size}
        for projection, size in sizes.items():
            layout.linear(f"w_{projection}", size, layout.hidden_size)
            layout.add(f"{projection}_conv1d.weight", size, 1, self.conv_size)
        self._add_gate_weights(layout)
        layout.add("o_norm.weight", self.value_head_dim)
        layout.linear("w_out", layout.hidden_size, self.value_size)

    def _add_gate_weights(self, layout: Layout) -> None:
        layout.linear("w_a", self.num_value_heads, layout.hidden_size)
        layout.linear("w_b", self.num_value_heads, layout.hidden_size)
        layout.linear("w_g", self.value_size, layout.hidden_size)
        layout.add("A_log", self.num_value_heads)
        layout.add("dt_bias", self.num_value_heads)

    def describe(self) -> str:
        return (
            f"{self.config_class}, {self.num_key_heads} key heads of {self.key_head_dim}, "
            f"{self.num_value_heads} value heads of {self.value_head_dim}"
        )

    @property
    def layer_type(self) -> str:
        return LINEAR

    @property
    def block_name(self) -> str:
        return "gdn"


@dataclass(frozen=True, kw_only=True)
class Kda(DeltaNet):
    """Kimi Delta Attention, which has a decay for each key channel and a sigmoid output gate."""

    kind = "kimi_delta_attention"
    config_class = KDA
    other_fields: ClassVar[FieldTables] = {
        KDA: {"conv_bias": ONLY_FALSE, **ignored("dtype", "use_experimental_kernels")}
    }

    @classmethod
    def read(cls, block: Section, reader: SectionReader) -> Self:
        mixer = super().read(block, reader)
        if mixer.num_value_heads != mixer.num_key_heads:
            raise bad_field(
                "sequence_mixer.n_v_heads", mixer.num_value_heads, "the same as n_heads"
            )
        return mixer

    def _add_gate_weights(self, layout: Layout) -> None:
        # The decay and the output gate are low-rank projections. The rank is the size of a head.
        rank = self.value_head_dim
        layout.linear("f_proj_1", rank, layout.hidden_size)
        layout.linear("f_proj_2", self.key_size, rank)
        layout.linear("g_proj_1", rank, layout.hidden_size)
        layout.linear("g_proj_2", self.value_size, rank, bias=True)
        layout.linear("w_b", self.num_key_heads, layout.hidden_size)
        layout.add("A_log", self.num_key_heads)
        layout.add("dt_bias", self.key_size)

    @property
    def block_name(self) -> str:
        return "kda"
