"""Take the steps of a series through the three stages, on this machine or on a Dask cluster."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.parallel import Task, pause, run_tasks
from olmo_hybrid.checkpoint.storage.locations import ParsedLocation
from olmo_hybrid.hub.stages import check_step, convert_step, push_step
from olmo_hybrid.hub.step_task import StepTask

_CONNECT_SECONDS = 15
_POLL_SECONDS = 0.1


def run_locally(tasks: list[StepTask], on_end: Callable[[StepTask], None]) -> None:
    """Run each stage on a thread of its own, so that one step converts while another is pushed.

    A stage holds one step at a time. So the steps end in order, and with `--delete-after-push` at
    most three exports are on the disk. Parity always runs on the same thread, because torch starts
    a pool for each thread that calls it, and those pools slow each other down.

    Args:
        tasks: The steps, in order.
        on_end: Called with each step once it has a result. An error from it stops every stage.
    """
    to_check = _Handoff()
    to_push = _Handoff()

    def wait_for_earlier_steps() -> None:
        to_check.wait_until_empty()
        to_push.wait_until_empty()

    def convert_all() -> None:
        is_any_done = False
        for task in tasks:
            convert_step(task, wait_for_earlier_steps)
            to_check.put(task)
            # A wrong option or denied access shows in the first step that does any work. So the
            # steps run one at a time until one of them is done.
            if not is_any_done:
                wait_for_earlier_steps()
                is_any_done = task.result is not None and task.result.status == "done"
        to_check.close()

    def check_all() -> None:
        for task in to_check:
            check_step(task)
            to_push.put(task)
        to_push.close()

    def push_all() -> None:
        for task in to_push:
            push_step(task)
            on_end(task)

    try:
        run_tasks([Task(convert_all), Task(check_all), Task(push_all)], 3)
    finally:
        for task in tasks:
            task.close_checkpoint()


def run_on_cluster(tasks: list[StepTask], on_end: Callable[[StepTask], None], address: str) -> None:
    """Run each step as one Dask task. The steps end in any order.

    Args:
        tasks: The steps.
        on_end: Called with each step once it has a result. An error from it cancels the others.
        address: The address of the Dask scheduler.
    """
    try:
        from distributed import Client, as_completed
    except ImportError:
        raise Refusal(
            "missing_dependency",
            "--scheduler needs Dask.",
            "Install the package with its `dask` extra.",
        ) from None
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError):
        raise Refusal(
            "network_error",
            f"No Dask scheduler answers at {ParsedLocation(address)}.",
            "Check the address.",
        ) from None

    with client:
        task_of_future = {}
        for task in tasks:
            # The caller's functions cannot be called from another process.
            task.options = replace(task.options, progress=None, on_step=None)
            task_of_future[client.submit(_run_all_stages, task, pure=False)] = task
        for future in as_completed(task_of_future, loop=client.loop):
            try:
                task = future.result()
            except Exception as error:
                task = task_of_future[future]
                cause = f"The cluster could not run it ({type(error).__name__}: {shorten(error)})."
                task.end_with_error(Refusal("cluster_error", cause, "Run again."))
            on_end(task)


def _run_all_stages(task: StepTask) -> StepTask:
    convert_step(task, wait_for_earlier_steps=lambda: None)
    check_step(task)
    push_step(task)
    return task


class _Handoff:
    """Passes steps to a stage one at a time. It stays full until the stage asks for the next."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._task: StepTask | None = None
        self._is_closed = False

    def put(self, task: StepTask) -> None:
        """Wait until the stage is free, and give it this step."""
        self.wait_until_empty()
        self._set(task)

    def wait_until_empty(self) -> None:
        """Wait until the stage has finished with its step."""
        self._wait_until(lambda: self._task is None)

    def close(self) -> None:
        """Tell the stage that no more steps will come."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def __iter__(self) -> Iterator[StepTask]:
        while True:
            self._wait_until(lambda: self._task is not None or self._is_closed)
            if self._task is None:
                return
            yield self._task
            self._set(None)

    def _set(self, task: StepTask | None) -> None:
        with self._changed:
            self._task = task
            self._changed.notify_all()

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        with self._changed:
            while True:
                # This raises after Ctrl-C, or once another stage has failed.
                pause(0)
                if self._changed.wait_for(condition, _POLL_SECONDS):
                    return
