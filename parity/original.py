"""The side that an export is held to: a checkpoint that is run, or a trace of one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from olmo_hybrid_ref.reference import Reference, Watch

_BAND_BYTES = 32 << 20


def band_rows(width: int, tokens: int) -> int:
    """How much of the vocabulary to take at once, to keep both weights and logits small."""
    return max(1, _BAND_BYTES // (4 * max(width, tokens)))


@dataclass
class OriginalLayer:
    index: int
    hidden: Tensor
    """Its input."""
    outputs: dict[str, Tensor]
    """By OLMo-core's module names."""
    settings: dict[str, Any] | None = None
    weights: dict[str, Tensor] | None = None
    inside: Callable[[], dict[str, Tensor]] | None = None
    """Runs it again and gives the output of every part."""

    @property
    def names(self) -> dict[str, str]:
        """The names of the outputs that are compared, by role."""
        path = f"blocks.{self.index}"
        mlp = next(
            name
            for name in (f"{path}.feed_forward", f"{path}.feed_forward_moe")
            if name in self.outputs
        )
        return {"mixer": f"{path}.attention", "mlp": mlp, "layer": path}

    @property
    def output(self) -> Tensor:
        return self.outputs[f"blocks.{self.index}"]

    @property
    def routes(self) -> Tensor | None:
        return self.outputs.get(f"blocks.{self.index}.feed_forward_moe.router")

    @property
    def scores(self) -> Tensor | None:
        return self.outputs.get(f"blocks.{self.index}.feed_forward_moe.router.scores")


class Original(ABC):
    """Its stages are asked for once each, in order."""

    input_ids: Tensor
    depth: int
    width: int
    vocab: int

    @property
    def band_rows(self) -> int:
        return band_rows(self.width, self.input_ids.numel())

    @abstractmethod
    def embeddings(self, watch: Watch | None = None) -> Tensor: ...

    @abstractmethod
    def layer(self, index: int) -> AbstractContextManager[OriginalLayer]: ...

    @abstractmethod
    def final_norm(self, watch: Watch | None = None) -> Tensor: ...

    @abstractmethod
    def logits(self, watch: Watch | None = None) -> Iterator[Tensor]:
        """In bands of `band_rows`."""


class RunningOriginal(Original):
    def __init__(self, reference: Reference, input_ids: list[int]) -> None:
        self.reference, self.input_ids = reference, torch.tensor([input_ids])
        model = reference.model
        self.depth, self.width, self.vocab = model.n_layers, model.d_model, model.vocab_size

    def embeddings(self, watch: Watch | None = None) -> Tensor:
        embedded, self._hidden = self.reference.embed(self.input_ids, watch)
        return embedded

    @contextmanager
    def layer(self, index: int) -> Iterator[OriginalLayer]:
        reference, hidden = self.reference, self._hidden
        with reference.loaded(f"blocks.{index}") as weights:
            layer = OriginalLayer(
                index,
                hidden,
                reference.run_layer(index, hidden),
                reference.settings(index),
                weights,
                lambda: reference.run_layer(index, hidden, inside=True),
            )
            self._hidden = layer.output
            yield layer

    def final_norm(self, watch: Watch | None = None) -> Tensor:
        self._hidden = self.reference.final_norm(self._hidden, watch)
        return self._hidden

    def logits(self, watch: Watch | None = None) -> Iterator[Tensor]:
        return self.reference.logits(self._hidden, self.band_rows, watch)
