"""Tell an export that cannot run from a machine that cannot run it."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import extract_tb

from olmo_hybrid.checkpoint.errors import Refusal, UnavailableError, exception_chain, shorten

# torch, safetensors and tokenizers report these as plain errors, with only their words to go by.
_NO_MEMORY = re.compile(
    r"(can't|cannot|unable to|failed to) (allocate|mmap|map segment)|out of memory|bad_alloc"
    r"|not enough memory|can't start new thread",
    re.IGNORECASE,
)
_SYSTEM_ERRORS = (errno.EACCES, errno.EIO, errno.EMFILE, errno.ENFILE, errno.ESTALE)


class ModelRunError(Exception):
    """The export cannot be loaded, or run to its end."""

    def __init__(self, message: str, layer: int | None = None) -> None:
        super().__init__(message)
        self.layer = layer


def lacks_memory(words: str) -> bool:
    return bool(_NO_MEMORY.search(words)) or words.startswith("MemoryError")


def out_of_memory() -> UnavailableError:
    return UnavailableError(
        "There is not enough memory to finish, so there is no verdict. "
        "Free some, or run on a shorter input."
    )


@contextmanager
def errors_blame_machine() -> Iterator[None]:
    """Raise an interrupt or a lack of resources as such, whatever a library has wrapped it in."""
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
                raise UnavailableError(f"{shorten(cause)}. Mend that and run again.") from None
        raise


@contextmanager
def errors_blame_model(what: str, layer: int | None = None) -> Iterator[None]:
    """Any error that is not the machine's is the export's, as a user would meet it too."""
    try:
        with errors_blame_machine():
            yield
    except (ModelRunError, UnavailableError):
        raise
    except Exception as error:
        said = error if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"
        # transformers runs a folder's code from a copy in this package.
        own = [f for f in extract_tb(error.__traceback__) if "transformers_modules" in f.filename]
        where = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
        raise ModelRunError(f"{what}: {shorten(said, 300).rstrip('.')}{where}", layer) from None
