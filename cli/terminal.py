"""Print messages, tables and progress. No text is ever read as markup or as control codes."""

import logging
import os
import re
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from threading import Lock
from typing import TYPE_CHECKING

import typer

from olmo_hybrid.checkpoint.redaction import redacted

if TYPE_CHECKING:
    from rich.progress import Progress

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_SECONDS_BEFORE_BAR = 0.5
_SECONDS_BETWEEN_REDRAWS = 0.1
_SECONDS_BETWEEN_LOG_LINES = 15
# The rich style of a table cell that holds exactly this text.
_CELL_STYLES = {
    "ok": "green",
    "passed": "green",
    "done": "green",
    "noise": "green",
    "inherited": "yellow",
    "gone": "yellow",
    "not run": "dim",
    "FAIL": "bold red",
    "failed": "bold red",
    "error": "bold red",
}

_active_bar: "Progress | None" = None


def echo(
    text: str = "",
    *,
    label: str = "",
    color: str | None = None,
    stderr: bool = False,
    wrap: bool = True,
    log_width: int | None = None,
) -> None:
    """Print a message, wrapped at the terminal's width. Paths and commands are never broken.

    Args:
        text: The message.
        label: Printed in bold before the message, such as `Error:`.
        color: The label's color.
        stderr: Whether to print to standard error.
        wrap: Whether to wrap long lines.
        log_width: The width to wrap at when there is no terminal. By default, a log is not wrapped.
    """
    label = _sanitize(label)
    message = _sanitize(text)
    if label:
        message = f"{label} {message}"
    width = terminal_width(stderr=stderr) or log_width
    if wrap and width:
        message = "\n".join(_wrap_line(line, width) for line in message.split("\n"))
    # The color is added last, because its escape codes would count towards the width.
    if label and message.startswith(label):
        message = typer.style(label, fg=color, bold=True) + message.removeprefix(label)
    write(message + "\n", stderr=stderr)


def write(text: str, *, stderr: bool = False) -> None:
    """Print text as it is. A closed pipe, as after `| head`, does not stop the command."""
    if stderr and _active_bar:
        from rich.text import Text

        # The bar's console prints above the bar, which would otherwise be drawn over the text.
        _active_bar.console.print(Text.from_ansi(text.removesuffix("\n")), soft_wrap=True)
        return
    try:
        typer.echo(text, nl=False, err=stderr)
    except BrokenPipeError:
        stream = sys.stderr if stderr else sys.stdout
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def terminal_width(*, stderr: bool = False) -> int | None:
    """Return the number of columns, or None if the output does not go to a terminal."""
    columns = os.environ.get("COLUMNS", "")
    # A parent process that uses readline exports 80 by 24 even when it has no terminal.
    is_readline_default = columns == "80" and os.environ.get("LINES") == "24"
    if columns.isdecimal() and not is_readline_default:
        return int(columns)
    stream = sys.stderr if stderr else sys.stdout
    try:
        return os.get_terminal_size(stream.fileno()).columns
    except (OSError, ValueError):
        return None


class TerminalLogHandler(logging.Handler):
    """Prints what the library logs, such as how long it waits before a retry."""

    def emit(self, record: logging.LogRecord) -> None:
        echo(record.getMessage(), stderr=True)


def show_notes(notes: Iterable[str]) -> None:
    """Print each note on a line of its own."""
    for note in notes:
        echo(note, label="Note:", color="yellow")


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table. If every title in `header` is empty, it has no header line."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    has_header = any(header)
    table = Table(
        box=box.SIMPLE_HEAD if has_header else None,
        show_header=has_header,
        show_edge=False,
        pad_edge=False,
    )
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        cells = [Text(_sanitize(cell), style=_CELL_STYLES.get(cell, "")) for cell in row]
        table.add_row(*cells)
    console = Console()
    with console.capture() as capture:
        console.print(table)
    write("".join(f"{line.rstrip()}\n" for line in capture.get().splitlines()))


def format_size(nbytes: float) -> str:
    """Return a number of bytes in GB or MB."""
    return f"{nbytes / 1e9:.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.1f} MB"


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a `progress` callback that draws a bar on a terminal, or prints lines to a log.

    Work that ends quickly shows nothing.
    """
    on_terminal = sys.stderr.isatty()
    lock = Lock()
    first_delay = _SECONDS_BEFORE_BAR if on_terminal else _SECONDS_BETWEEN_LOG_LINES
    next_update = time.monotonic() + first_delay

    def update(label: str, done: int, total: int) -> None:
        nonlocal next_update
        with lock:
            finishes_a_bar = _active_bar is not None and done == total
            if time.monotonic() < next_update and not finishes_a_bar:
                return
            if on_terminal:
                next_update = time.monotonic() + _SECONDS_BETWEEN_REDRAWS
                _draw_bar(label, done, total)
            else:
                next_update = time.monotonic() + _SECONDS_BETWEEN_LOG_LINES
                echo(f"{label}: {done / total:.0%}", stderr=True)

    try:
        yield update
    finally:
        _remove_bar()


def _draw_bar(label: str, done: int, total: int) -> None:
    """Update the row that has this label. A series has a row for each stage that is running."""
    global _active_bar
    if _active_bar is None:
        from rich.console import Console
        from rich.progress import Progress

        _active_bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
        _active_bar.start()
    bar = _active_bar
    if not any(task.description == label for task in bar.tasks):
        bar.add_task(label)
    for task in bar.tasks:
        if task.description == label:
            if done < task.completed:
                bar.reset(task.id)
            bar.update(task.id, completed=done, total=total, visible=done < total)


def _remove_bar() -> None:
    global _active_bar
    bar = _active_bar
    _active_bar = None
    if bar:
        bar.stop()


def _wrap_line(line: str, width: int) -> str:
    # A suggested command stays on one line, so that it can be copied.
    if line.startswith("  olmo-hybrid "):
        return line
    indent = " " * (len(line) - len(line.lstrip()) + 2)
    return textwrap.fill(
        line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _sanitize(text: str) -> str:
    """Remove credentials and control characters, as text may come from a file or a server."""
    return _CONTROL_CHARACTERS.sub("?", redacted(text))
