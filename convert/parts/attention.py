"""Softmax attention."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from olmo_hybrid.checkpoint.native.classes import bad_field
from olmo_hybrid.convert.parts.part import FULL, SLIDING, Mixer
from olmo_hybrid.convert.parts.rope import ROPE_FIELDS, Rope, rope_from_native, rope_to_native
from olmo_hybrid.convert.settings import values
from olmo_hybrid.convert.settings.fields import (
    ONLY_ABSENT,
    ONLY_FALSE,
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
from olmo_hybrid.convert.settings.setting import setting
from olmo_hybrid.convert.weights.layout import Layout, Piece
from olmo_hybrid.convert.weights.transforms import Chain, Permute

ROTATED_WEIGHTS = ("w_q.", "w_k.", "q_norm.", "k_norm.")
"""The weights whose rows are the channels that RoPE rotates."""

# The kinds of QK norm.
PER_HEAD = "per head"
OVER_ALL_HEADS = "over all heads"

_OTHER_FIELDS: FieldTables = {
    "Attention": {
        "name": Only(("default", "fused", "fused_v2"), "default"),
        "qk_norm": OPTIONAL_SECTION,
        "clip_qkv": ONLY_ABSENT,
        "attention_sinks": ONLY_FALSE,
        **ignored("dropout", "use_flash", "backend", "dtype", "use_recompute_qkv_prep"),
        **ignored("mxfp8_projections", "mxfp8_qkv_projection", "mxfp8_out_projection"),
        **ignored("mxfp8_save_qkv_for_backward"),
    },
    "Gate": {
        "granularity": Only(("elementwise", "headwise"), "headwise"),
        **ignored("full_precision"),
    },
    "SlidingWindowAttention": {
        "pattern": Read(values.list_of(values.WINDOW)),
        "force_full_attention_on_first_layer": Read(values.FLAG, True),
        "force_full_attention_on_last_layer": Read(values.FLAG, True),
    },
    **ROPE_FIELDS,
}


@dataclass(frozen=True, kw_only=True)
class Attention(Mixer):
    """Causal softmax attention, over the whole context or a sliding window."""

    kind = "attention"
    config_class = "Attention"
    other_fields: ClassVar[FieldTables] = _OTHER_FIELDS

    num_heads: int = setting(
        "the number of attention heads",
        values.HEADS,
        field="n_heads",
        defaults={"Attention": 16},
        hf_key="num_attention_heads",
    )
    num_key_value_heads: int = setting(
        "the number of key and value heads",
        values.HEADS,
        field="n_kv_heads",
        defaults={"Attention": None},
        hf_key="num_key_value_heads",
    )
    head_dim: int = setting(
        "the size of a head",
        values.HEAD_DIM,
        field="head_dim",
        defaults={"Attention": None},
        hf_key="head_dim",
    )
    bias: bool = setting(
        "attention's bias",
        values.FLAG,
        field="bias",
        defaults={"Attention": True},
        hf_key="attention_bias",
    )
    qk_norm: str | None = setting(
        "the QK norm",
        values.one_of(PER_HEAD, OVER_ALL_HEADS),
        default=None,
        field="use_head_qk_norm",
        field_type=values.FLAG,
        defaults={"Attention": False},
        compared_as="qk_norm (use_head_qk_norm)",
    )
    qk_norm_eps: float = setting(
        "the QK norms' epsilon",
        values.EPSILON,
        default=0.0,
        field="qk_norm.eps",
        parity_key="qk_norm_eps",
    )
    qk_norm_per_head_weights: bool = setting(
        "a QK norm weight for each head",
        values.FLAG,
        default=False,
        field="qk_norm_per_head_gains",
        defaults={"Attention": False},
        hf_key="qk_norm_per_head_gains",
        hf_default=False,
    )
    scalable_softmax: bool = setting(
        "scalable softmax",
        values.FLAG,
        default=False,
        field="scalable_softmax",
        defaults={"Attention": False},
        hf_key="scalable_softmax",
        hf_default=False,
        parity_key="scalable_softmax",
    )
    gate: str | None = setting(
        "attention's output gate",
        values.one_of("elementwise", "headwise"),
        default=None,
        field="gate",
        field_type=values.OBJECT,
        defaults={"Attention": None},
        hf_key="attention_gate_type",
        hf_default=None,
        parity_key="attention_gate",
    )
    sliding_window: int | None = setting(
        "the window",
        values.LENGTH,
        default=None,
        field="sliding_window",
        field_type=values.OBJECT,
        defaults={"Attention": None},
        hf_key="sliding_window",
        parity_key="window",
    )
    rope: Rope | None = setting(  # noqa: RUF009
        "RoPE",
        values.OBJECT,
        default=None,
        field="rope",
        defaults={"Attention": None},
        parity_key="rope",
    )
    query_pre_attn_scalar: float | None = setting(
        "the scale of attention scores",
        values.POSITIVE,
        default=None,
        hf_key="query_pre_attn_scalar",
        compared_as="score scaling (query_pre_attn_scalar)",
        parity_key="score_scale",
    )
    """Scores are divided by its square root. `None` means `head_dim`, as always in OLMo-core."""
    fused_qkv: bool = False
    """Whether OLMo-core stores the three projections as one tensor."""

    @classmethod
    def read(cls, block: Section, reader: SectionReader) -> Self:
        fields = reader.read(block["sequence_mixer"], "sequence_mixer")
        head_dim = reader.head_dim(fields)
        num_heads = fields["n_heads"]
        num_key_value_heads = fields["n_kv_heads"] or num_heads
        if num_heads % num_key_value_heads:
            raise bad_field(
                "sequence_mixer.n_kv_heads", num_key_value_heads, f"a divisor of {num_heads}"
            )
        norm = reader.read_optional(fields, "sequence_mixer.qk_norm")
        qk_norm = None
        if norm:
            qk_norm = PER_HEAD if fields["use_head_qk_norm"] else OVER_ALL_HEADS
        sliding_window = _read_window(fields, reader)
        rope = _read_rope(fields, reader, head_dim, is_global=sliding_window is None)
        gate = reader.read_optional(fields, "sequence_mixer.gate")
        return cls.from_sections(
            fields,
            num_key_value_heads=num_key_value_heads,
            head_dim=head_dim,
            qk_norm=qk_norm,
            qk_norm_eps=norm["eps"] if norm else 0.0,
            qk_norm_per_head_weights=fields["qk_norm_per_head_gains"] if norm else False,
            gate=str(gate["granularity"]) if gate else None,
            sliding_window=sliding_window,
            rope=rope,
            fused_qkv=fields["name"] in ("fused", "fused_v2"),
        )

    def write(self, hidden_size: int) -> Section:
        window = None
        if self.sliding_window:
            window = section(
                "SlidingWindowAttention",
                pattern=[self.sliding_window],
                force_full_attention_on_first_layer=False,
                force_full_attention_on_last_layer=False,
            )
        fields = self.to_section(
            self.config_class,
            type=self.kind,
            qk_norm=rms_norm(self.qk_norm_eps) if self.qk_norm else None,
            use_head_qk_norm=self.qk_norm == PER_HEAD,
            # These two are left out unless they are on.
            qk_norm_per_head_gains=self.qk_norm_per_head_weights or None,
            scalable_softmax=self.scalable_softmax or None,
            gate=section("Gate", granularity=self.gate) if self.gate else None,
            sliding_window=window,
            rope=rope_to_native(self.rope) if self.rope else None,
        )
        return {self.block_field: fields}

    def compared_settings(self) -> dict[str, Any]:
        compared = super().compared_settings()
        if self.qk_norm is None:
            del compared["qk_norm.eps"]
        return compared

    def compared_value(self, name: str) -> Any:
        value = getattr(self, name)
        if name == "query_pre_attn_scalar" and value in (None, self.head_dim):
            return "head_dim"
        return value

    def add_weights(self, layout: Layout) -> None:
        query_size = self.num_heads * self.head_dim
        key_size = self.num_key_value_heads * self.head_dim
        sizes = {"w_q": query_size, "w_k": key_size, "w_v": key_size}
        if self.fused_qkv:
            _add_fused_qkv(layout, sizes, "weight", layout.hidden_size)
            if self.bias:
                _add_fused_qkv(layout, sizes, "bias")
        else:
            for name, size in sizes.items():
                layout.linear(name, size, layout.hidden_size, self.bias)
        if self.gate:
            gate_size = self.num_heads if self.gate == "headwise" else query_size
            layout.linear("w_g", gate_size, layout.hidden_size, self.bias)
        if self.scalable_softmax:
            layout.add("ssmax_scale", self.num_heads)
        layout.linear("w_out", layout.hidden_size, query_size, self.bias)
        if self.qk_norm:
            self._add_qk_norm(layout, "q_norm.weight", self.num_heads)
            self._add_qk_norm(layout, "k_norm.weight", self.num_key_value_heads)

        for name, piece in layout.pieces.items():
            piece = replace(piece, heads=self.num_heads)
            # transformers pairs channel i with channel i + dim / 2, not with its neighbor.
            if self.rope and self.rope.interleaved and name.startswith(ROTATED_WEIGHTS):
                permutation = Permute.pairs_to_halves(self.rope.rotary_dim, self.head_dim)
                piece = replace(piece, transform=Chain((permutation,)))
            layout.pieces[name] = piece

    def _add_qk_norm(self, layout: Layout, name: str, num_heads: int) -> None:
        if self.qk_norm_per_head_weights:
            shape = (num_heads, self.head_dim)
            flat = layout.viewed_as(name, shape, num_heads * self.head_dim)
            layout.pieces[name] = Piece(flat, reshaped=shape)
        elif self.qk_norm == PER_HEAD:
            layout.add(name, self.head_dim)
        else:
            layout.add(name, num_heads * self.head_dim)

    def describe(self) -> str:
        words = [
            "attention",
            f"{self.num_heads} heads of {self.head_dim}",
            f"{self.num_key_value_heads} KV heads",
        ]
        if self.sliding_window:
            words.append(f"window {self.sliding_window}")
        if self.gate:
            words.append(f"{self.gate} gate")
        if self.scalable_softmax:
            words.append("scalable softmax")
        words.append(f"RoPE {self.rope.summary}" if self.rope else "no RoPE")
        return ", ".join(words)

    @property
    def layer_type(self) -> str:
        return SLIDING if self.sliding_window else FULL

    @property
    def block_name(self) -> str:
        return "sliding" if self.sliding_window else "attn"


def _add_fused_qkv(layout: Layout, sizes: dict[str, int], parameter: str, *columns: int) -> None:
    """Add the three projections' weights or biases as consecutive rows of one tensor."""
    fused = layout.stored(f"w_qkv.{parameter}", sum(sizes.values()), *columns)
    start = 0
    for name, size in sizes.items():
        layout.pieces[f"{name}.{parameter}"] = Piece(fused.part(start, size))
        start += size


def _read_window(mixer: Section, reader: SectionReader) -> int | None:
    """Return this layer's window size, or `None` for full attention."""
    fields = reader.read_optional(mixer, "sequence_mixer.sliding_window")
    if fields is None:
        return None
    index = reader.layer_index or 0
    if fields["force_full_attention_on_last_layer"] and index == reader.num_layers - 1:
        return None
    if fields["force_full_attention_on_first_layer"]:
        if index == 0:
            return None
        index -= 1  # The pattern then starts at the second layer.
    size = fields["pattern"][index % len(fields["pattern"])]
    return None if size == -1 else int(size)


def _read_rope(
    mixer: Section, reader: SectionReader, head_dim: int, *, is_global: bool
) -> Rope | None:
    """Return this layer's RoPE, or `None` if it has none."""
    fields = reader.read_optional(mixer, "sequence_mixer.rope")
    if fields is None or (is_global and fields["no_global_rope"]):
        return None
    rotary_dim = int(head_dim * fields["partial_rotary_factor"])
    if rotary_dim == 0 or rotary_dim % 2:
        raise bad_field("the number of channels that RoPE rotates", rotary_dim, "even")
    scaling = reader.read_optional(fields, "sequence_mixer.rope.scaling")
    if scaling and fields["name"] == "complex":
        raise bad_field("sequence_mixer.rope.scaling", "set", "absent for complex RoPE")
    return rope_from_native(fields, scaling, rotary_dim)
