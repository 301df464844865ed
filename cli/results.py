"""How every command ends: its exit status, its error message, and what `--json` gets."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

import typer

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.redaction import redacted
from olmo_hybrid.cli.terminal import echo, write

RESULT_VERSION = 1
STANDARD_OUTPUT = "-"

SUCCESS = 0
CHECK_FAILED = 1
REFUSED = 2

_JsonFlag = Annotated[
    str | None,
    typer.Option(
        help="Write the result or the error as JSON. - is standard output.", metavar="FILE"
    ),
]


class CommandResult(NamedTuple):
    """What a command returns."""

    to_dict: Callable[[], dict[str, Any]]
    """Builds the JSON document. It is only called with `--json`."""
    status: int = SUCCESS


CommandFunction = Callable[..., CommandResult]


def check_status(passed: bool) -> int:
    """Return the exit status of a command whose check passed or failed."""
    return SUCCESS if passed else CHECK_FAILED


def with_result_handling(command: CommandFunction) -> Callable[..., None]:
    """Give a command the `--json` flag, and turn its result or its error into an exit status."""

    def run(*, json: _JsonFlag = None, **arguments: Any) -> None:
        json_target = None
        try:
            json_target = _checked_json_target(json, _flatten(arguments.values()))
            if json_target == STANDARD_OUTPUT:
                with redirect_stdout(sys.stderr):
                    result = command(**arguments)
            else:
                result = command(**arguments)
            if json_target:
                _write_json(json_target, result.to_dict())
        except (Exception, KeyboardInterrupt) as error:
            _report_error(error, json_target)
            raise typer.Exit(REFUSED) from None
        raise typer.Exit(result.status)

    # Typer reads the signature: it must see the command's own parameters, and `json`.
    parameters = list(inspect.signature(command).parameters.values())
    parameters.append(inspect.signature(run).parameters["json"])
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run


@contextmanager
def reporting_startup_errors(words: list[str]) -> Iterator[None]:
    """Report what goes wrong before a command starts, such as an unknown flag, to `--json` too.

    Args:
        words: The command line, without the program's name.
    """
    try:
        yield
    except typer.Exit:
        raise
    except typer.TyperException as error:
        # Typer prints this error itself. It quotes the user's words, which may hold a password.
        error.message = redacted(error.message)
        cause = error.format_message()
        if not cause.endswith((".", "?")):
            cause += "."
        refusal = Refusal("invalid_usage", cause, "Add --help to see the arguments and options.")
        _write_refusal(_find_json_target(words), refusal)
        raise
    except (Exception, KeyboardInterrupt) as error:
        _report_error(error, _find_json_target(words))
        raise typer.Exit(REFUSED) from None


def _report_error(error: BaseException, json_target: str | None) -> None:
    refusal = _as_refusal(error)
    echo(str(refusal), label="Error:", color="red", stderr=True)
    _write_refusal(json_target, refusal)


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


def _checked_json_target(target: str | None, other_arguments: Iterable[object]) -> str | None:
    """Return where the JSON goes, after checking that it may be written there."""
    # Standard output may be redirected to a log file, which must be appended to and not replaced.
    if target in (STANDARD_OUTPUT, "/dev/stdout"):
        return STANDARD_OUTPUT
    if target:
        from olmo_hybrid.checkpoint.storage.result_files import check_result_path

        check_result_path(target, other_arguments)
    return target


def _find_json_target(words: list[str]) -> str | None:
    """Return the value of `--json` in a command line that was not parsed, if it may be written."""
    parts: list[str] = []
    for word in words:
        if word.startswith("--"):
            parts.extend(word.split("=", 1))
        else:
            parts.append(word)
    for index, (flag, value) in enumerate(pairwise(parts)):
        if flag == "--json" and not value.startswith("--"):
            try:
                return _checked_json_target(value, parts[:index] + parts[index + 2 :])
            except Refusal:
                return None
    return None


def _flatten(values: Iterable[object]) -> Iterator[object]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from value
        else:
            yield value


def _write_refusal(target: str | None, refusal: Refusal) -> None:
    if not target:
        return
    # A series that stops early still reports the steps that it finished.
    partial_result = getattr(refusal, "result", None)
    document = partial_result.to_dict() if partial_result else {}
    # If the file cannot be written either, the first error is the one that matters.
    with suppress(Refusal):
        _write_json(target, document | {"passed": False} | refusal.to_dict())


def _write_json(target: str, document: dict[str, Any]) -> None:
    from olmo_hybrid.checkpoint.storage.documents import to_json
    from olmo_hybrid.checkpoint.storage.staging import write_file

    data = to_json({"version": RESULT_VERSION} | document)
    if target == STANDARD_OUTPUT:
        write(data.decode())
    else:
        write_file(target, data)
