"""The errors that bad input raises, and helpers to word them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from olmo_hybrid.checkpoint.redaction import redacted

SEE_SUPPORTED_MODELS = "Run `olmo-hybrid docs support` to see which models can be converted."


class Refusal(Exception):
    """Bad input, or work that cannot be done correctly. `str` gives the whole message.

    Attributes:
        code: A stable name for the kind of problem, such as `not_found`. Programs use this.
        cause: What is wrong, in full sentences.
        next_step: What the user can do about it, in full sentences.
    """

    def __init__(self, code: str, cause: str, next_step: str) -> None:
        self.code = code
        self.cause = redacted(cause)
        self.next_step = redacted(next_step)
        super().__init__(self.code, self.cause, self.next_step)

    def __str__(self) -> str:
        separator = "\n" if "\n" in self.cause else " "
        return f"{self.cause}{separator}{self.next_step}".strip()

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle would call the class with `args`, but a subclass may take other arguments.
        return type(self).__new__, (type(self), *self.args), vars(self)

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
        error = error.__cause__ if error.__suppress_context__ else error.__context__


def join_names(names: Iterable[str], most: int = 6) -> str:
    """Join names for a message. After the first `most`, the others are only counted."""
    all_names = list(names)
    text = ", ".join(all_names[:most])
    if len(all_names) > most:
        text += f" and {len(all_names) - most} more"
    return text


def format_layers(layers: Iterable[int]) -> str:
    """Write layer indices as 'layers 0-2, 4'."""
    indices = sorted(set(layers))
    groups: list[list[int]] = []
    for index in indices:
        if groups and groups[-1][-1] == index - 1:
            groups[-1].append(index)
        else:
            groups.append([index])
    ranges = [str(group[0]) if len(group) == 1 else f"{group[0]}-{group[-1]}" for group in groups]
    noun = "layer" if len(indices) == 1 else "layers"
    return f"{noun} {', '.join(ranges)}"


def shorten(value: object, most: int = 200) -> str:
    """Return text from a file or a server as one redacted line of at most `most` characters."""
    text = redacted(" ".join(str(value).split()))
    return text if len(text) <= most else text[: most - 3] + "..."
