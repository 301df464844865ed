"""Run many small tasks on a few threads, within a memory budget."""

import math
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple, TypeVar

T = TypeVar("T")

Progress = Callable[[str, int, int], None]
"""A callback that takes the name of the work, the amount that is done and the total."""

MEMORY_BUDGET = 64 << 20
_POLL_SECONDS = 0.1
_worker = threading.local()


class TaskStoppedError(BaseException):
    """Another task has failed, or the user has interrupted."""


class Task(NamedTuple):
    """A function to call, and the bytes of memory that it needs while it runs."""

    run: Callable[[], object]
    nbytes: int = 0


def run_tasks(
    tasks: Iterable[Task], workers: int, on_done: Callable[[int], None] | None = None
) -> None:
    """Run tasks on threads, and stop at the first error or at Ctrl-C.

    No task is still running when this function returns or raises.

    Args:
        tasks: The tasks, which start in this order. A generator is consumed lazily.
        workers: The number of threads.
        on_done: Called after each task with the total `nbytes` of the finished tasks.
    """
    pending = iter(tasks)
    pending_lock = threading.Lock()
    memory_freed = threading.Condition()
    stopped = threading.Event()
    bytes_in_use = 0
    bytes_done = 0

    def next_task() -> Task | None:
        nonlocal bytes_in_use
        with pending_lock:
            task = None if stopped.is_set() else next(pending, None)
            if task is None:
                return None
            with memory_freed:
                # A task that is larger than the whole budget runs alone.
                while bytes_in_use and bytes_in_use + task.nbytes > MEMORY_BUDGET:
                    memory_freed.wait()
                bytes_in_use += task.nbytes
            return task

    def work() -> None:
        nonlocal bytes_in_use, bytes_done
        _worker.stopped = stopped
        try:
            while task := next_task():
                try:
                    task.run()
                finally:
                    with memory_freed:
                        bytes_in_use -= task.nbytes
                        bytes_done += task.nbytes
                        memory_freed.notify_all()
                if on_done:
                    on_done(bytes_done)
        except TaskStoppedError:
            pass
        except BaseException:
            stopped.set()
            raise

    pause(0)
    with ThreadPoolExecutor(workers) as pool:
        try:
            futures = [pool.submit(work) for _ in range(workers)]
            for future in futures:
                _result(future)
        finally:
            stopped.set()


def _result(future: Future[T], seconds: float = math.inf) -> T:
    """Return a future's result. Stop waiting if this thread's tasks are stopped."""
    deadline = time.monotonic() + seconds
    while not wait([future], _POLL_SECONDS).done:
        pause(0)
        if time.monotonic() > deadline:
            raise TimeoutError(f"no answer within {seconds:.0f} s")
    return future.result()


def interruptible(call: Callable[[], T], seconds: float = math.inf) -> T:
    """Return the result of a call that may block on the network, but stop waiting at Ctrl-C.

    The wait also ends when another task fails. The call then keeps running on its own thread.

    Args:
        call: The blocking call. It must change nothing that a user can see.
        seconds: How long to wait before raising `TimeoutError`.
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
    """Sleep, but raise `TaskStoppedError` as soon as this thread's tasks are stopped."""
    if getattr(_worker, "stopped", threading.Event()).wait(seconds):
        raise TaskStoppedError
