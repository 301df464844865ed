"""Softmax attention."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from olmo_hybrid.checkpoint.native.classes import bad_field
from olmo_hybrid.convert.parts import rope as ropes
from olmo_hybrid.convert.parts.part import Mixer
from olmo_hybrid.convert.parts.rope import Rope
from olmo_hybrid.convert.settings import values as v
from olmo_hybrid.convert.settings.fields import (
    ABSENT,
    OFF,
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
from olmo_hybrid.convert.weights.transforms import Chain, Permute

TURNED_BY_ROPE = ("w_q.", "w_k.", "q_norm.", "k_norm.")
"""The weights whose rows are channels that RoPE pairs."""

_TABLES: Tables = {
    "Attention": {
        "name": Only(("default", "fused", "fused_v2"), "default"),
        "n_heads": Read(v.HEADS, 16),
        "n_kv_heads": Read(v.HEADS, None),
        "head_dim": Read(v.HEAD_DIM, None),
        "bias": Read(v.FLAG, True),
        "gate": OPTIONAL_SECTION,
        "rope": OPTIONAL_SECTION,
        "qk_norm": OPTIONAL_SECTION,
        "sliding_window": OPTIONAL_SECTION,
        "use_head_qk_norm": Read(v.FLAG, False),
        "clip_qkv": ABSENT,
        "scalable_softmax": Read(v.FLAG, False),
        "qk_norm_per_head_gains": Read(v.FLAG, False),
        "attention_sinks": OFF,
        **inert("dropout use_flash backend dtype use_recompute_qkv_prep"),
        **inert("mxfp8_projections mxfp8_qkv_projection mxfp8_out_projection"),
        **inert("mxfp8_save_qkv_for_backward"),
    },
    "Gate": {
        "granularity": Only(("elementwise", "headwise"), "headwise"),
        **inert("full_precision"),
    },
    "SlidingWindowAttention": {
        "pattern": Read(v.list_of(v.WINDOW)),
        "force_full_attention_on_first_layer": Read(v.FLAG, True),
        "force_full_attention_on_last_layer": Read(v.FLAG, True),
    },
}


@dataclass(frozen=True)
class Attention(Mixer):
    kind = "attention"
    tables: ClassVar[Tables] = _TABLES | ropes.TABLES

    heads: int
    kv_heads: int
    head_dim: int
    bias: bool
    qk_norm: str
    """'off', 'over all heads' or 'per head'."""
    qk_eps: float
    gate: str | None
    window: int | None
    rope: Rope | None
    scaled_by: float | None = None
    """Scores are divided by its root, or by that of `head_dim`, as OLMo-core's always are."""
    own_gains: bool = False
    """Each head has its own gains in the QK norm."""
    scalable_softmax: bool = False
    packed: bool = False

    @classmethod
    def read(cls, block: Section, reader: Reader) -> Self:
        fields = reader.fields(block["sequence_mixer"], "sequence_mixer")
        heads, head_dim = fields["n_heads"], reader.head_dim(fields)
        kv_heads = fields["n_kv_heads"] or heads
        if heads % kv_heads:
            raise bad_field("sequence_mixer.n_kv_heads", kv_heads, f"a divisor of {heads}")
        norm = reader.nested(fields, "sequence_mixer.qk_norm")
        window = _window(reader.nested(fields, "sequence_mixer.sliding_window"), reader)
        rope = _rope(fields, reader, head_dim, is_global=window is None)
        gate = reader.nested(fields, "sequence_mixer.gate")
        per_head = "per head" if fields["use_head_qk_norm"] else "over all heads"
        return cls(
            heads,
            kv_heads,
            head_dim,
            bias=fields["bias"],
            qk_norm=per_head if norm else "off",
            qk_eps=norm["eps"] if norm else 0.0,
            gate=str(gate["granularity"]) if gate else None,
            window=window,
            rope=rope,
            own_gains=bool(norm) and fields["qk_norm_per_head_gains"],
            scalable_softmax=fields["scalable_softmax"],
            packed=fields["name"] in ("fused", "fused_v2"),
        )

    def write(self, width: int) -> Section:
        window = section(
            "SlidingWindowAttention",
            pattern=[self.window],
            force_full_attention_on_first_layer=False,
            force_full_attention_on_last_layer=False,
        )
        mixer = section(
            "Attention",
            type="attention",
            n_heads=self.heads,
            n_kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            bias=self.bias,
            qk_norm=None if self.qk_norm == "off" else rms_norm(self.qk_eps),
            use_head_qk_norm=self.qk_norm == "per head",
            qk_norm_per_head_gains=self.own_gains or None,
            scalable_softmax=self.scalable_softmax or None,
            gate=self.gate and section("Gate", granularity=self.gate),
            sliding_window=window if self.window else None,
            rope=self.rope and ropes.to_native(self.rope),
        )
        return {"sequence_mixer": mixer}

    def lay_out(self, layout: Layout) -> None:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        rows, pieces = {"q": queries, "k": keys, "v": keys}, layout.pieces
        for letter, count in rows.items():
            layout.linear(f"w_{letter}", count, layout.width, self.bias)
        if self.packed:
            for kind, columns in (("weight", [layout.width]), ("bias", []))[: 1 + self.bias]:
                packed, start = layout.stored(f"w_qkv.{kind}", sum(rows.values()), *columns), 0
                for letter, count in rows.items():
                    pieces[f"w_{letter}.{kind}"] = Piece(packed.part(start, count))
                    start += count
        if self.gate:
            gates = self.heads if self.gate == "headwise" else queries
            layout.linear("w_g", gates, layout.width, self.bias)
        if self.scalable_softmax:
            layout.add("ssmax_scale", self.heads)
        layout.linear("w_out", layout.width, queries, self.bias)
        if self.qk_norm != "off":
            for letter in "qk":
                size = self.head_dim if self.qk_norm == "per head" else rows[letter]
                layout.add(name := f"{letter}_norm.weight", size)
                if self.own_gains:
                    shape = (rows[letter] // self.head_dim, self.head_dim)
                    pieces[name] = Piece(layout.seen_as(name, shape, rows[letter]), reshaped=shape)
        for name, piece in pieces.items():
            pieces[name] = piece = replace(piece, heads=self.heads)
            if self.rope and self.rope.interleaved and name.startswith(TURNED_BY_ROPE):
                halves = Permute.pairs_to_halves(2 * self.rope.frequencies.size, self.head_dim)
                pieces[name] = replace(piece, transform=Chain((halves,)))

    def settings(self) -> dict[str, Any]:
        return {
            "n_heads": self.heads,
            "n_kv_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "bias": self.bias,
            "qk_norm (use_head_qk_norm)": self.qk_norm,
            **({} if self.qk_norm == "off" else {"qk_norm.eps": self.qk_eps}),
            "qk_norm_per_head_gains": self.own_gains,
            "scalable_softmax": self.scalable_softmax,
            "gate": self.gate or "off",
            "sliding_window": self.window or "off",
            "rope": self.rope or "off",
            "score scaling (query_pre_attn_scalar)": (
                "head_dim" if self.scaled_by in (None, self.head_dim) else self.scaled_by
            ),
        }

    def describe(self) -> str:
        text = f"attention, {self.heads} heads of {self.head_dim}, {self.kv_heads} KV heads"
        text += f", window {self.window}" if self.window else ""
        text += f", {self.gate} gate" if self.gate else ""
        text += ", scalable softmax" * self.scalable_softmax
        return text + (f", RoPE {self.rope.summary}" if self.rope else ", no RoPE")

    @property
    def layer_type(self) -> str:
        return "sliding_attention" if self.window else "full_attention"

    @property
    def nickname(self) -> str:
        return "sliding" if self.window else "attn"


def _window(fields: Section | None, reader: Reader) -> int | None:
    if fields is None:
        return None
    first, last = (fields[f"force_full_attention_on_{end}_layer"] for end in ("first", "last"))
    if (first and reader.index == 0) or (last and reader.index == reader.depth - 1):
        return None
    # When the first layer is forced, the pattern starts at the second.
    size = fields["pattern"][(reader.index - first) % len(fields["pattern"])]
    return None if size == -1 else int(size)


def _rope(mixer: Section, reader: Reader, head_dim: int, *, is_global: bool) -> Rope | None:
    rotary = reader.nested(mixer, "sequence_mixer.rope")
    if not rotary or (is_global and rotary["no_global_rope"]):
        return None
    dim = int(head_dim * rotary["partial_rotary_factor"])
    if dim % 2 or not dim:
        raise bad_field("the number of channels that RoPE turns", dim, "even")
    scaling = reader.nested(rotary, "sequence_mixer.rope.scaling")
    if scaling and rotary["name"] == "complex":
        raise bad_field("sequence_mixer.rope.scaling", "set", "absent for complex RoPE")
    return ropes.from_native(rotary, scaling, dim)
