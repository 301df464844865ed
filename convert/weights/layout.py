"""Where OLMo-core keeps the weights of one part.

Packing, interleaving and transposition are undone here, so that every family's rules speak of
plain `w_q`, `w_k` and `w_v`, and of one matrix for each expert.
"""

from dataclasses import dataclass, field, replace

from olmo_hybrid.checkpoint.formats.tensors import Shape
from olmo_hybrid.convert.weights.mapping import TensorSlice
from olmo_hybrid.convert.weights.transforms import Chain


@dataclass(frozen=True)
class Piece:
    span: TensorSlice
    transform: Chain = field(default_factory=Chain)
    reshaped: Shape = ()
    heads: int = 1

    @property
    def shape(self) -> Shape:
        """Once it is transformed."""
        shape = self.span.box[1]
        return self.reshaped or (shape[::-1] if self.transform.transposes else shape)


class Layout:
    def __init__(self, prefix: str, width: int) -> None:
        self._prefix, self.width = prefix, width
        self.pieces: dict[str, Piece] = {}
        """By their plain names."""

    def stored(self, name: str, *shape: int) -> TensorSlice:
        return TensorSlice.whole(self._prefix + name, *shape)

    def seen_as(self, name: str, stored: Shape, *shape: int) -> TensorSlice:
        """A tensor of the shape `stored`, seen in another of as many values."""
        return replace(self.stored(name, *shape), stored=stored)

    def add(self, name: str, *shape: int) -> None:
        """A weight that is stored plainly, under its plain name."""
        self.pieces[name] = Piece(self.stored(name, *shape))

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> None:
        self.add(f"{name}.weight", outputs, inputs)
        if bias:
            self.add(f"{name}.bias", outputs)
