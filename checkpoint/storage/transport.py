"""One request for a remote file, whatever protocol carries it."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from .folders import Version

READ_TIMEOUT_SECONDS = 60


class Answer(NamedTuple):
    data: Any
    """A buffer. None where the server offered the whole file, and that was too much."""
    version: Version
    is_whole: bool = False
    """The server ignored the range, or none was asked for."""


class Failure(Exception):
    """It holds no URL, which might be signed."""

    def __init__(self, status: int | None, words: str = "", wait_asked: float = 0) -> None:
        """`status` is None where no server answered, and 0 where trying again cannot help."""
        self.status, self.words, self.wait_asked = status, words, wait_asked


class Transport(ABC):
    credentials_advice = "Check your credentials, or sign the URL again."

    @abstractmethod
    def get(self, path: str, span: range, whole_up_to: int | None) -> Answer:
        """Some bytes of a file. Past its end there are fewer, or a `Failure` with status 416.

        With `whole_up_to`, the caller wants the file as it is now, and can use all of it up to
        that size. Without, it goes on reading a file that it has begun.
        """
