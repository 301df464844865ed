"""Where OLMo-core stores the weights of one mixer or MLP.

OLMo-core may pack, interleave or transpose them. A layout undoes that, so that the rules of every
family can name plain `w_q`, `w_k` and `w_v`, and one matrix for each expert.
"""

from dataclasses import dataclass, field, replace

from olmo_hybrid.checkpoint.formats.tensors import Shape
from olmo_hybrid.convert.weights.mapping import TensorSlice
from olmo_hybrid.convert.weights.transforms import Chain


@dataclass(frozen=True)
class Piece:
    """One plain weight, such as `w_q.weight`, and how to get it from a stored tensor."""

    source: TensorSlice
    """Where it is stored."""
    transform: Chain = field(default_factory=Chain)
    reshaped: Shape = ()
    """Its shape, if that is not the shape of the transformed slice."""
    heads: int = 1
    """The number of heads that its rows are divided into."""

    @property
    def shape(self) -> Shape:
        """The shape of the plain weight."""
        if self.reshaped:
            return self.reshaped
        if self.transform.transposes:
            return self.source.sizes[::-1]
        return self.source.sizes


class Layout:
    """Collects the plain weights of a mixer or MLP, whose tensor names start with `prefix`."""

    def __init__(self, prefix: str, hidden_size: int) -> None:
        self._prefix = prefix
        self.hidden_size = hidden_size
        self.pieces: dict[str, Piece] = {}
        """The weights, by their plain names."""

    def stored(self, name: str, *shape: int) -> TensorSlice:
        """Return all of a stored tensor."""
        return TensorSlice.whole(self._prefix + name, *shape)

    def viewed_as(self, name: str, stored: Shape, *shape: int) -> TensorSlice:
        """Return all of a tensor that has the shape `stored`, viewed in another shape."""
        return replace(self.stored(name, *shape), stored=stored)

    def add(self, name: str, *shape: int) -> None:
        """Add a weight that is stored as it is, under its plain name."""
        self.pieces[name] = Piece(self.stored(name, *shape))

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> None:
        """Add the weight of an `nn.Linear`, and its bias if it has one."""
        self.add(f"{name}.weight", outputs, inputs)
        if bias:
            self.add(f"{name}.bias", outputs)
