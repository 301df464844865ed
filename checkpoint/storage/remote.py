"""A folder behind a URL, read by range requests."""

import copy
import posixpath
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from urllib.parse import SplitResult, unquote, urlsplit

import numpy as np

from olmo_hybrid.checkpoint.errors import Refusal, UnavailableError, shorten
from olmo_hybrid.checkpoint.parallel import interruptible
from olmo_hybrid.checkpoint.retries import RetryDecision, rate_limiter_for, retried
from olmo_hybrid.checkpoint.storage.folders import TAIL_BYTES, Folder, too_large
from olmo_hybrid.checkpoint.storage.locations import ParsedLocation
from olmo_hybrid.checkpoint.storage.spool import Spool
from olmo_hybrid.checkpoint.storage.transport import RequestError, Response, Transport

# More would take a conversion past 300 MB.
PARALLEL_REQUESTS = 12
ATTEMPTS = 7
FIRST_WAIT_SECONDS = 0.2
_SMALL_FILE_BYTES = 64 << 20
_NO_RANGES = "the server ignores range requests. Download the checkpoint and pass its path."
_CODE_ADVICE = {
    "ExpiredToken": "Your credentials have expired. Renew them, or use a profile that can.",
    "InvalidToken": "Check your session token.",
    "InvalidObjectState": "The file is archived. Restore it first.",
    "NoSuchBucket": "Check the bucket's name and the endpoint.",
    "RequestTimeTooSkewed": "Set this machine's clock.",
}


class _Unread(UnavailableError):
    def __init__(self, message: str, failure: RequestError) -> None:
        codes: dict[int | None, str] = {
            401: "access_denied",
            403: "access_denied",
            429: "rate_limited",
        }
        super().__init__(codes.get(failure.status, "network_error"), message)
        self.status = failure.status
        self.may_be_missing_file = failure.may_be_missing_file


class RemoteFolder(Folder):
    def __init__(self, url: str) -> None:
        scheme = url.partition("://")[0].lower()
        try:
            parts = urlsplit(url)
            _ = parts.port  # Raises where a password with a slash was taken for one.
            self._transport = _transport(parts)
        except Refusal:
            raise
        except Exception as error:
            # The error's own text may quote the URL or a key.
            raise Refusal(
                "invalid_location",
                f"Cannot open this {scheme}:// location ({type(error).__name__}). "
                "Check the URL and the cloud credentials in your environment.",
            ) from None
        self._root = str(ParsedLocation(f"{scheme}://{parts.netloc}"))
        path = unquote(parts.path) if scheme.startswith("http") else parts.path
        self._path = posixpath.normpath("/" + path.strip("/"))
        self.versions = {}
        self._spool: Spool | None = None

    def workers(self, nbytes: int, pieces: int = 0) -> int:
        return PARALLEL_REQUESTS

    def __str__(self) -> str:
        return self._root + self._path.rstrip("/")

    def __truediv__(self, name: str) -> "RemoteFolder":
        child = copy.copy(self)
        child._path = posixpath.normpath(posixpath.join(self._path, name))
        child.versions, child._spool = {}, None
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
        except _Unread as failure:
            if failure.status == 416:
                return 0
            if failure.may_be_missing_file:
                return None
            raise

    def read_whole(self, file: str, limit: int) -> bytes:
        data = self._small(file, range(self.piece_bytes), limit)
        size = self.versions[file].size if data else 0
        if size > limit:
            raise too_large(f"{self}/{file}", limit)
        return b"".join((data, self.read(file, len(data), size - len(data)).data))

    def tail(self, file: str) -> bytes:
        size = self.size(file) or 0
        span = range(max(0, size - TAIL_BYTES), size)
        return self._small(file, span, _SMALL_FILE_BYTES)[-TAIL_BYTES:] if size else b""

    def read(self, file: str, offset: int, length: int) -> np.ndarray:
        if not length:
            return np.empty(0, np.uint8)
        spool = self._spool
        if (data := spool.read(file, offset, length) if spool else None) is None:
            data = self._fetch(file, offset, length)
            if spool:
                spool.keep(file, offset, data)
        return data

    def probe(self, file: str, offset: int) -> None:
        self._fetch(file, offset, 1)

    @contextmanager
    def read_once(self, beside: Path) -> Iterator[None]:
        with ExitStack() as stack:
            with suppress(OSError):
                disk = next(filter(Path.is_dir, beside.parents))
                self._spool = Spool(stack.enter_context(TemporaryFile(dir=disk)))
            stack.callback(setattr, self, "_spool", None)
            yield

    def _fetch(self, file: str, offset: int, length: int) -> np.ndarray:
        try:
            answer = self._request(file, range(offset, offset + length), None)
        except _Unread as failure:
            if failure.status == 404:
                raise self.missing(file) from None
            if failure.status == 416 and file in self.versions:
                raise self.changed(file) from None
            if failure.status == 416:
                raise self.truncated(file, offset + length) from None
            raise
        if answer.is_whole and answer.version.size:
            raise UnavailableError("no_range_requests", f"Cannot read {self}/{file}: {_NO_RANGES}")
        if len(answer.data) != length:
            raise self.truncated(file, offset + length)
        return np.frombuffer(answer.data, np.uint8)

    def _small(self, file: str, span: range, limit: int) -> bytes:
        """The span, or the whole file from a server that knows no ranges."""
        try:
            answer = self._request(file, span, limit)
        except _Unread as failure:
            if failure.status == 416:
                return b""
            raise self.missing(file) if failure.status == 404 else failure from None
        if answer.data is None:
            raise too_large(f"{self}/{file}", limit)
        return bytes(answer.data)

    def _request(self, file: str, span: range, whole_up_to: int | None) -> Response:
        def judge(error: Exception) -> RetryDecision:
            assert isinstance(error, RequestError)
            failure = _Unread(f"Cannot read {self}/{file}: {self._advice(error)}", error)
            return RetryDecision(failure, error.is_retryable, error.wait_asked)

        send = partial(self._transport.get, posixpath.join(self._path, file), span, whole_up_to)
        answer = retried(
            lambda: interruptible(send),
            (RequestError,),
            judge,
            ATTEMPTS,
            FIRST_WAIT_SECONDS,
            rate_limiter_for(self._root),
        )
        # A refusal to send a part says nothing of the file, and may not even give its size.
        if answer.data is not None or whole_up_to:
            self.pin(file, answer.version)
        return answer

    def _advice(self, failure: RequestError) -> str:
        if failure.status is None:
            return f"the connection failed {ATTEMPTS} times. Check the address and the network."
        if failure.status in (0, 200):
            return failure.words or _NO_RANGES
        said = f"HTTP {failure.status}"
        if failure.code:
            said += f", {failure.code}"
        if failure.words:
            said += f', "{shorten(failure.words)}"'
        if failure.code in _CODE_ADVICE:
            return f"the server answered {said}. {_CODE_ADVICE[failure.code]}"
        if failure.status in (401, 403) and not failure.is_retryable:
            return f"access denied ({said}). {self._transport.credentials_advice}"
        return f"the server answered {said}. Check the URL, or try again later."


def _transport(url: SplitResult) -> Transport:
    if url.scheme in ("http", "https", "hf"):
        from olmo_hybrid.checkpoint.storage.web import HubFiles, Web

        return (HubFiles if url.scheme == "hf" else Web)(url)
    if url.scheme in ("s3", "r2", "weka", "gs"):
        from olmo_hybrid.checkpoint.storage.buckets import Bucket

        return Bucket(url)
    raise Refusal(
        "invalid_location",
        f"Cannot read {url.scheme}:// locations. "
        "Use a path, https://, hf://, s3://, gs://, r2:// or weka://.",
    )
