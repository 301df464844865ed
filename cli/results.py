"""How every command ends: its exit status, and its result or its refusal as JSON."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from functools import wraps
from itertools import pairwise
from typing import Any, NamedTuple

import typer

from olmo_hybrid.checkpoint.errors import Refusal, brief
from olmo_hybrid.checkpoint.storage.places import local_path, redacted

from .terminal import say, write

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
            target = _checked(kwargs["json"])
            with redirect_stdout(sys.stderr) if target == STANDARD_OUTPUT else nullcontext():
                document, status = command(*args, **kwargs)
            if target:
                _write(target, document())
        except (Exception, KeyboardInterrupt) as error:
            say(message := _in_words(error), label="Error:", style="red", error=True)
            so_far, status = getattr(error, "result", None), 2
            _refuse(
                target, message, so_far.to_dict() if isinstance(error, Refusal) and so_far else {}
            )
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
            split = (
                part
                for w in words
                for part in (w.split("=", 1) if w.startswith("--json=") else [w])
            )
            target = next((b for a, b in pairwise(split) if a == "--json" and b[:2] != "--"), None)
            with suppress(Refusal):
                _refuse(_checked(target), redacted(error.format_message()), {})
        raise


def _in_words(error: BaseException) -> str:
    if isinstance(error, Refusal):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted. Nothing half-written was left; run the command again."
    if isinstance(error, MemoryError):
        return "There is not enough memory to finish. Free some and run again."
    if os.environ.get("OLMO_HYBRID_DEBUG"):
        raise error
    # Python's own exit status would be 1, which means that parity failed.
    return (
        f"Unexpected {type(error).__name__}: {brief(error)}. Set OLMO_HYBRID_DEBUG=1 to see where."
    )


def _checked(target: str | None) -> str | None:
    if target and target != STANDARD_OUTPUT:
        from olmo_hybrid.convert.hf.files import check_report_path

        check_report_path(target)
    return target


def _refuse(target: str | None, message: str, so_far: dict[str, Any]) -> None:
    """Of files, it replaces only a result: taken for a flag, --json swallows an input's name."""
    if target:
        from olmo_hybrid.checkpoint.storage.documents import parse_object, read_file

        with suppress(Refusal):
            is_file = target != STANDARD_OUTPUT and os.path.isfile(local_path(target))
            earlier = read_file(target) if is_file else b""
            if not earlier or "version" in parse_object(earlier, target):
                _write(target, so_far | {"passed": False, "error": message})


def _write(target: str, document: dict[str, Any]) -> None:
    from olmo_hybrid.checkpoint.storage.documents import to_json
    from olmo_hybrid.checkpoint.storage.staging import write_file

    data = to_json({"version": RESULT_VERSION} | document)
    if target == STANDARD_OUTPUT:
        write(data.decode())
    else:
        write_file(target, data)
