"""Messages, tables and progress. Text from outside is never read as markup or control codes."""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from threading import Lock
from typing import TYPE_CHECKING

import typer

from olmo_hybrid.checkpoint.storage.places import redacted

if TYPE_CHECKING:
    from rich.progress import Progress

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_QUIET_SECONDS = 0.5
_LOG_SECONDS = 15
_STYLES = {
    "ok": "green",
    "passed": "green",
    "done": "green",
    "inherited": "yellow",
    "noise": "green",
    "not run": "dim",
}
_STYLES |= dict.fromkeys(("FAIL", "failed", "error"), "bold red")


def say(text: str = "", *, label: str = "", style: str | None = None, error: bool = False) -> None:
    """Lines are not wrapped, so paths and commands can be copied and searched for."""
    start = typer.style(f"{_plain(label)} ", fg=style, bold=True) if label else ""
    typer.echo(start + _plain(text), err=error)


class Saying(logging.Handler):
    """Shows what the library logs, such as the countdown of a wait."""

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), error=True)


def show_notes(notes: Iterable[str]) -> None:
    for note in notes:
        say(note, label="Note:", style="yellow")


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(
        box=box.SIMPLE_HEAD if any(header) else None,
        show_header=any(header),
        show_edge=False,
        pad_edge=False,
    )
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*(Text(_plain(cell), style=_STYLES.get(cell, "")) for cell in row))
    Console().print(table)


def size_text(nbytes: float) -> str:
    return f"{nbytes / 1e9:.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.1f} MB"


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """A bar on a terminal and an occasional line in a log, once work has taken a while."""

    on_terminal, lock = sys.stderr.isatty(), Lock()
    due = time.monotonic() + (_QUIET_SECONDS if on_terminal else _LOG_SECONDS)
    bar: Progress | None = None

    def update(label: str, done: int, total: int) -> None:
        nonlocal bar, due
        with lock:
            if time.monotonic() < due:
                return
            due = time.monotonic() + (0.1 if on_terminal else _LOG_SECONDS)
            if not on_terminal:
                say(f"{label}: {done / total:.0%}", error=True)
                return
            bar = bar or _start_bar()
            task = bar.tasks[0]
            if task.description != label or done < task.completed:
                bar.reset(task.id, description=label)
            bar.update(task.id, completed=done, total=total)

    try:
        yield update
    finally:
        if bar:
            bar.stop()


def _start_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True)
    bar.add_task("")
    bar.start()
    return bar


def _plain(text: str) -> str:
    return _CONTROL.sub("?", redacted(text))
