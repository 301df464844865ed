"""Folders behind http(s)://, s3:// and gs:// URLs, read by range requests through obstore."""

import base64
import copy
import os
import posixpath
import re
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import numpy as np
from obstore import exceptions
from obstore.store import GCSStore, HTTPStore, S3Store

from ..errors import Refusal, Unable
from ..parallel import interruptible
from ..retries import Setback, retried
from .folders import Folder, Version
from .places import Place

PARALLEL_REQUESTS = 16
ATTEMPTS = 7
FIRST_WAIT_SECONDS = 0.2
# obstore retries failed requests but not every body that breaks off, so one loop here does both.
_NO_RETRIES: Any = {"max_retries": 0}
_CLIENT: Any = {"timeout": timedelta(minutes=10), "read_timeout": timedelta(seconds=60)}
_DENIED = (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError)


class _Failure(Unable):
    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message)
        self.status = status


class RemoteFolder(Folder):
    def __init__(self, url: str) -> None:
        scheme = url.partition("://")[0].lower()
        if scheme not in _STORES:
            raise Refusal(
                f"Cannot read {scheme}:// locations. Use a path, https://, s3:// or gs://."
            )
        try:
            parts = urlsplit(url)
            _ = parts.port  # Raises where a password with a slash was taken for one.
            self._store = _STORES[scheme](parts)
        except Exception as error:
            # The error's own text may quote the URL or a key.
            raise Refusal(
                f"Cannot open this {scheme}:// location ({type(error).__name__}). "
                "Check the URL and the cloud credentials in your environment."
            ) from None
        self._root = str(Place(f"{scheme}://{parts.netloc}"))
        path = unquote(parts.path) if scheme.startswith("http") else parts.path
        self._path = posixpath.normpath("/" + path.strip("/"))
        self.versions = {}

    def workers(self, nbytes: int) -> int:
        return PARALLEL_REQUESTS

    def __str__(self) -> str:
        return self._root + self._path.rstrip("/")

    def __truediv__(self, name: str) -> "RemoteFolder":
        child = copy.copy(self)
        child._path = posixpath.normpath(posixpath.join(self._path, name))
        child.versions = {}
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
            return self._request(file, 0, 1)[1]
        except _Failure as failure:
            if failure.status == 416:
                return 0
            # Without the right to list, object stores answer 403 for a file that is not there.
            if failure.status in (403, 404):
                return None
            raise

    def read(self, file: str, offset: int, length: int) -> np.ndarray:
        try:
            data, _ = self._request(file, offset, length)
        except _Failure as failure:
            if failure.status == 404:
                raise self.missing(file) from None
            if failure.status == 416 and file in self.versions:
                raise self.changed(file) from None
            if failure.status == 416:
                raise self.truncated(file, offset + length) from None
            raise
        if len(data) != length:
            raise self.truncated(file, offset + length)
        return np.frombuffer(data, np.uint8)

    def _request(self, file: str, offset: int, length: int) -> tuple[Any, int]:
        """The bytes, and the size of the whole file."""
        key = posixpath.join(self._path, file).lstrip("/")

        def send() -> tuple[Any, Any]:
            answer = self._store.get(key, options={"range": (offset, offset + length)})
            return answer.meta, answer.bytes()

        def judge(error: Exception) -> Setback:
            status = _status(error)
            failure = _Failure(f"Cannot read {self}/{file}: {_advice(status)}", status)
            return Setback(failure, status is None or status >= 500 or status in (408, 429))

        errors = (exceptions.BaseError, OSError, ValueError)
        meta, data = retried(
            lambda: interruptible(send), errors, judge, ATTEMPTS, FIRST_WAIT_SECONDS
        )
        self.pin(file, _version(meta))
        return data, meta["size"]


def _version(meta: Any) -> Version:
    # Without a Last-Modified header, obstore gives the start of the epoch.
    mark = meta["e_tag"] or meta["last_modified"].timestamp()
    return Version(meta["size"], str(mark) if mark else None)


def _status(error: Exception) -> int | None:
    if isinstance(error, FileNotFoundError | exceptions.NotFoundError):
        return 404
    if isinstance(error, _DENIED):
        return 403 if isinstance(error, exceptions.PermissionDeniedError) else 401
    text = str(error)
    if re.search("RangeNotSupported|NotPartial", text):
        return 200
    if "BareRedirect" in text:
        return 301
    found = re.search(r"status(?: code)?: (\d{3})", text)
    return int(found[1]) if found else None


def _advice(status: int | None) -> str:
    if status is None:
        return f"the connection failed {ATTEMPTS} times. Check the address and the network."
    if status == 200:
        return "the server ignores range requests. Download the checkpoint and pass its path."
    if status == 301:
        return "the bucket is in another region. Set AWS_REGION."
    if status in (401, 403):
        return f"access denied (HTTP {status}). Check your credentials, or sign the URL again."
    return f"the server answered HTTP {status}. Check the URL, or try again later."


def _http_store(url: SplitResult) -> HTTPStore:
    client = {**_CLIENT, "allow_http": url.scheme == "http"}
    if url.username:
        login = f"{unquote(url.username)}:{unquote(url.password or '')}".encode()
        client["default_headers"] = {"Authorization": f"Basic {base64.b64encode(login).decode()}"}
    root = SplitResult(url.scheme, url.netloc.rpartition("@")[2], "/", url.query, "")
    options: Any = {"client_options": client, "retry_config": _NO_RETRIES}
    return HTTPStore(root.geturl(), **options)


def _s3_store(url: SplitResult) -> S3Store:
    # An http:// endpoint can only come from the user's own AWS_ENDPOINT_URL.
    options: Any = {"client_options": {**_CLIENT, "allow_http": True}, "retry_config": _NO_RETRIES}
    if "AWS_ACCESS_KEY_ID" not in os.environ:
        # Profiles, single sign-on and instance roles are boto3's to resolve.
        import boto3  # type: ignore[import-untyped]
        from obstore.auth.boto3 import Boto3CredentialProvider

        session = boto3.Session()
        if session.get_credentials() is None:
            options["skip_signature"] = True
        else:
            options["credential_provider"] = Boto3CredentialProvider(session)
    return S3Store(url.netloc.rpartition("@")[2], **options)


def _gcs_store(url: SplitResult) -> GCSStore:
    options: Any = {"client_options": {**_CLIENT, "allow_http": True}, "retry_config": _NO_RETRIES}
    if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
        # Google's own clients honour this variable, and obstore does not.
        options |= {"base_url": emulator.rstrip("/"), "skip_signature": True}
    elif not _has_google_credentials():
        options["skip_signature"] = True
    return GCSStore(url.netloc.rpartition("@")[2], **options)


def _has_google_credentials() -> bool:
    """Without any, obstore would wait on a metadata server that only Google's machines have."""
    machine = Path("/sys/class/dmi/id/product_name")
    return (
        any(name.startswith(("GOOGLE_APPLICATION_", "GOOGLE_SERVICE_")) for name in os.environ)
        or Path("~/.config/gcloud/application_default_credentials.json").expanduser().is_file()
        or (machine.is_file() and machine.read_text().startswith("Google"))
    )


_STORES: dict[str, Callable[[SplitResult], Any]] = {
    "http": _http_store,
    "https": _http_store,
    "s3": _s3_store,
    "gs": _gcs_store,
}
