"""Where OLMo-core keeps each weight.

Packed projections, interleaved RoPE and the two expert layouts are undone here, so that every
family's rules speak of plain `w_q`, `w_k` and `w_v`, and of one matrix for each expert.
"""

from dataclasses import dataclass, field

from .architecture import Attention, DeltaNet, Experts, Layer, Mlp
from .links import Change, Span


@dataclass(frozen=True)
class Part:
    span: Span
    change: Change = field(default_factory=Change)
    reshaped: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape once the change is made."""
        shape = (self.span.rows, *self.span.shape[1:])
        return self.reshaped or (shape[::-1] if self.change.transpose else shape)


Parts = dict[str, Part]


def layer_parts(layer: Layer, index: int, width: int) -> Parts:
    """The weights of a block, by their plain names within it."""
    layout = _Layout(f"blocks.{index}.", width)
    if isinstance(layer.mixer, DeltaNet):
        layout.delta_net(layer.mixer)
    else:
        layout.attention(layer.mixer)
    if isinstance(layer.mlp, Experts):
        layout.experts(layer.mlp)
    else:
        layout.mlp(layer.mlp)
    layout.add("attention_norm.weight", width)
    layout.add("feed_forward_norm.weight", width)
    return layout.parts


class _Layout:
    def __init__(self, prefix: str, width: int) -> None:
        self._prefix, self._width = prefix, width
        self.parts: Parts = {}

    def add(self, name: str, *shape: int) -> None:
        self.parts[name] = Part(Span.whole(self._prefix + name, *shape))

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> None:
        self.add(f"{name}.weight", outputs, inputs)
        if bias:
            self.add(f"{name}.bias", outputs)

    def delta_net(self, mixer: DeltaNet) -> None:
        heads = mixer.value_heads
        keys, values = mixer.key_heads * mixer.key_dim, heads * mixer.value_dim
        rows = {"q": keys, "k": keys, "v": values, "a": heads, "b": heads, "g": values}
        for letter, count in rows.items():
            self.linear(f"attention.w_{letter}", count, self._width)
        for letter in "qkv":
            self.add(f"attention.{letter}_conv1d.weight", rows[letter], 1, mixer.conv_size)
        self.add("attention.A_log", heads)
        self.add("attention.dt_bias", heads)
        self.add("attention.o_norm.weight", mixer.value_dim)
        self.linear("attention.w_out", self._width, values)

    def attention(self, mixer: Attention) -> None:
        queries, keys = mixer.heads * mixer.head_dim, mixer.kv_heads * mixer.head_dim
        rows = {"q": queries, "k": keys, "v": keys}
        if mixer.packed:
            self.linear("attention.w_qkv", sum(rows.values()), self._width, mixer.bias)
            for kind in ("weight", "bias")[: 1 + mixer.bias]:
                packed, start = self.parts.pop(f"attention.w_qkv.{kind}").span, 0
                for letter, count in rows.items():
                    self.parts[f"attention.w_{letter}.{kind}"] = Part(packed.part(start, count))
                    start += count
        else:
            for letter, count in rows.items():
                self.linear(f"attention.w_{letter}", count, self._width, mixer.bias)
        if mixer.gated:
            self.linear("attention.w_g", queries, self._width, mixer.bias)
        self.linear("attention.w_out", self._width, queries, mixer.bias)
        if mixer.qk_norm != "off":
            for letter in "qk":
                size = mixer.head_dim if mixer.qk_norm == "per head" else rows[letter]
                self.add(f"attention.{letter}_norm.weight", size)
        if mixer.rope and mixer.rope.interleaved:
            turned = 2 * mixer.rope.frequencies.size
            halves = (*range(0, turned, 2), *range(1, turned, 2), *range(turned, mixer.head_dim))
            for name, part in self.parts.items():
                if name.split(".")[1] in ("w_q", "w_k", "q_norm", "k_norm"):
                    self.parts[name] = Part(part.span, Change(order=halves))

    def mlp(self, mlp: Mlp) -> None:
        self.linear("feed_forward.w1", mlp.width, self._width, mlp.bias)
        self.linear("feed_forward.w2", self._width, mlp.width, mlp.bias)
        self.linear("feed_forward.w3", mlp.width, self._width, mlp.bias)

    def experts(self, experts: Experts) -> None:
        stored = f"{self._prefix}feed_forward_moe"
        router = Span.whole(f"{stored}.router.weight", experts.count * self._width)
        self.parts["router.weight"] = Part(router, reshaped=(experts.count, self._width))
        for matrix in ("w1", "w2", "w3"):
            # The capacity kind stores w1 and w3 input-first; both kinds store w2 so.
            wide_first = experts.has_capacity and matrix != "w2"
            rows, columns = (
                (self._width, experts.width) if wide_first else (experts.width, self._width)
            )
            stack = Span.whole(f"{stored}.experts.mlp.{matrix}", experts.count * rows, columns)
            change = Change(transpose=wide_first or matrix == "w2")
            for expert in range(experts.count):
                self.parts[f"experts.{expert}.{matrix}"] = Part(
                    stack.part(expert * rows, rows), change
                )
