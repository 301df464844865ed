"""Messages, tables and progress. Text from outside is never read as markup or control codes."""

import logging
import os
import re
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from threading import Lock
from typing import TYPE_CHECKING

import typer

from olmo_hybrid.checkpoint.storage.locations import redacted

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
    "gone": "yellow",
    "not run": "dim",
}
_STYLES |= dict.fromkeys(("FAIL", "failed", "error"), "bold red")
_bars: list["Progress"] = []


def say(
    text: str = "",
    *,
    label: str = "",
    style: str | None = None,
    error: bool = False,
    wrap: bool = True,
    width: int | None = None,
) -> None:
    """Wraps at the terminal's width, and in a log at `width`. Paths and commands stay whole."""
    label = f"{_plain(label)} " * bool(label)
    lines = (label + _plain(text)).split("\n")
    if wrap and (width := terminal_width(error=error) or width):
        lines = [_wrapped(line, width) for line in lines]
    whole, label = "\n".join(lines), label.rstrip()
    if label and whole.startswith(label):
        whole = typer.style(label, fg=style, bold=True) + whole.removeprefix(label)
    write(whole + "\n", error=error)


def write(text: str, *, error: bool = False) -> None:
    """A reader that has gone, as `head` does, changes neither the work nor the exit status."""
    if error and _bars:
        from rich.text import Text

        # Above the bar, which would otherwise be drawn over it.
        return _bars[0].console.print(Text.from_ansi(text.removesuffix("\n")), soft_wrap=True)
    try:
        typer.echo(text, nl=False, err=error)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), (sys.stderr if error else sys.stdout).fileno())


def terminal_width(*, error: bool = False) -> int | None:
    columns = os.environ.get("COLUMNS", "")
    # A parent that uses readline exports 80 by 24 where it has no terminal.
    if columns.isdecimal() and (columns, os.environ.get("LINES")) != ("80", "24"):
        return int(columns)
    with suppress(OSError, ValueError):
        return os.get_terminal_size((sys.stderr if error else sys.stdout).fileno()).columns
    return None


def _wrapped(line: str, width: int) -> str:
    if line.startswith("  olmo-hybrid "):
        return line
    indent = " " * (len(line) - len(line.lstrip()) + 2)
    return textwrap.fill(
        line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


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
    with (console := Console()).capture() as drawn:
        console.print(table)
    write("".join(f"{line.rstrip()}\n" for line in drawn.get().splitlines()))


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
            if time.monotonic() < due and not (bar and done == total):
                return
            due = time.monotonic() + (0.1 if on_terminal else _LOG_SECONDS)
            if not on_terminal:
                say(f"{label}: {done / total:.0%}", error=True)
                return
            bar = bar or _start_bar()
            # The stages of a series run side by side.
            if not any(task.description == label for task in bar.tasks):
                bar.add_task(label)
            for task in bar.tasks:
                if task.description == label:
                    if done < task.completed:
                        bar.reset(task.id)
                    bar.update(task.id, completed=done, total=total, visible=done < total)

    try:
        yield update
    finally:
        if bar:
            _bars.clear()
            bar.stop()


def _start_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar.start()
    _bars.append(bar)
    return bar


def _plain(text: str) -> str:
    return _CONTROL.sub("?", redacted(text))
