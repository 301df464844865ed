"""Rules pair OLMo-core's weights with Hugging Face's. One table of them serves both directions."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import count, takewhile

from olmo_hybrid.convert.weights.layout import Piece
from olmo_hybrid.convert.weights.mapping import TensorSlice, WeightMapping
from olmo_hybrid.convert.weights.transforms import Shift


@dataclass(frozen=True)
class WeightRule:
    """`native` names one weight of a part, or several whose rows are concatenated.

    A `*` stands for `weight` and `bias`, and a `#` for each expert. A rule for a weight that the
    part does not have does nothing.
    """

    native: str | tuple[str, ...]
    hf: str
    shift: float = 0.0
    """Added to the native values."""
    by_head: bool = False
    """Concatenate within each head, rather than end to end."""

    def mappings(
        self, pieces: dict[str, Piece], prefix: str, layer: int | None
    ) -> Iterator[WeightMapping]:
        patterns = (self.native,) if isinstance(self.native, str) else self.native
        for *names, hf in expanded((*patterns, self.hf), pieces):
            found = [pieces[name] for name in names]
            groups = found[0].heads if self.by_head else 1
            rows = sum(piece.shape[0] for piece in found)
            target, filled = TensorSlice.whole(prefix + hf, rows, *found[0].shape[1:]), 0
            for group in range(groups):
                for name, piece in zip(names, found, strict=True):
                    taken, given = piece.span.rows // groups, piece.shape[0] // groups
                    spans = piece.span.part(group * taken, taken), target.part(filled, given)
                    own = piece.transform
                    yield WeightMapping(
                        *spans, own.then(Shift(self.shift)) if self.shift else own, layer, name
                    )
                    filled += given


WeightRules = tuple[WeightRule, ...]


def expanded(patterns: tuple[str, ...], known: Container[str]) -> Iterator[list[str]]:
    """The patterns with each filling of `*` or `#` for which all but the last are known."""

    def is_known(names: list[str]) -> bool:
        return all(name in known for name in names[:-1])

    if "#" in patterns[0]:
        numbered = ([pattern.replace("#", str(n)) for pattern in patterns] for n in count())
        return takewhile(is_known, numbered)
    kinds = ("weight", "bias")[: 1 + ("*" in patterns[0])]
    return filter(is_known, ([pattern.replace("*", k) for pattern in patterns] for k in kinds))
