"""A folder at a URL, which is read with range requests."""

import copy
import os
import posixpath
import threading
from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

import numpy as np

from olmo_hybrid.checkpoint.errors import Refusal, UnavailableError, shorten
from olmo_hybrid.checkpoint.parallel import interruptible
from olmo_hybrid.checkpoint.retries import RetryDecision, rate_limiter_for, retried
from olmo_hybrid.checkpoint.storage.folders import TAIL_BYTES, Folder, too_large
from olmo_hybrid.checkpoint.storage.locations import ParsedLocation
from olmo_hybrid.checkpoint.storage.transport import RequestError, Response, Transport

# With more, a conversion would use over 300 MB of memory.
PARALLEL_REQUESTS = 12
ATTEMPTS = 7
FIRST_WAIT_SECONDS = 0.2
_SMALL_FILE_BYTES = 64 << 20
# What to do about each error code of an object store.
_NEXT_STEPS = {
    "ExpiredToken": "Your credentials have expired. Renew them, or use a profile that renews them.",
    "InvalidToken": "Check your session token.",
    "InvalidObjectState": "The file is archived. Restore it first.",
    "NoSuchBucket": "Check the bucket's name and the endpoint.",
    "RequestTimeTooSkewed": "Set this machine's clock.",
}


class _ReadError(UnavailableError):
    """A request failed for good. Callers turn some statuses into more specific errors."""

    def __init__(self, code: str, cause: str, next_step: str, error: RequestError) -> None:
        super().__init__(code, cause, next_step)
        self.status = error.status
        self.may_be_missing_file = error.may_be_missing_file


class _CachedRange(NamedTuple):
    start: int
    stop: int
    cache_offset: int


class _DiskCache:
    """Keeps downloaded bytes in one temporary file. It has no name, so it never stays behind."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._descriptor = stream.fileno()
        self._size = 0
        self._lock = threading.Lock()
        self._ranges: dict[str, list[_CachedRange]] = defaultdict(list)

    def keep(self, file: str, offset: int, data: np.ndarray) -> None:
        """Store bytes of a remote file."""
        with self._lock:
            cache_offset = self._size
            self._size += data.size
        # If the disk is full, the bytes are simply downloaded again.
        with suppress(OSError):
            if os.pwrite(self._descriptor, data.data, cache_offset) == data.size:
                cached = _CachedRange(offset, offset + data.size, cache_offset)
                with self._lock:
                    insort(self._ranges[file], cached)

    def read(self, file: str, offset: int, length: int) -> np.ndarray | None:
        """Return bytes of a remote file, or None unless all of them are stored."""
        data = np.empty(length, np.uint8)
        filled = 0
        while filled < length:
            position = offset + filled
            cached = self._range_at(file, position)
            if cached is None:
                return None
            target = data.data[filled : cached.stop - offset]
            cache_offset = cached.cache_offset + position - cached.start
            if os.preadv(self._descriptor, [target], cache_offset) != len(target):
                return None
            filled += len(target)
        return data

    def _range_at(self, file: str, position: int) -> _CachedRange | None:
        with self._lock:
            ranges = self._ranges[file]
            index = bisect_right(ranges, position, key=lambda cached: cached.start)
            # Ranges overlap only at the two ends of an archive, so a few candidates are enough.
            candidates = ranges[max(0, index - 4) : index]
        longest = max(candidates, key=lambda cached: cached.stop, default=None)
        return longest if longest and longest.stop > position else None


class RemoteFolder(Folder):
    """A folder on a web server, on the Hub or in a bucket. Failed requests are retried."""

    def __init__(self, url: str) -> None:
        scheme = url.partition("://")[0].lower()
        try:
            parts = urlsplit(url)
            _ = parts.port  # This raises if part of a password was parsed as the port.
            self._transport = _transport(parts)
        except Refusal:
            raise
        except Exception as error:
            # The error's own text may quote the URL or a key.
            raise Refusal(
                "invalid_location",
                f"Cannot open this {scheme}:// location ({type(error).__name__}).",
                "Check the URL and the cloud credentials in your environment.",
            ) from None
        self._root = str(ParsedLocation(f"{scheme}://{parts.netloc}"))
        path = unquote(parts.path) if scheme.startswith("http") else parts.path
        self._path = posixpath.normpath("/" + path.strip("/"))
        self.versions = {}
        self._cache: _DiskCache | None = None

    def workers(self, nbytes: int, pieces: int = 0) -> int:
        return PARALLEL_REQUESTS

    def __str__(self) -> str:
        return self._root + self._path.rstrip("/")

    def __truediv__(self, name: str) -> "RemoteFolder":
        child = copy.copy(self)
        child._path = posixpath.normpath(posixpath.join(self._path, name))
        child.versions = {}
        child._cache = None
        return child

    @property
    def parent(self) -> "RemoteFolder":
        return self / ".."

    @property
    def name(self) -> str:
        return posixpath.basename(self._path)

    def size(self, file: str) -> int | None:
        try:
            # Signed URLs often allow GET alone, so ask for one byte rather than sending HEAD.
            return self._request(file, range(1), _SMALL_FILE_BYTES).version.size
        except _ReadError as error:
            if error.status == 416:
                return 0
            if error.may_be_missing_file:
                return None
            raise

    def read_whole(self, file: str, limit: int) -> bytes:
        data = self._read_small_file(file, range(self.piece_bytes), limit)
        size = self.versions[file].size if data else 0
        if size > limit:
            raise too_large(f"{self}/{file}", limit)
        return b"".join((data, self.read(file, len(data), size - len(data)).data))

    def tail(self, file: str) -> bytes:
        size = self.size(file) or 0
        span = range(max(0, size - TAIL_BYTES), size)
        return self._read_small_file(file, span, _SMALL_FILE_BYTES)[-TAIL_BYTES:] if size else b""

    def read(self, file: str, offset: int, length: int) -> np.ndarray:
        if not length:
            return np.empty(0, np.uint8)
        cache = self._cache
        data = cache.read(file, offset, length) if cache else None
        if data is None:
            data = self._fetch(file, offset, length)
            if cache:
                cache.keep(file, offset, data)
        return data

    def probe(self, file: str, offset: int) -> None:
        self._fetch(file, offset, 1)

    @contextmanager
    def read_once(self, beside: Path) -> Iterator[None]:
        with ExitStack() as stack:
            with suppress(OSError):
                disk = next(filter(Path.is_dir, beside.parents))
                self._cache = _DiskCache(stack.enter_context(TemporaryFile(dir=disk)))
            try:
                yield
            finally:
                self._cache = None

    def _fetch(self, file: str, offset: int, length: int) -> np.ndarray:
        try:
            response = self._request(file, range(offset, offset + length), None)
        except _ReadError as error:
            if error.status == 404:
                raise self.missing(file) from None
            if error.status == 416 and file in self.versions:
                raise self.changed(file) from None
            if error.status == 416:
                raise self.truncated(file, offset + length) from None
            raise
        if response.is_whole and response.version.size:
            raise self._read_error(file, RequestError(200))
        if len(response.data) != length:
            raise self.truncated(file, offset + length)
        return np.frombuffer(response.data, np.uint8)

    def _read_small_file(self, file: str, span: range, limit: int) -> bytes:
        """Return the span, or the whole file if the server ignores range requests."""
        try:
            response = self._request(file, span, limit)
        except _ReadError as error:
            if error.status == 416:
                return b""
            if error.status == 404:
                raise self.missing(file) from None
            raise
        if response.data is None:
            raise too_large(f"{self}/{file}", limit)
        return bytes(response.data)

    def _request(self, file: str, span: range, whole_up_to: int | None) -> Response:
        def decide(error: Exception) -> RetryDecision:
            assert isinstance(error, RequestError)
            refusal = self._read_error(file, error)
            return RetryDecision(refusal, error.is_retryable, error.wait_asked)

        send = partial(self._transport.get, posixpath.join(self._path, file), span, whole_up_to)
        response = retried(
            lambda: interruptible(send),
            (RequestError,),
            decide,
            ATTEMPTS,
            FIRST_WAIT_SECONDS,
            rate_limiter_for(self._root),
        )
        # If the server ignored a range that we need, the response may not have the true size.
        if response.data is not None or whole_up_to:
            self.record_version(file, response.version)
        return response

    def _read_error(self, file: str, error: RequestError) -> _ReadError:
        code = "network_error"
        if error.status is None:
            reason = f"the connection failed {ATTEMPTS} times."
            next_step = "Check the address and the network."
        elif error.status == 0:
            code = error.code or code
            reason = error.message
            next_step = error.next_step
        elif error.status == 200:
            code = "no_range_requests"
            reason = "the server ignores range requests."
            next_step = "Download the checkpoint and pass its path."
        elif error.status in (401, 403) and not error.is_retryable:
            code = "access_denied"
            reason = f"access denied ({_describe_status(error)})."
            next_step = _NEXT_STEPS.get(error.code, self._transport.credentials_advice)
        else:
            if error.status == 429:
                code = "rate_limited"
            reason = f"the server answered {_describe_status(error)}."
            next_step = _NEXT_STEPS.get(error.code, "Check the URL, or try again later.")
        return _ReadError(code, f"Cannot read {self}/{file}: {reason}", next_step, error)


def _describe_status(error: RequestError) -> str:
    text = f"HTTP {error.status}"
    if error.code:
        text += f", {error.code}"
    if error.message:
        text += f', "{shorten(error.message)}"'
    return text


def _transport(url: SplitResult) -> Transport:
    if url.scheme in ("http", "https", "hf"):
        from olmo_hybrid.checkpoint.storage.web import HubFiles, Web

        return HubFiles(url) if url.scheme == "hf" else Web(url)
    if url.scheme in ("s3", "r2", "weka", "gs"):
        from olmo_hybrid.checkpoint.storage.buckets import Bucket

        return Bucket(url)
    raise Refusal(
        "invalid_location",
        f"Cannot read {url.scheme}:// locations.",
        "Use a path, https://, hf://, s3://, gs://, r2:// or weka://.",
    )
