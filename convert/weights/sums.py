"""Add the weights of checkpoints into a float32 checkpoint, for `average`."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats.dcp_writer import DcpWriter
from olmo_hybrid.checkpoint.formats.dtypes import DTYPES, checked_cast
from olmo_hybrid.checkpoint.formats.streaming import RowJob, stream_models
from olmo_hybrid.checkpoint.formats.tensors import StoredTensor

FLOAT32 = DTYPES["float32"]


class Term(NamedTuple):
    """One checkpoint in a weighted sum."""

    name: str
    scale: float
    tensors: dict[str, StoredTensor]
    """Its tensors, in the shapes that the sum has."""


def add_terms(
    terms: list[Term],
    writer: DcpWriter,
    *,
    is_first: bool,
    divisor: float,
    on_progress: Callable[[int, int], None] | None,
) -> None:
    """Add checkpoints to the sum that a writer holds.

    Args:
        terms: The checkpoints.
        writer: The sum, whose files have been created.
        is_first: Whether the writer holds nothing yet.
        divisor: The result is divided by this.
        on_progress: Is called with the bytes that are done, and the total.
    """

    def add_rows(name: str, row_bytes: int, start: int, stop: int) -> None:
        offset = start * row_bytes
        total = None
        if not is_first:
            total = writer.read(name, offset, (stop - start) * row_bytes).view(FLOAT32)
        with np.errstate(all="ignore"):
            for term in terms:
                values = term.tensors[name].read(start, stop).reshape(-1)
                values = values.astype(FLOAT32, copy=not values.flags.writeable)
                if term.scale != 1:
                    values *= term.scale
                if total is None:
                    total = values
                else:
                    total += values
            assert total is not None
            if divisor != 1:
                total /= divisor
        try:
            total = checked_cast(total, FLOAT32, name)
        except Refusal:
            # Name the checkpoint that has the NaN or infinite values, if one does.
            for term in terms:
                values = term.tensors[name].read(start, stop)
                checked_cast(values, FLOAT32, f"In {term.name}, {name}")
            raise
        writer.write(name, offset, total.view(np.uint8).data)

    jobs = []
    for name in terms[0].tensors:
        # Reading is cheapest if the rows are cut where the smallest stored chunks end.
        tensor = max((term.tensors[name] for term in terms), key=lambda t: len(t.chunks))
        row_bytes = FLOAT32.itemsize * math.prod(tensor.shape[1:])
        process = partial(add_rows, name, row_bytes)
        jobs.append(RowJob(process, tensor, 0, tensor.shape[0], bytes_per_row=2 * row_bytes))

    writer.start_over()
    # A tied weight is listed under two names.
    models = [list(dict.fromkeys(term.tensors.values())) for term in terms]
    stream_models(jobs, models, on_progress)
