"""The loop that works through stored tensors in row chunks, on several threads.

A row chunk is a few megabytes of consecutive rows. Since no tensor is held whole, the memory that
is needed does not grow with the model.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from olmo_hybrid.checkpoint.formats.tensors import (
    StoredTensor,
    locate_large_chunks,
    verify_all,
    workers_for,
)
from olmo_hybrid.checkpoint.parallel import Task, run_tasks


@dataclass(frozen=True, slots=True)
class RowJob:
    """Work to do on rows `start` to `stop` of a tensor."""

    process: Callable[[int, int], None]
    """Is called with the start and stop of each row chunk, from any thread and in any order."""
    tensor: StoredTensor
    """The way that this tensor is stored decides where the rows are cut."""
    start: int
    stop: int
    bytes_per_row: int
    """The memory that `process` needs for one row."""
    row_multiple: int = 1
    """Each row chunk has a multiple of this many rows."""
    in_one_piece: bool = False
    """Whether `process` must get all the rows in one call."""


def stream_models(
    jobs: Sequence[RowJob],
    models: Sequence[list[StoredTensor]],
    on_progress: Callable[[int, int], None] | None = None,
) -> None:
    """Run jobs that read whole models, and then verify the checksums of what they read.

    Args:
        jobs: The work to do.
        models: For each model that the jobs read, its tensors.
        on_progress: Is called with the bytes that are done, and the total.
    """
    for tensors in models:
        locate_large_chunks(tensors)
    workers = max(workers_for(tensors) for tensors in models)
    total = sum((job.stop - job.start) * job.bytes_per_row for job in jobs)

    def on_done(done: int) -> None:
        if on_progress:
            on_progress(done, total)

    run_row_jobs(jobs, workers, on_done)
    verify_all((tensor for tensors in models for tensor in tensors), workers)


def run_row_jobs(
    jobs: Iterable[RowJob], workers: int, on_done: Callable[[int], None] | None = None
) -> None:
    """Process every row chunk of the jobs. The caller must verify the checksums afterwards.

    Args:
        jobs: The work to do.
        workers: The number of threads.
        on_done: Is called with the bytes that are done.
    """
    run_tasks(_tasks(jobs), workers, on_done)


def _tasks(jobs: Iterable[RowJob]) -> Iterator[Task]:
    for job in jobs:
        row_chunks: Iterable[tuple[int, int]]
        if job.in_one_piece:
            row_chunks = [(job.start, job.stop)]
        else:
            row_chunks = job.tensor.row_chunks(job.start, job.stop, job.row_multiple)
        for start, stop in row_chunks:
            yield Task(partial(job.process, start, stop), (stop - start) * job.bytes_per_row)
