"""Rules pair OLMo-core's weights with Hugging Face's. One table of them serves both directions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from .architecture import Attention, Experts, Layer
from .links import Link, Span
from .native_layout import Parts


@dataclass(frozen=True)
class Rule:
    """`native` names one weight, or several whose rows are concatenated.

    A `*` stands for `weight` and `bias`, and a `#` for each expert. A rule for a weight that the
    layer does not have does nothing.
    """

    native: str | tuple[str, ...]
    hf: str
    shift: float = 0.0
    """Added to the native values."""
    by_head: bool = False
    """Concatenate within each attention head, rather than end to end."""

    def links(self, parts: Parts, layer: Layer, index: int) -> Iterator[Link]:
        names = (self.native,) if isinstance(self.native, str) else self.native
        groups = layer.mixer.heads if self.by_head and isinstance(layer.mixer, Attention) else 1
        for symbol, filler in self._fillers(layer):
            joined = [parts.get(name.replace(symbol, filler)) for name in names]
            found = [part for part in joined if part]
            if len(found) < len(names):
                continue
            rows = sum(part.shape[0] for part in found)
            name = f"model.layers.{index}.{self.hf.replace(symbol, filler)}"
            target, filled = Span.whole(name, rows, *found[0].shape[1:]), 0
            for group in range(groups):
                for part in found:
                    taken, given = part.span.rows // groups, part.shape[0] // groups
                    change = replace(part.change, shift=self.shift)
                    yield Link(
                        part.span.part(group * taken, taken),
                        target.part(filled, given),
                        change,
                        index,
                    )
                    filled += given

    def _fillers(self, layer: Layer) -> list[tuple[str, str]]:
        if "#" not in self.hf:
            return [("*", "weight"), ("*", "bias")][: 1 + ("*" in self.hf)]
        count = layer.mlp.count if isinstance(layer.mlp, Experts) else 0
        return [("#", str(expert)) for expert in range(count)]


Rules = tuple[Rule, ...]

ATTENTION = (
    Rule("attention.w_q.*", "self_attn.q_proj.*"),
    Rule("attention.w_k.*", "self_attn.k_proj.*"),
    Rule("attention.w_v.*", "self_attn.v_proj.*"),
    Rule("attention.w_out.*", "self_attn.o_proj.*"),
    Rule("attention.q_norm.weight", "self_attn.q_norm.weight"),
    Rule("attention.k_norm.weight", "self_attn.k_norm.weight"),
)
MLP = (
    Rule("feed_forward.w1.*", "mlp.gate_proj.*"),
    Rule("feed_forward.w3.*", "mlp.up_proj.*"),
    Rule("feed_forward.w2.*", "mlp.down_proj.*"),
)
PRE_NORMS = (
    Rule("attention_norm.weight", "input_layernorm.weight"),
    Rule("feed_forward_norm.weight", "post_attention_layernorm.weight"),
)
POST_NORMS = (
    Rule("attention_norm.weight", "post_attention_layernorm.weight"),
    Rule("feed_forward_norm.weight", "post_feedforward_layernorm.weight"),
)
