"""Try something again: after a wait that doubles, or after the one that a server asks for."""

import logging
import math
import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cache
from typing import NamedTuple, TypeVar

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.parallel import pause

T = TypeVar("T")

LONGEST_WAIT_SECONDS = 2 * 3600
MOST_WAITS_IN_VAIN = 8
_SPENT_QUOTA = re.compile(r"\br\s*=\s*0\s*;\s*t\s*=\s*([0-9]{1,9})")
_log = logging.getLogger("olmo_hybrid")


class RetryDecision(NamedTuple):
    refusal: Refusal
    """What to raise if this attempt is the last."""
    retryable: bool = False
    wait_asked: float = 0


class RateLimiter:
    """Holds back every thread that talks to one server, for as long as that asks."""

    def __init__(self, server: str) -> None:
        self._server, self._lock = server, threading.Lock()
        self._opens = self._next_notice = 0.0
        self.waits_in_vain = 0

    def close(self, seconds: float) -> bool:
        """False if the wait is too long, or waiting has not been helping."""
        with self._lock:
            now = time.monotonic()
            if now >= self._opens:
                self.waits_in_vain, self._next_notice = self.waits_in_vain + 1, now
            if seconds > LONGEST_WAIT_SECONDS or self.waits_in_vain > MOST_WAITS_IN_VAIN:
                self.waits_in_vain = 0
                return False
            self._opens = max(self._opens, now + seconds)
            return True

    def wait(self) -> None:
        while (left := self._opens - (now := time.monotonic())) > 0:
            with self._lock:
                if now >= self._next_notice:
                    self._next_notice = now + (60 if left > 120 else 10)
                    _log.warning(
                        "%s has asked us to wait. Going on in %d s.", self._server, math.ceil(left)
                    )
            pause(min(left, 1))


rate_limiter_for = cache(RateLimiter)
if hasattr(os, "register_at_fork"):
    # A gate's lock may be held by a thread that a forked child does not have.
    os.register_at_fork(after_in_child=rate_limiter_for.cache_clear)


def retried(
    action: Callable[[], T],
    errors: tuple[type[Exception], ...],
    judge: Callable[[Exception], RetryDecision],
    attempts: int,
    first_wait: float,
    gate: RateLimiter,
) -> T:
    """A wait that the server asks for uses up no attempt."""
    failed = 0
    while True:
        gate.wait()
        try:
            result = action()
            gate.waits_in_vain = 0
            return result
        except errors as error:
            setback = judge(error)
        failed += not setback.wait_asked
        if not setback.retryable or failed == attempts:
            break
        if not setback.wait_asked:
            pause(first_wait * 2 ** (failed - 1))
        elif not gate.close(setback.wait_asked):
            break
    # Raised outside the handler, since a library's error may quote a signed URL.
    raise setback.refusal


def wait_asked(status: int, headers: Mapping[str, str]) -> float:
    """The Hub sends `RateLimit` with every answer, so it counts only once its quota is spent."""
    asked = headers.get("Retry-After", "").strip()
    if asked.isascii() and asked.isdecimal():
        return float(asked)
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(asked).timestamp() - time.time())
    spent = _SPENT_QUOTA.search(headers.get("RateLimit", ""))
    return int(spent[1]) + 1 if spent and status == 429 else 0
