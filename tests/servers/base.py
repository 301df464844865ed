"""An HTTP server on loopback that logs its requests and can be told to fail."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        self.server.logins.add(self.headers["Authorization"])
        self.fault = self.server.next_fault(f"{self.command} {self.path}")
        if self.fault == "drop":
            self.close_connection = True
        elif self.fault == "stall":
            self.server.released.wait()
            self.close_connection = True
        elif isinstance(self.fault, tuple):
            self.body()
            status, words, *headers = self.fault
            headers = {"Content-Type": "application/json", **dict(*headers)}
            self.reply(status, json.dumps({"error": words}).encode(), headers)
        elif isinstance(self.fault, int):
            self.body()
            self.reply(self.fault, b"<html>no</html>", {"Retry-After": 0})
        else:
            self.server.answer(self)

    do_HEAD = do_POST = do_PUT = do_GET

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def begin(self, status, length, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": length, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def reply(self, status, data=b"", headers=None):
        self.begin(status, len(data), headers)
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        scheme = "https" if tls else "http"
        self.url = f"{scheme}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.lock = threading.RLock()
        self.released = threading.Event()
        self.requests, self.faults, self.logins = [], [], set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def fail(self, pattern, *faults):
        """Answer the next matching requests with these faults, one each.

        A fault is a status, a tuple of a status, a message and optional headers, 'drop', 'stall',
        or a word that a subclass knows.
        """
        self.faults += [(pattern, fault) for fault in faults]

    def next_fault(self, request):
        with self.lock:
            for entry in self.faults:
                if re.search(entry[0], request):
                    self.faults.remove(entry)
                    return entry[1]
        return None

    def handle_error(self, request, client_address):
        pass  # Clients hang up on purpose.

    def __exit__(self, *args):
        self.released.set()
        self.shutdown()
        self.server_close()
