"""One interface for all that can be compared: a model that is run, or a record of one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from olmo_hybrid.parity.runners.routing import Routing
from olmo_hybrid_ref.router_replay import RoutingOverride

Settings = dict[str, Any]
"""With the keys that `olmo_hybrid_ref.settings.block_settings` gives."""
Weights = Mapping[str, Tensor]
"""In float32, by the side's own names."""

NO_OUTPUT = Tensor()
"""An output that a side cannot give."""

_BAND_BYTES = 32 << 20


DECODED_TOKENS = 4
"""How many of the input's last tokens a generation check decodes one by one."""


@dataclass(frozen=True, eq=False)
class Batch:
    """The input of a forward pass, as transformers names it. Each tensor is (rows, tokens)."""

    input_ids: Tensor
    attention_mask: Tensor
    """False at padding. In a step of generation it covers the earlier steps too."""
    position_ids: Tensor

    @classmethod
    def from_ids(cls, input_ids: Tensor) -> "Batch":
        """Return a batch in which each row is one whole document, with no padding."""
        positions = torch.arange(input_ids.shape[1]).expand_as(input_ids)
        return cls(input_ids, torch.ones_like(positions, dtype=torch.bool), positions)

    @property
    def num_tokens(self) -> int:
        return self.input_ids.numel()

    @property
    def is_plain(self) -> bool:
        """Whether the ids say everything: there is no padding, packing or earlier step."""
        in_order = self.position_ids == torch.arange(self.input_ids.shape[1])
        return bool(self.attention_mask.all() and in_order.all())


class LayerOutput(NamedTuple):
    values: dict[str, Tensor]
    """Of the `mixer`, the `mlp` and the `layer`, as far as the side knows them."""
    routing: Routing | None = None
    mlp_name: str = "feed_forward"
    capacity: int | None = None

    @classmethod
    def from_roles(
        cls, outputs: dict[str, Tensor], routing: Routing | None = None
    ) -> "LayerOutput":
        return cls(outputs, routing)

    def by_role(self) -> dict[str, Tensor]:
        return self.values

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
    def run(
        self, hidden: Tensor, routing_override: RoutingOverride | None = None
    ) -> LayerOutput: ...

    def parts(
        self, hidden: Tensor, routing_override: RoutingOverride | None = None
    ) -> dict[str, Tensor]:
        """The output of every module within, by the side's own names."""
        return {}


class ModelRunner(ABC):
    """`embed` comes first. Only one layer's weights are in memory at a time."""

    num_layers: int
    hidden_size: int
    vocab_size: int
    is_tied = False
    recorded_pass: "ModelRunner | None" = None

    @property
    def depth(self) -> int:  # TEMPORARY
        return self.num_layers

    @property
    def live(self) -> "ModelRunner | None":
        """The side that computes from the input it is given. A recording only repeats itself."""
        return self

    @abstractmethod
    def embed(self, batch: Batch) -> Embedded: ...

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
        size = max(1, _BAND_BYTES // (4 * max(self.hidden_size, length)))
        return (
            range(at, min(at + size, self.vocab_size)) for at in range(0, self.vocab_size, size)
        )


def output_names(index: int) -> dict[str, str]:
    return LayerOutput({}).names(index)


def run_layers(side: ModelRunner, input_ids: Tensor) -> Iterator[tuple[LayerRunner, LayerOutput]]:
    """The plain forward pass of a live side."""
    hidden = side.embed(Batch.from_ids(input_ids)).hidden
    assert hidden is not None
    for index in range(side.num_layers):
        with side.layer(index) as layer:
            output = layer.run(hidden)
            yield layer, output
        hidden = output.values["layer"]
