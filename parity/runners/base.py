"""One interface for all that can be compared: a model that is run, or a record of one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from olmo_hybrid_ref.router_replay import RoutingOverride

Settings = dict[str, Any]
"""With the keys that `olmo_hybrid_ref.settings.block_settings` gives."""
Weights = Mapping[str, Tensor]
"""In float32, by the side's own names."""

UNKNOWN = Tensor()
"""An output that a side cannot give."""

_BAND_BYTES = 32 << 20


class Routing(NamedTuple):
    """A row for each token."""

    chosen: Tensor
    scores: Tensor | None


class LayerOutput(NamedTuple):
    values: dict[str, Tensor]
    """Of the `mixer`, the `mlp` and the `layer`, as far as the side knows them."""
    routing: Routing | None = None
    mlp_name: str = "feed_forward"
    capacity: int | None = None

    def names(self, index: int) -> dict[str, str]:
        """OLMo-core's, which reports and traces use."""
        path = f"blocks.{index}"
        return {"mixer": f"{path}.attention", "mlp": f"{path}.{self.mlp_name}", "layer": path}


class Embedded(NamedTuple):
    rows: Tensor
    hidden: Tensor | None
    """The first layer's input, after any scaling and norm. A bare recording does not have it."""


class Head(NamedTuple):
    """Some tokens of the vocabulary. Valid until the side is asked for more."""

    logits: Callable[[Tensor], Tensor]
    weight: Tensor | None = None


class LayerRunner(ABC):
    settings: Settings | None = None
    weights: Weights | None = None

    @abstractmethod
    def run(self, hidden: Tensor, steer: RoutingOverride | None = None) -> LayerOutput: ...

    def parts(self, hidden: Tensor, steer: RoutingOverride | None = None) -> dict[str, Tensor]:
        """The output of every module within, by the side's own names."""
        return {}


class ModelRunner(ABC):
    """`embed` comes first. Only one layer's weights are in memory at a time."""

    depth: int
    width: int
    vocab: int
    is_tied = False

    @property
    def live(self) -> "ModelRunner | None":
        """The side that computes from the input it is given. A recording only repeats itself."""
        return self

    @abstractmethod
    def embed(self, input_ids: Tensor) -> Embedded: ...

    @abstractmethod
    def layer(self, index: int) -> AbstractContextManager[LayerRunner]: ...

    @abstractmethod
    def final_norm(self, hidden: Tensor) -> Tensor: ...

    @abstractmethod
    def head(self, tokens: range) -> Head: ...

    def embeddings(self, tokens: range) -> Tensor | None:
        """Rows of the table, where the side has weights."""
        return None

    def outer_weights(self) -> Weights | None:
        """Those outside the layers, but for the embeddings and the head."""
        return None

    def row_chunks(self, length: int = 1) -> Iterator[range]:
        """The vocabulary, in pieces that keep both weights and `length` tokens' logits small."""
        size = max(1, _BAND_BYTES // (4 * max(self.width, length)))
        return (range(at, min(at + size, self.vocab)) for at in range(0, self.vocab, size))


@dataclass
class RoutingWatch:
    """A `RoutingOverride` that remembers the choice, after `steer` has had its say."""

    steer: RoutingOverride | None
    routing: Routing | None = None

    def __call__(self, scores: Tensor, chosen: Tensor) -> Tensor:
        self.routing = Routing(self.steer(scores, chosen) if self.steer else chosen, scores)
        return self.routing.chosen


def run_layers(side: ModelRunner, input_ids: Tensor) -> Iterator[tuple[LayerRunner, LayerOutput]]:
    """The plain forward pass of a live side."""
    hidden = side.embed(input_ids).hidden
    assert hidden is not None
    for index in range(side.depth):
        with side.layer(index) as layer:
            output = layer.run(hidden)
            yield layer, output
        hidden = output.values["layer"]
