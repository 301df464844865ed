"""The exception that bad input raises, its kinds, and helpers to word it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby

from .storage.places import redacted


class Refusal(Exception):
    """Bad input, or work that cannot be done right. The message names the cause and next step."""

    def __init__(self, message: str) -> None:
        super().__init__(redacted(message))


class Unable(Refusal):
    """The machine or the network failed, which says nothing about what the files hold."""


class Occupied(Refusal):
    """The output folder holds something that may not be replaced."""


class Fatal(Refusal):
    """No other checkpoint would fare better: an option is wrong, or access is denied."""


class Unsupported(Refusal):
    """The checkpoint may be sound, but its model is of a kind that cannot be converted."""

    def __init__(self, *reasons: str) -> None:
        lines = ["This model cannot be converted:", *(f"  {reason}" for reason in reasons)]
        super().__init__("\n".join([*lines, "See docs/support.md for what converts."]))
        self.reasons = list(reasons)


@contextmanager
def fatal() -> Iterator[None]:
    """For reading what an option names."""
    try:
        yield
    except Unsupported:
        raise
    except Refusal as refusal:
        raise Fatal(str(refusal)) from None


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error, and those that it was raised from or during."""
    while error:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def listed(names: Iterable[str], most: int = 6) -> str:
    """Join names for a message, cutting a long list short."""
    every = list(names)
    rest = f" and {len(every) - most} more" if len(every) > most else ""
    return ", ".join(every[:most]) + rest


def layer_list(layers: Iterable[int]) -> str:
    """Write layer indices as 'layers 0-2, 4'."""
    indices = sorted(set(layers))
    runs = [
        [index for _, index in run]
        for _, run in groupby(enumerate(indices), key=lambda pair: pair[1] - pair[0])
    ]
    text = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"layer {text}" if len(indices) == 1 else f"layers {text}"


def brief(value: object, most: int = 200) -> str:
    """Quote outside text on one line of bounded length."""
    text = redacted(" ".join(str(value).split()))
    return text if len(text) <= most else text[: most - 3] + "..."
