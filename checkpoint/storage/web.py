"""Files behind http(s):// and hf:// URLs. A redirect is followed once, and kept until it fails."""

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
from olmo_hybrid.checkpoint.storage import certificates
from olmo_hybrid.checkpoint.storage.folders import Version
from olmo_hybrid.checkpoint.storage.transport import (
    READ_TIMEOUT_SECONDS,
    RequestError,
    Response,
    Transport,
)

_MAX_REDIRECTS = 10
_POOL_SIZE = 64
_MAX_ERROR_BYTES = 4096
_EXPIRED = (400, 401, 403, 404, 410)
_CONTENT_RANGE = re.compile(r"bytes ([0-9]+)-([0-9]+)/([0-9]+)")
_BUCKET = re.compile(r"(/buckets/[^/]+/[^/]+)(/.+)")
# As in huggingface_hub, only these two kinds of ref may have unescaped slashes.
_REVISION = r"refs/pr/[0-9]+|refs/convert/[\w.-]+|[^/]+"
_REPO = re.compile(rf"((?:/datasets)?/[^/]+/[^/@]+)(?:@({_REVISION}))?(/.+)")


def hub_endpoint() -> str:
    return os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")


class Web(Transport):
    def __init__(self, url: SplitResult) -> None:
        redact_library_logs()
        self._origin, self._query = _origin(url), url.query
        self._login: dict[str, str] = {}
        self._is_hub = self._origin == _origin(urlsplit(hub_endpoint()))
        if url.username:
            self._login = urllib3.make_headers(basic_auth=_user(url), basic_auth_encoding="utf-8")
        elif self._is_hub:
            from huggingface_hub.utils import build_hf_headers

            self._login = build_hf_headers()
            self.credentials_advice = "Check the name, or run `hf auth login`."
        self._redirects = self._is_hub
        self._targets: dict[str, str] = {}
        self._resolving: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._pools: dict[str, urllib3.PoolManager] = {}

    def get(self, path: str, span: range, whole_up_to: int | None) -> Response:
        try:
            target = self._targets.get(path) if whole_up_to is None else None
            if target:
                try:
                    return self._fetch(path, target, span, whole_up_to)
                except RequestError as failure:
                    if failure.status not in _EXPIRED or target == self._url(path):
                        raise
            # Of the threads that want one file, one asks where it is.
            with self._resolving[path]:
                if whole_up_to is not None or self._targets.get(path) == target:
                    return self._fetch(path, self._url(path), span, whole_up_to, asking=True)
            return self._fetch(path, self._targets[path], span, whole_up_to)
        except (urllib3.exceptions.HTTPError, OSError) as error:
            if any(
                isinstance(cause, ssl.SSLCertVerificationError) for cause in exception_chain(error)
            ):
                raise RequestError(0, certificates.ADVICE) from None
            raise RequestError(None) from None

    def _url(self, path: str) -> str:
        return self._origin + quote(path, safe="/+@=,") + f"?{self._query}" * bool(self._query)

    def _fetch(
        self, path: str, url: str, span: range, whole_up_to: int | None, *, asking: bool = False
    ) -> Response:
        for _ in range(_MAX_REDIRECTS):
            is_own = _origin(urlsplit(url)) == self._origin
            headers = dict(self._login) if is_own else {}
            # A signature for a request with a range may hold for that range alone.
            ranged = not (asking and is_own and self._redirects)
            if ranged:
                headers["Range"] = f"bytes={span.start}-{span.stop - 1}"
            with self._opened(url, headers) as response:
                if location := response.get_redirect_location():
                    url, self._redirects = urljoin(url, location), True
                    if urlsplit(url).scheme not in ("http", "https"):
                        raise RequestError(0, "it redirects to something that is no web address.")
                    continue
                if response.status not in (200, 206):
                    raise _failure(response)
                self._targets[path], asking = url, False
                answer = _answer(response, span, whole_up_to or 0)
            if ranged or answer.data is not None:
                return answer
        raise RequestError(0, "it redirects in a loop. Check the URL.")

    @contextmanager
    def _opened(self, url: str, headers: dict[str, str]) -> Iterator[urllib3.BaseHTTPResponse]:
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
            # The connection can serve again only once its body has been read.
            left = getattr(response, "length_remaining", None)
            if left is not None and left <= _MAX_ERROR_BYTES:
                response.drain_conn()
            else:
                response.close()
            response.release_conn()

    def _pool(self, url: SplitResult) -> urllib3.PoolManager:
        if (origin := _origin(url)) not in self._pools:
            tls = self._tls if url.scheme == "https" else None
            proxies = {} if proxy_bypass(url.netloc.rpartition("@")[2]) else getproxies()
            if proxy := proxies.get(url.scheme) or proxies.get("all"):
                parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
                login = urllib3.make_headers(proxy_basic_auth=parts.username and _user(parts))
                self._pools[origin] = urllib3.ProxyManager(
                    _origin(parts), proxy_headers=login, maxsize=_POOL_SIZE, ssl_context=tls
                )
            else:
                self._pools[origin] = urllib3.PoolManager(maxsize=_POOL_SIZE, ssl_context=tls)
        return self._pools[origin]

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return certificates.tls_context()


class HubFiles(Web):
    """`hf://buckets/OWNER/NAME/…`, and `hf://OWNER/NAME[@REVISION]/…` for a repo."""

    def __init__(self, url: SplitResult) -> None:
        super().__init__(urlsplit(hub_endpoint()))
        self._first = url.netloc.rpartition("@")[2]

    def _url(self, path: str) -> str:
        path = f"/{self._first}{path}".removeprefix("/models" * (self._first == "models"))
        if self._first == "buckets" and (found := _BUCKET.fullmatch(path)):
            return hub_endpoint() + quote(f"{found[1]}/resolve{found[2]}")
        if self._first != "buckets" and (found := _REPO.fullmatch(path)):
            revision = quote(unquote(found[2] or "main"), safe="")
            return f"{hub_endpoint()}{quote(found[1])}/resolve/{revision}{quote(found[3])}"
        raise RequestError(404)


def _origin(url: SplitResult) -> str:
    return f"{url.scheme}://{url.netloc.rpartition('@')[2].lower()}"


def _user(url: SplitResult) -> str:
    return f"{unquote(url.username or '')}:{unquote(url.password or '')}"


def _answer(response: urllib3.BaseHTTPResponse, span: range, whole_up_to: int) -> Response:
    headers = response.headers
    mark = headers.get("ETag") or headers.get("Last-Modified")
    if response.status == 206:
        found = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
        if not found or int(found[1]) != span.start or int(found[2]) >= span.stop:
            raise RequestError(0, "the server answers with other bytes than were asked for.")
        data = response.read(length := int(found[2]) + 1 - span.start)
        if len(data) != length:
            raise RequestError(None)
        return Response(data, Version(int(found[3]), mark))
    size = getattr(response, "length_remaining", None)
    if size is not None and size > whole_up_to:
        return Response(None, Version(size, mark), is_whole=True)
    data = response.read(whole_up_to + 1)
    if size not in (None, len(data)):
        raise RequestError(None)
    return Response(data if len(data) <= whole_up_to else None, Version(len(data), mark), True)


def _failure(response: urllib3.BaseHTTPResponse) -> RequestError:
    words = response.headers.get("X-Error-Message", "")
    if not words and "json" in response.headers.get("Content-Type", ""):
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            words = str(json.loads(response.read(_MAX_ERROR_BYTES))["error"])
    return RequestError(response.status, words, wait_asked(response.status, response.headers))
