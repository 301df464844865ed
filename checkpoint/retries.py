"""Retry a request after a wait that doubles each time, or that the server asks for."""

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
MAX_FAILED_WAITS = 8
_SPENT_QUOTA = re.compile(r"\br\s*=\s*0\s*;\s*t\s*=\s*([0-9]{1,9})")
_log = logging.getLogger("olmo_hybrid")


class RetryDecision(NamedTuple):
    """What to do about one failed attempt."""

    refusal: Refusal
    """The error to raise if this attempt is the last."""
    retryable: bool = False
    wait_asked: float = 0
    """The seconds that the server asked us to wait, or 0."""


class RateLimiter:
    """Pauses all threads that use one server, for as long as the server asks."""

    def __init__(self, server: str) -> None:
        self._server = server
        self._lock = threading.Lock()
        self._resume_time = 0.0
        self._next_warning_time = 0.0
        self.failed_waits = 0
        """The number of waits since the last request that succeeded."""

    def close(self, seconds: float) -> bool:
        """Block requests for `seconds`. Return False if that is too long, or waits do not help."""
        with self._lock:
            now = time.monotonic()
            if now >= self._resume_time:
                self.failed_waits += 1
                self._next_warning_time = now
            if seconds > LONGEST_WAIT_SECONDS or self.failed_waits > MAX_FAILED_WAITS:
                self.failed_waits = 0
                return False
            self._resume_time = max(self._resume_time, now + seconds)
            return True

    def wait(self) -> None:
        """Return once requests are allowed. Until then, log the remaining time now and then."""
        while True:
            now = time.monotonic()
            remaining = self._resume_time - now
            if remaining <= 0:
                return
            with self._lock:
                if now >= self._next_warning_time:
                    self._next_warning_time = now + (60 if remaining > 120 else 10)
                    _log.warning(
                        "%s has asked us to wait. Going on in %d s.",
                        self._server,
                        math.ceil(remaining),
                    )
            pause(min(remaining, 1))


rate_limiter_for = cache(RateLimiter)
if hasattr(os, "register_at_fork"):
    # A limiter's lock may be held by a thread that a forked child does not have.
    os.register_at_fork(after_in_child=rate_limiter_for.cache_clear)


def retried(
    action: Callable[[], T],
    errors: tuple[type[Exception], ...],
    decide: Callable[[Exception], RetryDecision],
    attempts: int,
    first_wait: float,
    limiter: RateLimiter,
) -> T:
    """Call `action` until it succeeds, and return its result.

    Args:
        action: The request.
        errors: The exceptions that count as a failed attempt. Others are raised at once.
        decide: Says whether to retry after an exception, and which error to raise otherwise.
        attempts: The limit on attempts. A wait that the server asks for does not use one.
        first_wait: The seconds to wait after the first failure. Each later wait is twice as long.
        limiter: The rate limiter of the server.
    """
    failures = 0
    while True:
        limiter.wait()
        try:
            result = action()
            limiter.failed_waits = 0
            return result
        except errors as error:
            decision = decide(error)
        if not decision.retryable:
            break
        if decision.wait_asked:
            if not limiter.close(decision.wait_asked):
                break
        else:
            failures += 1
            if failures == attempts:
                break
            pause(first_wait * 2 ** (failures - 1))
    # This is outside the `except` block, because the library's error may quote a signed URL.
    raise decision.refusal


def wait_asked(status: int, headers: Mapping[str, str]) -> float:
    """Return the seconds that a response's headers ask us to wait, or 0."""
    retry_after = headers.get("Retry-After", "").strip()
    if retry_after.isascii() and retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    # The Hub sends `RateLimit` with every response. It matters only when the quota is spent.
    spent = _SPENT_QUOTA.search(headers.get("RateLimit", ""))
    if spent and status == 429:
        return int(spent[1]) + 1
    return 0
