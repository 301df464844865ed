"""Run many small tasks on a few threads, within a memory budget."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

Progress = Callable[[str, int, int], None]
"""Takes what is being done, how much of it is done, and how much there is."""

MEMORY_BUDGET = 64 << 20


class Task(NamedTuple):
    run: Callable[[], object]
    nbytes: int = 0


def run_tasks(
    tasks: Iterable[Task], workers: int, on_done: Callable[[int], None] | None = None
) -> None:
    """Stop at the first error or Ctrl-C. No task is still running when this returns or raises.

    `on_done` gets the bytes of all the tasks finished so far.
    """
    pending = iter(tasks)
    taking, changed, stopped = threading.Lock(), threading.Condition(), threading.Event()
    held = done = 0

    def take() -> Task | None:
        nonlocal held
        with taking:
            task = None if stopped.is_set() else next(pending, None)
            if task:
                with changed:
                    # A task over the whole budget runs alone.
                    changed.wait_for(lambda: not held or held + task.nbytes <= MEMORY_BUDGET)
                    held += task.nbytes
            return task

    def work() -> None:
        nonlocal held, done
        try:
            while task := take():
                try:
                    task.run()
                finally:
                    with changed:
                        held, done = held - task.nbytes, done + task.nbytes
                        changed.notify()
                if on_done:
                    on_done(done)
        except BaseException:
            stopped.set()
            raise

    with ThreadPoolExecutor(workers) as pool:
        try:
            for future in [pool.submit(work) for _ in range(workers)]:
                future.result()
        finally:
            stopped.set()
