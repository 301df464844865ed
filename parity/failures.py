"""Decide whether an error is the checked model's fault, or the machine's."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import extract_tb

from olmo_hybrid.checkpoint.errors import Refusal, UnavailableError, exception_chain, shorten

# torch, safetensors and tokenizers report these as plain errors, which only their text identifies.
_NO_MEMORY = re.compile(
    r"(can't|cannot|unable to|failed to) (allocate|mmap|map segment)|out of memory|bad_alloc"
    r"|not enough memory|can't start new thread",
    re.IGNORECASE,
)
_SYSTEM_ERRORS = (errno.EACCES, errno.EIO, errno.EMFILE, errno.ENFILE, errno.ESTALE)


class ModelRunError(Exception):
    """The checked model cannot be loaded, or cannot run to its end."""

    def __init__(self, message: str, layer: int | None = None) -> None:
        super().__init__(message)
        self.layer = layer


class ModelCodeError(ModelRunError):
    """A call of the checked model ends in an ordinary exception, which its caller could catch."""


def lacks_memory(message: str) -> bool:
    """Return whether another library's error message says that memory ran out."""
    return bool(_NO_MEMORY.search(message)) or message.startswith("MemoryError")


def out_of_memory() -> UnavailableError:
    """Return the error to raise when memory runs out."""
    return UnavailableError(
        "out_of_memory",
        "There is not enough memory to finish, so there is no verdict.",
        "Free some, or run on a shorter input.",
    )


@contextmanager
def errors_blame_machine() -> Iterator[None]:
    """Raise an interrupt or a lack of resources as itself, even if a library has wrapped it."""
    try:
        yield
    except (Refusal, ModelRunError):
        raise
    except Exception as error:
        for cause in exception_chain(error):
            if isinstance(cause, KeyboardInterrupt | UnavailableError):
                raise cause from None
            if isinstance(cause, MemoryError) or lacks_memory(str(cause)):
                raise out_of_memory() from None
            if isinstance(cause, OSError) and cause.errno in _SYSTEM_ERRORS:
                raise UnavailableError(
                    "system_error", f"{shorten(cause)}.", "Fix that and run again."
                ) from None
        raise


@contextmanager
def errors_blame_model(what: str, layer: int | None = None) -> Iterator[None]:
    """Turn any error that is not the machine's into a `ModelRunError` that starts with `what`.

    A user of the model would meet the same error, so it is a reason to fail.
    """
    try:
        with errors_blame_machine():
            yield
    except (ModelRunError, UnavailableError):
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"
        message = f"{what}: {shorten(reason, 300).rstrip('.')}{_line_in_remote_code(error)}"
        raise ModelCodeError(message, layer) from None
    except SystemExit as error:
        message = f"{what}: it calls sys.exit{_line_in_remote_code(error)}"
        raise ModelRunError(message, layer) from None


def _line_in_remote_code(error: BaseException) -> str:
    """Return where in a port's own code an error was raised, or "" if that code was not running."""
    for frame in reversed(extract_tb(error.__traceback__)):
        # transformers runs a folder's code from a copy in this package.
        if "transformers_modules" in frame.filename:
            return f" ({Path(frame.filename).name}, line {frame.lineno})"
    return ""
