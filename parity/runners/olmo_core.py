"""A native checkpoint, run by OLMo-core's own modules."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from olmo_hybrid.checkpoint.formats.read_ahead import reading_ahead
from olmo_hybrid.parity.runners.base import (
    Batch,
    Embedded,
    Head,
    LayerOutput,
    LayerRunner,
    ModelRunner,
    Weights,
)
from olmo_hybrid.parity.runners.routing import RoutingRecorder
from olmo_hybrid_ref import Reference
from olmo_hybrid_ref.model import EMBEDDINGS, HEAD
from olmo_hybrid_ref.router_replay import RoutingOverride


class _Block(LayerRunner):
    def __init__(self, reference: Reference, index: int, weights: Weights) -> None:
        self._reference, self._index = reference, index
        self.settings, self.weights = reference.settings(index), weights

    def run(self, hidden: Tensor, routing_override: RoutingOverride | None = None) -> LayerOutput:
        done = self._reference.run_layer(
            self._index, hidden, watch := RoutingRecorder(routing_override)
        )
        output = LayerOutput({}, watch.routing, done.mlp.rpartition(".")[2], done.capacity)
        names = output.names(self._index)
        return output._replace(values={role: done.outputs[name] for role, name in names.items()})

    def parts(
        self, hidden: Tensor, routing_override: RoutingOverride | None = None
    ) -> dict[str, Tensor]:
        return self._reference.run_layer(
            self._index, hidden, RoutingRecorder(routing_override), inside=True
        ).outputs


class OlmoCoreRunner(ModelRunner):
    def __init__(self, reference: Reference, input_ids: Tensor) -> None:
        """Knowing `input_ids`, it takes their rows as the table is read for any purpose."""
        self._reference, self._ids, model = reference, input_ids, reference.model
        self.num_layers, self.hidden_size, self.vocab_size = (
            model.n_layers,
            model.d_model,
            model.vocab_size,
        )
        self._taken: dict[range, tuple[Tensor, Tensor]] = {}

    def embeddings(self, tokens: range) -> Tensor:
        rows = self._reference.rows(EMBEDDINGS, tokens.start, tokens.stop)
        ids = self._ids.to(rows.device)
        here = (ids >= tokens.start) & (ids < tokens.stop)
        self._taken[tokens] = here, rows[ids[here] - tokens.start]
        return rows

    def embed(self, batch: Batch) -> Embedded:
        input_ids = batch.input_ids
        if not torch.equal(input_ids, self._ids):
            self._ids, self._taken = input_ids, {}
        for tokens in self.row_chunks():
            if tokens not in self._taken:
                self.embeddings(tokens)
        pieces = list(self._taken.values())
        embedded = pieces[0][1].new_empty(*input_ids.shape, self.hidden_size)
        for here, rows in pieces:
            embedded[here] = rows
        return Embedded(embedded, self._reference.first_input(embedded))

    @contextmanager
    def layer(self, index: int) -> Iterator[LayerRunner]:
        coming = self._reference.stored(
            f"blocks.{index + 1}" if index + 1 < self.num_layers else "lm_head"
        )
        with self._reference.loaded(f"blocks.{index}") as weights, reading_ahead(coming):
            yield _Block(self._reference, index, weights)

    def final_norm(self, hidden: Tensor) -> Tensor:
        return self._reference.final_norm(hidden)

    def head(self, tokens: range) -> Head:
        rows = self._reference.rows(HEAD, tokens.start, tokens.stop)
        return Head(partial(self._reference.logits, rows=rows, start=tokens.start), rows)

    def outer_weights(self) -> Weights:
        return self._reference.outer_weights()
