"""Rules pair OLMo-core's weight names with Hugging Face's. Each rule serves both directions."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import count

from olmo_hybrid.convert.weights.layout import Piece
from olmo_hybrid.convert.weights.mapping import TensorSlice, WeightMapping
from olmo_hybrid.convert.weights.transforms import Shift


@dataclass(frozen=True)
class WeightRule:
    """Says which native weights of a mixer or MLP make up one Hugging Face tensor.

    In a name, `*` stands for both `weight` and `bias`, and `#` for the index of each expert. A rule
    for a weight that the model does not have does nothing.
    """

    native: str | tuple[str, ...]
    """One weight, or several whose rows are concatenated."""
    hf: str
    shift: float = 0.0
    """Is added to the native values."""
    by_head: bool = False
    """Whether to concatenate the weights within each head, rather than end to end."""

    def mappings(
        self, pieces: dict[str, Piece], prefix: str, layer: int | None
    ) -> Iterator[WeightMapping]:
        """Yield the mappings from native to Hugging Face tensors.

        Args:
            pieces: The native weights of the mixer or MLP, by name.
            prefix: The path of the Hugging Face module, ending in a dot.
            layer: The index of the layer.
        """
        patterns = (self.native,) if isinstance(self.native, str) else self.native
        for wildcard in wildcard_values(patterns, pieces):
            names = [fill_wildcard(pattern, wildcard) for pattern in patterns]
            first = pieces[names[0]]
            num_groups = first.heads if self.by_head else 1
            total_rows = sum(pieces[name].shape[0] for name in names)
            hf_name = prefix + fill_wildcard(self.hf, wildcard)
            hf_tensor = TensorSlice.whole(hf_name, total_rows, *first.shape[1:])

            rows_filled = 0
            for group in range(num_groups):
                for name in names:
                    piece = pieces[name]
                    source_rows = piece.source.rows // num_groups
                    target_rows = piece.shape[0] // num_groups
                    source = piece.source.part(group * source_rows, source_rows)
                    target = hf_tensor.part(rows_filled, target_rows)
                    transform = piece.transform
                    if self.shift:
                        transform = transform.then(Shift(self.shift))
                    yield WeightMapping(source, target, transform, layer, name)
                    rows_filled += target_rows


WeightRules = tuple[WeightRule, ...]


def wildcard_values(patterns: tuple[str, ...], known: Container[str]) -> Iterator[str]:
    """Yield each value of `*` or `#` with which all the patterns are known names.

    If the patterns have no wildcard and are known, this yields one value, which has no effect.
    """

    def all_known(value: str) -> bool:
        return all(fill_wildcard(pattern, value) in known for pattern in patterns)

    if "#" in patterns[0]:
        for index in count():
            if not all_known(str(index)):
                return
            yield str(index)
    if all_known("weight"):
        yield "weight"
    if "*" in patterns[0] and all_known("bias"):
        yield "bias"


def fill_wildcard(pattern: str, value: str) -> str:
    """Return a name with a value in place of its `*` or `#`."""
    return pattern.replace("#", value).replace("*", value)
