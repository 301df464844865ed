"""How every command ends: its exit status, and its result or its refusal as JSON."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from functools import wraps
from itertools import pairwise
from typing import Any, NamedTuple

import typer

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.storage.locations import redacted
from olmo_hybrid.cli.terminal import say, write

RESULT_VERSION = 1
STANDARD_OUTPUT = "-"


class Result(NamedTuple):
    document: Callable[[], dict[str, Any]]
    status: int = 0


def guarded(command: Callable[..., Result]) -> Callable[..., None]:
    @wraps(command)
    def run(*args: Any, **kwargs: Any) -> None:
        target = None
        try:
            target = _checked(kwargs["json"], _other_arguments(kwargs))
            with redirect_stdout(sys.stderr) if target == STANDARD_OUTPUT else nullcontext():
                document, status = command(*args, **kwargs)
            if target:
                _write(target, document())
        except (Exception, KeyboardInterrupt) as error:
            refusal = _as_refusal(error)
            say(str(refusal), label="Error:", style="red", error=True)
            _refuse(target, refusal)
            status = 2
        raise typer.Exit(status)

    return run


@contextmanager
def refusing_usage(words: list[str]) -> Iterator[None]:
    """Words that cannot be parsed are a refusal too."""
    try:
        yield
    except Exception as error:
        if hasattr(error, "format_message"):
            # It quotes the words that were not understood.
            error.message = redacted(error.message)  # type: ignore[attr-defined]
            target, others = _split_json_option(words)
            with suppress(Refusal):
                next_step = "Add --help to see the command's arguments and options."
                refusal = Refusal("invalid_usage", error.format_message(), next_step)
                _refuse(_checked(target, others), refusal)
        raise


def _split_json_option(words: list[str]) -> tuple[str | None, list[str]]:
    """Return the value of --json, and the other words, from a command that could not be parsed."""
    parts: list[str] = []
    for word in words:
        parts += word.split("=", 1) if word.startswith("--") else [word]
    for index, (option, value) in enumerate(pairwise(parts)):
        if option == "--json" and not value.startswith("--"):
            return value, parts[:index] + parts[index + 2 :]
    return None, parts


def _as_refusal(error: BaseException) -> Refusal:
    """Return any error as a refusal, so that it has a code, a cause and a next step."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, KeyboardInterrupt):
        return Refusal(
            "interrupted", "Interrupted. Nothing half-written was left.", "Run the command again."
        )
    if isinstance(error, MemoryError):
        return Refusal(
            "out_of_memory", "There is not enough memory to finish.", "Free some and run again."
        )
    if os.environ.get("OLMO_HYBRID_DEBUG"):
        raise error
    # An uncaught error would exit with status 1, which means that a check failed.
    return Refusal(
        "unexpected_error",
        f"Unexpected {type(error).__name__}: {shorten(error)}.",
        "Set OLMO_HYBRID_DEBUG=1 to see where.",
    )


def _checked(target: str | None, arguments: Iterable[object]) -> str | None:
    """Return where the JSON goes, after checking that it may be written there."""
    # Standard output may be redirected to a log, which must be added to and not replaced.
    if target in (STANDARD_OUTPUT, "/dev/stdout"):
        return STANDARD_OUTPUT
    if target:
        from olmo_hybrid.checkpoint.storage.result_files import check_result_path

        check_result_path(target, arguments)
    return target


def _other_arguments(parameters: dict[str, Any]) -> Iterator[object]:
    for name, value in parameters.items():
        if isinstance(value, list | tuple):
            yield from value
        elif name != "json":
            yield value


def _refuse(target: str | None, refusal: Refusal) -> None:
    if not target:
        return
    # A series that stops early still reports the steps that it finished.
    partial_result = getattr(refusal, "result", None)
    document = partial_result.to_dict() if partial_result else {}
    with suppress(Refusal):
        _write(target, document | {"passed": False} | refusal.to_dict())


def _write(target: str, document: dict[str, Any]) -> None:
    from olmo_hybrid.checkpoint.storage.documents import to_json
    from olmo_hybrid.checkpoint.storage.staging import write_file

    data = to_json({"version": RESULT_VERSION} | document)
    if target == STANDARD_OUTPUT:
        write(data.decode())
    else:
        write_file(target, data)
