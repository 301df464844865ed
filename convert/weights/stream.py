"""Carry out links: read, check, cast and write in bounded pieces on several threads."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats.dtypes import checked_cast
from olmo_hybrid.checkpoint.formats.tensors import (
    StoredTensor,
    locate_large_chunks,
    reshaped,
    verify_all,
    workers_for,
)
from olmo_hybrid.checkpoint.parallel import Progress, Task, run_tasks
from olmo_hybrid.checkpoint.storage.writers import TensorWriter
from olmo_hybrid.convert.weights.mapping import TensorSlice, WeightMapping

# Transposing a strip this tall stays within the CPU's cache.
_STRIP_ROWS = 16


def stream(
    mappings: list[WeightMapping],
    tensors: dict[str, StoredTensor],
    sink: TensorWriter,
    progress: Progress | None,
) -> None:
    # Two links to one target are a tied weight that was stored twice.
    sources: dict[TensorSlice, list[WeightMapping]] = {}
    for mapping in mappings:
        sources.setdefault(mapping.target, []).append(mapping)
    moves = [_Move(group, tensors, sink) for group in sources.values()]
    total = sum(move.nbytes for move in moves)
    stored = list(tensors.values())
    workers = workers_for(stored)

    locate_large_chunks(stored)
    on_done = None if progress is None else lambda done: progress("Converting", done, total)
    run_tasks((task for move in moves for task in move.tasks()), workers, on_done)
    verify_all(stored, workers)
    sink.finish()


class _Move:
    def __init__(
        self, mappings: list[WeightMapping], tensors: dict[str, StoredTensor], sink: TensorWriter
    ) -> None:
        self._link, self._sink = mappings[0], sink
        self._dtype = sink.dtypes[self._link.target.name]
        self._tensor, *self._twins = (
            reshaped(tensors[mapping.source.name], mapping.source.shape) for mapping in mappings
        )
        self.nbytes = self._link.source.rows * self._tensor.row_bytes

    def tasks(self) -> Iterator[Task]:
        if self._link.transform.transposes:
            yield Task(self._transpose, self.nbytes)
        else:
            for start, stop in self._bands():
                yield Task(
                    partial(self._copy, start, stop), (stop - start) * self._tensor.row_bytes
                )

    def _bands(self) -> Iterator[tuple[int, int]]:
        span = self._link.source
        return self._tensor.row_chunks(span.start, span.stop, self._link.transform.row_group)

    def _read(self, start: int, stop: int) -> np.ndarray:
        rows = self._tensor.read(start, stop)
        for twin in self._twins:
            if rows.tobytes() != twin.read(start, stop).tobytes():
                self._tensor.verify()
                twin.verify()
                raise Refusal(
                    "tensor_mismatch",
                    f"The config sets tie_word_embeddings, but {self._tensor.name} and {twin.name} differ.",
                    "Set it to false in the config.",
                )
        return rows

    def _values(self, start: int, stop: int) -> np.ndarray:
        """A band, transformed and cast. A transposed one is turned back, so that it is dense."""
        values = self._link.transform.apply(self._link.source.across(self._read(start, stop)))
        dense = values.T if self._link.transform.transposes else values
        return checked_cast(dense, self._dtype, self._link.source.name)

    def _copy(self, start: int, stop: int) -> None:
        span = self._link.source
        self._write((start - span.start) * (span.size // span.rows), self._values(start, stop))

    def _transpose(self) -> None:
        span = self._link.source
        result = np.empty((span.size // span.rows, span.rows), f"u{self._dtype.itemsize}")
        for start, stop in self._bands():
            band = self._values(start, stop).view(result.dtype)
            for row in range(0, len(band), _STRIP_ROWS):
                strip, column = band[row : row + _STRIP_ROWS], start - span.start + row
                result[:, column : column + len(strip)] = strip.T
        self._write(0, result)

    def _write(self, position: int, values: np.ndarray) -> None:
        """`position` counts values from the start of the target's span."""
        target = self._link.target
        # Some columns of a matrix lie together only within each row.
        first, end = target.columns or (0, target.row_size)
        for run in values.reshape(-1, end - first if target.columns else values.size):
            row, column = divmod(position, end - first)
            at = (target.start + row) * target.row_size + first + column
            self._sink.write(target.name, at * self._dtype.itemsize, run.view(np.uint8).data)
            position += run.size
