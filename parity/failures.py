"""Decide whether an error is the checked model's fault, or the machine's."""

import dis
import errno
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import walk_tb
from types import FrameType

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


class NotSupportedError(ModelRunError):
    """The checked model plainly lacks something, as opposed to crashing by accident."""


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
        message = f"{what}: {shorten(reason, 300).rstrip('.')}{_line_in_users_code(error)}"
        if isinstance(error, NotImplementedError) and _is_raised_in_python(error):
            raise NotSupportedError(message, layer) from None
        raise ModelRunError(message, layer) from None
    except SystemExit as error:
        message = f"{what}: it calls sys.exit{_line_in_users_code(error)}"
        raise ModelRunError(message, layer) from None


def _is_raised_in_python(error: BaseException) -> bool:
    """torch's kernels raise `NotImplementedError` too, for accidents such as a wrong dtype."""
    traceback = error.__traceback__
    assert traceback is not None
    while traceback.tb_next:
        traceback = traceback.tb_next
    return dis.opname[traceback.tb_frame.f_code.co_code[traceback.tb_lasti]] == "RAISE_VARARGS"


def _line_in_users_code(error: BaseException) -> str:
    """Return where in a port's own code an error was raised, or "" if that code was not running."""
    for frame, line in reversed(list(walk_tb(error.__traceback__))):
        if _is_users_code(frame):
            return f" ({Path(frame.f_code.co_filename).name}, line {line})"
    return ""


def _is_users_code(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    if package in sys.stdlib_module_names or package in ("olmo_hybrid", "olmo_hybrid_ref"):
        return False
    return not {"site-packages", "dist-packages"} & set(Path(frame.f_code.co_filename).parts)
