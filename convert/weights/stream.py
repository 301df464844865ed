"""Copy weights as their mappings say: read, transform, cast and write each row chunk."""

from collections import defaultdict
from functools import partial

import numpy as np

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats.dtypes import checked_cast
from olmo_hybrid.checkpoint.formats.streaming import RowJob, stream_models
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor, reshaped
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.checkpoint.storage.writers import TensorWriter
from olmo_hybrid.convert.weights.mapping import TensorSlice, WeightMapping

# Transposing this many rows at a time stays within the CPU's cache.
_TRANSPOSE_ROWS = 16


def stream(
    mappings: list[WeightMapping],
    tensors: dict[str, StoredTensor],
    writer: TensorWriter,
    progress: Progress | None,
) -> None:
    """Write the targets of the mappings.

    Args:
        mappings: What to copy where.
        tensors: The sources, by name.
        writer: The output, whose files have been created.
        progress: Called as the work advances.
    """
    # Two mappings have the same target if a tied weight was stored twice.
    mappings_by_target: dict[TensorSlice, list[WeightMapping]] = defaultdict(list)
    for mapping in mappings:
        mappings_by_target[mapping.target].append(mapping)
    jobs = [_Copy(group, tensors, writer).job() for group in mappings_by_target.values()]

    on_progress = partial(progress, "Converting") if progress else None
    stream_models(jobs, [list(tensors.values())], on_progress)
    writer.finish()


class _Copy:
    """Fills one slice of a target tensor."""

    def __init__(
        self, mappings: list[WeightMapping], tensors: dict[str, StoredTensor], writer: TensorWriter
    ) -> None:
        sources = [
            reshaped(tensors[mapping.source.name], mapping.source.shape) for mapping in mappings
        ]
        self._mapping = mappings[0]
        self._tensor = sources[0]
        self._tied_copies = sources[1:]
        self._writer = writer
        self._dtype = writer.dtypes[self._mapping.target.name]

    def job(self) -> RowJob:
        source = self._mapping.source
        transform = self._mapping.transform
        return RowJob(
            self._copy_transposed if transform.transposes else self._copy,
            self._tensor,
            source.start,
            source.stop,
            bytes_per_row=self._tensor.row_bytes,
            row_multiple=transform.row_group,
            in_one_piece=transform.transposes,
        )

    def _copy(self, start: int, stop: int) -> None:
        source = self._mapping.source
        position = (start - source.start) * source.values_per_row
        self._write(position, self._read(start, stop))

    def _copy_transposed(self, start: int, stop: int) -> None:
        """Assemble the whole result in memory, since each source row adds to every target row."""
        # numpy moves unsigned integers faster than bfloat16.
        bits_dtype = np.dtype(f"u{self._dtype.itemsize}")
        result = np.empty((self._mapping.source.values_per_row, stop - start), bits_dtype)
        row_multiple = self._mapping.transform.row_group
        for chunk_start, chunk_stop in self._tensor.row_chunks(start, stop, row_multiple):
            chunk = self._read(chunk_start, chunk_stop).view(bits_dtype)
            for row in range(0, len(chunk), _TRANSPOSE_ROWS):
                rows = chunk[row : row + _TRANSPOSE_ROWS]
                column = chunk_start - start + row
                result[:, column : column + len(rows)] = rows.T
        self._write(0, result)

    def _read(self, start: int, stop: int) -> np.ndarray:
        """Return source rows, transformed and cast, but not transposed."""
        rows = self._tensor.read(start, stop)
        for tied_copy in self._tied_copies:
            if rows.tobytes() != tied_copy.read(start, stop).tobytes():
                self._refuse_untied(tied_copy)
        transform = self._mapping.transform
        values = transform.apply(self._mapping.source.select_columns(rows))
        if transform.transposes:
            # Casting is fast only on contiguous memory.
            values = values.T
        return checked_cast(values, self._dtype, self._mapping.source.name)

    def _refuse_untied(self, tied_copy: StoredTensor) -> None:
        # A damaged file would also explain the difference, so the checksums come first.
        self._tensor.verify()
        tied_copy.verify()
        raise Refusal(
            "tensor_mismatch",
            f"The config sets tie_word_embeddings, but {self._tensor.name} and {tied_copy.name} "
            "differ.",
            "Set it to false in the config.",
        )

    def _write(self, position: int, values: np.ndarray) -> None:
        """Write values at `position`, which counts values from the start of the target slice."""
        target = self._mapping.target
        if target.columns:
            # A range of columns is contiguous only within each row.
            first_column = target.columns[0]
            contiguous_runs = values.reshape(-1, target.values_per_row)
        else:
            first_column = 0
            contiguous_runs = values.reshape(1, -1)
        for run in contiguous_runs:
            row, column = divmod(position, target.values_per_row)
            index = (target.start + row) * target.row_size + first_column + column
            self._writer.write(target.name, index * self._dtype.itemsize, run.view(np.uint8).data)
            position += run.size
