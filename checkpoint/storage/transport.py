"""One request for a remote file, whatever protocol carries it."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from olmo_hybrid.checkpoint.storage.folders import Version

READ_TIMEOUT_SECONDS = 60

# AWS's own clients retry these whatever the HTTP status, which for some is 400 or 403.
_RETRYABLE_CODES = (
    "BandwidthLimitExceeded",
    "EC2ThrottledException",
    "LimitExceededException",
    "PriorRequestNotComplete",
    "ProvisionedThroughputExceededException",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestThrottledException",
    "RequestTimeout",
    "RequestTimeoutException",
    "SlowDown",
    "ThrottledException",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
    "TransactionInProgressException",
)


class Response(NamedTuple):
    data: Any
    """A buffer. None where the server offered the whole file, and that was too much."""
    version: Version
    is_whole: bool = False
    """The server ignored the range, or none was asked for."""


class RequestError(Exception):
    """It holds no URL, which might be signed."""

    def __init__(
        self, status: int | None, words: str = "", wait_asked: float = 0, code: str = ""
    ) -> None:
        """`status` is None where no server answered, and 0 where trying again cannot help.

        `code` is an object store's own name for the error, such as ExpiredToken.
        """
        self.status, self.words, self.wait_asked, self.code = status, words, wait_asked, code

    @property
    def is_retryable(self) -> bool:
        if self.status is None or self.code in _RETRYABLE_CODES:
            return True
        return self.status >= 500 or self.status in (408, 429)

    @property
    def may_be_missing_file(self) -> bool:
        # Without the right to list, object stores answer 403 for a file that is not there.
        return self.status in (403, 404) and self.code in ("", "NoSuchKey", "AccessDenied")


class Transport(ABC):
    credentials_advice = "Check your credentials, or sign the URL again."

    @abstractmethod
    def get(self, path: str, span: range, whole_up_to: int | None) -> Response:
        """Some bytes of a file. Past its end there are fewer, or a `RequestError` with status 416.

        With `whole_up_to`, the caller wants the file as it is now, and can use all of it up to
        that size. Without, it goes on reading a file that it has begun.
        """
