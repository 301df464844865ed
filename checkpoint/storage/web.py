"""Read files from http(s):// and hf:// URLs.

This module uses urllib3, although huggingface_hub uses httpx. httpx needs several times more CPU
for each byte, which would limit the speed of a remote conversion.
"""

import json
import os
import re
import ssl
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3

from olmo_hybrid.checkpoint.errors import exception_chain
from olmo_hybrid.checkpoint.redaction import redact_library_logs
from olmo_hybrid.checkpoint.retries import wait_asked
from olmo_hybrid.checkpoint.storage.folders import Version
from olmo_hybrid.checkpoint.storage.transport import (
    READ_TIMEOUT_SECONDS,
    RequestError,
    Response,
    Transport,
    tls_context,
    untrusted_certificate,
)

_MAX_REDIRECTS = 10
_POOL_SIZE = 64
_MAX_ERROR_BYTES = 4096
_EXPIRED_LINK_STATUSES = (400, 401, 403, 404, 410)
_CONTENT_RANGE = re.compile(r"bytes (?P<first>[0-9]+)-(?P<last>[0-9]+)/(?P<size>[0-9]+)")
_BUCKET = re.compile(r"(/buckets/[^/]+/[^/]+)(/.+)")
# As in huggingface_hub, only these two kinds of ref may have unescaped slashes.
_REVISION = r"refs/pr/[0-9]+|refs/convert/[\w.-]+|[^/]+"
_REPO = re.compile(rf"((?:/datasets)?/[^/]+/[^/@]+)(?:@({_REVISION}))?(/.+)")


def hub_endpoint() -> str:
    """Return the Hub's base URL."""
    return os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")


class Web(Transport):
    """Reads files over HTTP. It remembers where each file redirects to, until that link expires."""

    def __init__(self, url: SplitResult) -> None:
        redact_library_logs()
        self._origin = _origin(url)
        self._query = url.query
        self._auth_headers: dict[str, str] = {}
        is_hub = self._origin == _origin(urlsplit(hub_endpoint()))
        if url.username:
            self._auth_headers = urllib3.make_headers(
                basic_auth=_user_and_password(url), basic_auth_encoding="utf-8"
            )
        elif is_hub:
            from huggingface_hub.utils import build_hf_headers

            self._auth_headers = build_hf_headers()
            self.credentials_advice = "Check the name, or run `hf auth login`."
        self._expects_redirect = is_hub
        self._final_urls: dict[str, str] = {}
        self._lookup_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._pools: dict[str, urllib3.PoolManager] = {}

    def get(self, path: str, span: range, whole_up_to: int | None) -> Response:
        try:
            return self._get(path, span, whole_up_to)
        except (urllib3.exceptions.HTTPError, OSError) as error:
            for cause in exception_chain(error):
                if isinstance(cause, ssl.SSLCertVerificationError):
                    raise untrusted_certificate() from None
            raise RequestError(None) from None

    def _get(self, path: str, span: range, whole_up_to: int | None) -> Response:
        known_url = self._final_urls.get(path) if whole_up_to is None else None
        if known_url:
            try:
                return self._fetch(path, known_url, span, whole_up_to)
            except RequestError as error:
                if error.status not in _EXPIRED_LINK_STATUSES or known_url == self._url(path):
                    raise
        # When several threads need one file, only the first follows the redirects.
        with self._lookup_locks[path]:
            if whole_up_to is not None or self._final_urls.get(path) == known_url:
                return self._fetch(path, self._url(path), span, whole_up_to, is_lookup=True)
        return self._fetch(path, self._final_urls[path], span, whole_up_to)

    def _url(self, path: str) -> str:
        url = self._origin + quote(path, safe="/+@=,")
        return f"{url}?{self._query}" if self._query else url

    def _fetch(
        self, path: str, url: str, span: range, whole_up_to: int | None, *, is_lookup: bool = False
    ) -> Response:
        """Request `url`, follow its redirects, and remember the last URL for `path`."""
        for _ in range(_MAX_REDIRECTS):
            # Credentials go only to the host that the user named.
            is_named_host = _origin(urlsplit(url)) == self._origin
            headers = dict(self._auth_headers) if is_named_host else {}
            # If a request has a range, its redirect may be signed for that range only.
            sends_range = not (is_lookup and is_named_host and self._expects_redirect)
            if sends_range:
                headers["Range"] = f"bytes={span.start}-{span.stop - 1}"
            with self._open(url, headers) as response:
                if location := response.get_redirect_location():
                    url = urljoin(url, location)
                    self._expects_redirect = True
                    if urlsplit(url).scheme not in ("http", "https"):
                        raise RequestError(
                            0, "it redirects to something that is no web address.", "Check the URL."
                        )
                    continue
                if response.status not in (200, 206):
                    raise _request_error(response)
                self._final_urls[path] = url
                is_lookup = False
                result = _read_response(response, span, whole_up_to or 0)
            if sends_range or result.data is not None:
                return result
            # There was no redirect and the whole file is too large, so ask again with a range.
        raise RequestError(0, "it redirects in a loop.", "Check the URL.")

    @contextmanager
    def _open(self, url: str, headers: dict[str, str]) -> Iterator[urllib3.BaseHTTPResponse]:
        response = self._pool(urlsplit(url)).request(
            "GET",
            url,
            headers=headers,
            redirect=False,
            retries=False,
            timeout=READ_TIMEOUT_SECONDS,
            preload_content=False,
            decode_content=False,
        )
        try:
            yield response
        finally:
            # The connection can be reused only if the whole body has been read.
            unread = getattr(response, "length_remaining", None)
            if unread is not None and unread <= _MAX_ERROR_BYTES:
                response.drain_conn()
            else:
                response.close()
            response.release_conn()

    def _pool(self, url: SplitResult) -> urllib3.PoolManager:
        origin = _origin(url)
        if origin not in self._pools:
            self._pools[origin] = self._new_pool(url)
        return self._pools[origin]

    def _new_pool(self, url: SplitResult) -> urllib3.PoolManager:
        tls = self._tls if url.scheme == "https" else None
        proxies = {} if proxy_bypass(url.netloc.rpartition("@")[2]) else getproxies()
        proxy = proxies.get(url.scheme) or proxies.get("all")
        if not proxy:
            return urllib3.PoolManager(maxsize=_POOL_SIZE, ssl_context=tls)
        proxy_url = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        headers = {}
        if proxy_url.username:
            headers = urllib3.make_headers(proxy_basic_auth=_user_and_password(proxy_url))
        return urllib3.ProxyManager(
            _origin(proxy_url), proxy_headers=headers, maxsize=_POOL_SIZE, ssl_context=tls
        )

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return tls_context()


class HubFiles(Web):
    """Reads `hf://buckets/OWNER/NAME/…` from a bucket and `hf://OWNER/NAME[@REV]/…` from a repo."""

    def __init__(self, url: SplitResult) -> None:
        super().__init__(urlsplit(hub_endpoint()))
        self._host_part = url.netloc.rpartition("@")[2]

    def _url(self, path: str) -> str:
        if self._host_part != "models":
            path = f"/{self._host_part}{path}"
        if self._host_part == "buckets":
            if match := _BUCKET.fullmatch(path):
                bucket, file = match.groups()
                return hub_endpoint() + quote(f"{bucket}/resolve{file}")
        elif match := _REPO.fullmatch(path):
            repo, revision, file = match.groups()
            revision = quote(unquote(revision or "main"), safe="")
            return f"{hub_endpoint()}{quote(repo)}/resolve/{revision}{quote(file)}"
        raise RequestError(404)


def _origin(url: SplitResult) -> str:
    return f"{url.scheme}://{url.netloc.rpartition('@')[2].lower()}"


def _user_and_password(url: SplitResult) -> str:
    return f"{unquote(url.username or '')}:{unquote(url.password or '')}"


def _read_response(response: urllib3.BaseHTTPResponse, span: range, whole_up_to: int) -> Response:
    tag = response.headers.get("ETag") or response.headers.get("Last-Modified")
    if response.status == 206:
        return _read_range(response, span, tag)
    size = getattr(response, "length_remaining", None)
    if size is not None and size > whole_up_to:
        return Response(None, Version(size, tag), is_whole=True)
    data = response.read(whole_up_to + 1)
    if size not in (None, len(data)):
        raise RequestError(None)
    fits = len(data) <= whole_up_to
    return Response(data if fits else None, Version(len(data), tag), is_whole=True)


def _read_range(response: urllib3.BaseHTTPResponse, span: range, tag: str | None) -> Response:
    match = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    if not match or int(match["first"]) != span.start or int(match["last"]) >= span.stop:
        raise RequestError(
            0,
            "the server answers with other bytes than were asked for.",
            "Download the checkpoint and pass its path.",
        )
    length = int(match["last"]) + 1 - span.start
    data = response.read(length)
    if len(data) != length:
        raise RequestError(None)
    return Response(data, Version(int(match["size"]), tag))


def _request_error(response: urllib3.BaseHTTPResponse) -> RequestError:
    message = response.headers.get("X-Error-Message", "")
    if not message and "json" in response.headers.get("Content-Type", ""):
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            message = str(json.loads(response.read(_MAX_ERROR_BYTES))["error"])
    return RequestError(
        response.status, message, wait_asked=wait_asked(response.status, response.headers)
    )
