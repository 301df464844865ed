"""Serves a folder by byte range, with no listing."""

import re
import time
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from tests.servers.base import Server


class FileServer(Server):
    def __init__(self, root, delay=0.0, query="", authorization=None, tls=None):
        self.root, self.delay, self.query, self.authorization = root, delay, query, authorization
        self.honours_ranges = self.gives_etags = True
        self.sent = self.active = self.most_active = 0
        super().__init__(tls)

    def answer(self, request):
        with self.lock:
            self.active += 1
            self.most_active = max(self.most_active, self.active)
        try:
            time.sleep(self.delay)
            self._send(request)
        finally:
            with self.lock:
                self.active -= 1

    def _send(self, request):
        url = urlsplit(request.path)
        path = self.root / unquote(url.path).lstrip("/")
        if url.query != self.query or self.authorization not in (
            None,
            request.headers["Authorization"],
        ):
            return request.reply(403)
        if not path.is_file():
            return request.reply(404)
        size = path.stat().st_size
        start, stop, status = 0, size, 200
        headers = {"ETag": f'"{path.stat().st_mtime_ns}"'} if self.gives_etags else {}
        if self.gives_etags:
            headers["Last-Modified"] = "Thu, 01 Jan 2026 00:00:00 GMT"
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))
        if asked and self.honours_ranges:
            start, stop, status = int(asked[1]), min(size, int(asked[2]) + 1), 206
            if start >= size:
                return request.reply(416)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        request.begin(status, stop - start, headers)
        if request.fault == "cut":
            stop, request.close_connection = (start + stop) // 2, True
        with self.lock:
            self.sent += stop - start
        if stop > start:
            with open(path, "rb") as stream:
                request.connection.sendfile(stream, start, stop - start)


class Resolver(Server):
    """As a Hub bucket: its redirects expire, and hold for one range only if that was asked."""

    def __init__(self, root, prefix="/buckets/lab/runs/resolve"):
        self.prefix, self.storage = prefix, SignedFiles(root)
        super().__init__()

    def answer(self, request):
        if not request.path.startswith(self.prefix):
            return request.reply(404)
        query = urlencode({"key": self.storage.key, "range": request.headers.get("Range", "")})
        path = request.path.removeprefix(self.prefix)
        request.reply(302, headers={"Location": f"{self.storage.url}{path}?{query}"})

    def __exit__(self, *args):
        self.storage.__exit__()
        super().__exit__()


class SignedFiles(FileServer):
    key, expires_after = 0, None

    def answer(self, request):
        request.path, _, query = request.path.partition("?")
        signed = dict(parse_qsl(query))
        if len(self.requests) == self.expires_after:
            self.key += 1
        if int(signed["key"]) != self.key or signed.get("range") not in (
            None,
            request.headers["Range"],
        ):
            return request.reply(403)
        super().answer(request)
