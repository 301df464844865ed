"""Run many small tasks on a few threads, within a memory budget."""

import math
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple, TypeVar

T = TypeVar("T")

Progress = Callable[[str, int, int], None]
"""Takes what is being done, how much of it is done, and how much there is."""

MEMORY_BUDGET = 64 << 20
_POLL_SECONDS = 0.1
_worker = threading.local()


class TaskStoppedError(BaseException):
    """Another task has failed, or the user has interrupted."""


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
        _worker.stopped = stopped
        try:
            while task := take():
                try:
                    task.run()
                finally:
                    with changed:
                        held, done = held - task.nbytes, done + task.nbytes
                        changed.notify_all()
                if on_done:
                    on_done(done)
        except TaskStoppedError:
            pass
        except BaseException:
            stopped.set()
            raise

    pause(0)
    with ThreadPoolExecutor(workers) as pool:
        try:
            for future in [pool.submit(work) for _ in range(workers)]:
                _result(future)
        finally:
            stopped.set()


class Turn:
    """One task's way through stages that each take one task at a time, and so keep their order."""

    def __init__(self, stages: list[threading.Lock]) -> None:
        self._stages, self._at = stages, -1

    def advance(self, to: int) -> None:
        while self._at < min(to, len(self._stages) - 1):
            _acquire(self._stages[self._at + 1])
            self.leave()
            self._at += 1

    def wait_for_those_ahead(self) -> None:
        for stage in self._stages[self._at + 1 :]:
            _acquire(stage)
            stage.release()

    def leave(self) -> None:
        if self._at >= 0:
            self._stages[self._at].release()


def _acquire(lock: threading.Lock) -> None:
    while not lock.acquire(timeout=_POLL_SECONDS):
        pause(0)


def delegated(pool: ThreadPoolExecutor, call: Callable[[], T]) -> T:
    """Run a call on another thread. If this one is stopped, so is that, before this returns."""
    stopped = threading.Event()

    def run() -> T:
        _worker.stopped = stopped
        return call()

    future = pool.submit(run)
    try:
        return _result(future)
    finally:
        stopped.set()
        wait([future])


def _result(future: Future[T], seconds: float = math.inf) -> T:
    """Wait for it, but not once the tasks that this one runs among are stopped."""
    deadline = time.monotonic() + seconds
    while not wait([future], _POLL_SECONDS).done:
        pause(0)
        if time.monotonic() > deadline:
            raise TimeoutError(f"nothing came of it in {seconds:.0f} s")
    return future.result()


def interruptible(call: Callable[[], T], seconds: float = math.inf) -> T:
    """Wait for a call that may block on the network, yet stop at once on Ctrl-C or another's error.

    The call is then left behind on its thread, so it must change nothing that a user can see.
    The same goes after `seconds`, which raises `TimeoutError`.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    pause(0)
    threading.Thread(target=run, daemon=True).start()
    return _result(outcome, seconds)


def pause(seconds: float) -> None:
    """Sleep, unless the tasks that this one runs among are stopped."""
    if getattr(_worker, "stopped", threading.Event()).wait(seconds):
        raise TaskStoppedError
