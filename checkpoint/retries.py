"""Try something again, waiting twice as long each time."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from .errors import Refusal
from .parallel import pause

T = TypeVar("T")

_LONGEST_WAIT_SECONDS = 300


class Setback(NamedTuple):
    refusal: Refusal
    """What to raise if this attempt is the last."""
    may_pass: bool = False
    wait_asked: float = 0


def retried(
    action: Callable[[], T],
    errors: tuple[type[Exception], ...],
    judge: Callable[[Exception], Setback],
    attempts: int,
    first_wait: float,
) -> T:
    for attempt in range(attempts):
        try:
            return action()
        except errors as error:
            setback = judge(error)
        if not setback.may_pass or attempt + 1 == attempts:
            break
        pause(min(setback.wait_asked or first_wait * 2**attempt, _LONGEST_WAIT_SECONDS))
    # Raised outside the handler, since a library's error may quote a signed URL.
    raise setback.refusal
