"""The errors that bad input raises, and helpers to word them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

from olmo_hybrid.checkpoint.redaction import redacted


class Refusal(Exception):
    """Bad input, or work that cannot be done correctly. `str` gives the whole message.

    Attributes:
        code: A stable name for the kind of problem, such as `missing_file`. Programs use this.
        cause: What is wrong, in full sentences.
        next_step: What the user can do about it, in full sentences.
    """

    def __init__(self, code: str, cause: str = "", next_step: str = "") -> None:
        if not cause:  # TEMPORARY: a raise that has only a message.
            code, cause = "unknown", code
        self.code = code
        self.cause = redacted(cause)
        self.next_step = redacted(next_step)
        super().__init__(self.code, self.cause, self.next_step)

    def __str__(self) -> str:
        separator = "\n" if "\n" in self.cause else " "
        return f"{self.cause}{separator}{self.next_step}".strip()

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that `--json` reports."""
        return {
            "error": str(self),
            "code": self.code,
            "cause": self.cause,
            "next_step": self.next_step,
        }


class UnavailableError(Refusal):
    """The machine or the network failed. This says nothing about what the files hold."""


class OutputExistsError(Refusal):
    """The output folder holds something that may not be replaced."""


class FatalError(Refusal):
    """Every other checkpoint would fail too: an option is wrong, or access is denied."""


class UnsupportedModelError(Refusal):
    """The checkpoint may be intact, but its architecture cannot be converted."""

    def __init__(self, *reasons: str) -> None:
        lines = ["This model cannot be converted:", *(f"  {reason}" for reason in reasons)]
        super().__init__("unsupported_model", "\n".join(lines), SEE_SUPPORTED_MODELS)
        self.reasons = list(reasons)
        self.args = reasons


SEE_SUPPORTED_MODELS = "Run `olmo-hybrid docs support` to see which models can be converted."


@contextmanager
def errors_are_fatal() -> Iterator[None]:
    """Turn a refusal into a `FatalError`. Use it while reading a file that an option names."""
    try:
        yield
    except UnsupportedModelError:
        raise
    except Refusal as refusal:
        raise FatalError(refusal.code, refusal.cause, refusal.next_step) from None


def exception_chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, and then those that it was raised from or during."""
    while error:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def join_names(names: Iterable[str], most: int = 6) -> str:
    """Join names for a message, cutting a long list short."""
    every = list(names)
    rest = f" and {len(every) - most} more" if len(every) > most else ""
    return ", ".join(every[:most]) + rest


def format_layers(layers: Iterable[int]) -> str:
    """Write layer indices as 'layers 0-2, 4'."""
    indices = sorted(set(layers))
    runs = [
        [index for _, index in run]
        for _, run in groupby(enumerate(indices), key=lambda pair: pair[1] - pair[0])
    ]
    text = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"layer {text}" if len(indices) == 1 else f"layers {text}"


def shorten(value: object, most: int = 200) -> str:
    """Quote outside text on one line of bounded length."""
    text = redacted(" ".join(str(value).split()))
    return text if len(text) <= most else text[: most - 3] + "..."
