"""Run the steps of a series: here, each stage beside the others, or on a Dask cluster."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.parallel import Progress, Task, Turn, run_tasks
from olmo_hybrid.checkpoint.storage.locations import ParsedLocation
from olmo_hybrid.hub.run.job import STAGES, Attempt, Job, run_step

_CONNECT_SECONDS = 15

Report = Callable[[Attempt], None]
"""Raises to stop the other steps."""


def run_here(jobs: list[Job], report: Report, progress: Progress | None) -> None:
    stages = [threading.Lock() for _ in range(STAGES)]
    # torch gives each thread that calls it a team of its own, and teams slow each other down.
    checker = ThreadPoolExecutor(1)

    def run(job: Job, turn: Turn) -> None:
        attempt = run_step(job, progress, turn, checker)
        turn.advance(to=STAGES - 1)
        report(attempt)
        turn.leave()

    def tasks(rest: Iterator[Job]) -> Iterator[Task]:
        for job in rest:
            (turn := Turn(stages)).advance(to=0)
            yield Task(partial(run, job, turn))

    with checker:
        # A wrong option or a denial shows in the first step that does any work, so that runs alone.
        for job in (rest := iter(jobs)):
            report(attempt := run_step(job, progress, checker=checker))
            if attempt.result.status == "done":
                break
        run_tasks(tasks(rest), STAGES)


def run_on_cluster(jobs: list[Job], report: Report, address: str) -> None:
    try:
        from distributed import Client, as_completed
    except ImportError:
        raise Refusal(
            "--scheduler needs Dask. Install the package with its `dask` extra."
        ) from None
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError):
        raise Refusal(
            f"No Dask scheduler answers at {ParsedLocation(address)}. Check the address."
        ) from None
    with client:
        futures = {client.submit(run_step, job, pure=False): job for job in jobs}
        for future in as_completed(futures, loop=client.loop):
            try:
                attempt = future.result()
            except Exception as error:
                message = (
                    f"The cluster could not run it ({type(error).__name__}: {shorten(error)}). "
                    "Run again."
                )
                attempt = Attempt(futures[future].result("error", message))
            report(attempt)
