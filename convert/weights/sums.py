"""Add stored tensors into a float32 checkpoint, a band at a time."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.formats.dcp_writer import DcpWriter
from olmo_hybrid.checkpoint.formats.dtypes import DTYPES, checked_cast
from olmo_hybrid.checkpoint.formats.tensors import (
    StoredTensor,
    locate_large_chunks,
    verify_all,
    workers_for,
)
from olmo_hybrid.checkpoint.parallel import Task, run_tasks

FLOAT32 = DTYPES["float32"]


class Term(NamedTuple):
    source: str
    weight: float
    tensors: dict[str, StoredTensor]
    """In the sum's shapes."""


def add_terms(
    terms: list[Term],
    sink: DcpWriter,
    *,
    is_first: bool,
    divisor: float,
    on_done: Callable[[float], None] | None,
) -> None:
    """Add to what the sink holds, unless `is_first`, and divide. `on_done` takes a fraction."""
    stored = [list(dict.fromkeys(term.tensors.values())) for term in terms]
    for tensors in stored:
        locate_large_chunks(tensors)
    sink.start_over()

    def add(name: str, start: int, stop: int) -> None:
        row_bytes = FLOAT32.itemsize * math.prod(terms[0].tensors[name].shape[1:])
        offset, length = start * row_bytes, (stop - start) * row_bytes
        total = None if is_first else sink.read(name, offset, length).view(FLOAT32)
        with np.errstate(all="ignore"):
            for term in terms:
                values = term.tensors[name].read(start, stop).reshape(-1)
                values = values.astype(FLOAT32, copy=not values.flags.writeable)
                if term.weight != 1:
                    values *= term.weight
                total = values if total is None else np.add(total, values, out=total)
            assert total is not None
            if divisor != 1:
                total /= divisor
        try:
            sink.write(name, offset, checked_cast(total, FLOAT32, name).view(np.uint8).data)
        except Refusal:
            for term in terms:
                checked_cast(
                    term.tensors[name].read(start, stop), FLOAT32, f"In {term.source}, {name}"
                )
            raise

    tasks = []
    for name in terms[0].tensors:
        # Bands that end where the smallest chunks do are the cheapest to read.
        lead = max((term.tensors[name] for term in terms), key=lambda tensor: len(tensor.chunks))
        size = 2 * FLOAT32.itemsize * math.prod(lead.shape[1:])
        for start, stop in lead.row_chunks(0, lead.shape[0]):
            tasks.append(Task(partial(add, name, start, stop), size * (stop - start)))
    nbytes, workers = sum(task.nbytes for task in tasks), max(map(workers_for, stored))
    run_tasks(tasks, workers, on_done and (lambda done: on_done(done / nbytes)))
    verify_all((tensor for tensors in stored for tensor in tensors), workers)
