"""Serving the report of a trace file while it grows.

The server listens on loopback only. Other users and web pages can reach that, so every path starts
with a random token.
"""

import hmac
import secrets
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from startile.page import render
from startile.runtime.base.errors import ArgumentError, FileError
from startile.runtime.tracing import Trace, snapshot


class Watcher(ThreadingHTTPServer):
    def __init__(self, path: Path, port: int) -> None:
        """Port 0 takes any that is free."""
        self.trace_path, self.root = path, f"/{secrets.token_urlsafe(24)}/"
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise ArgumentError(f"cannot listen on port {port}: {error.strerror}") from None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}{self.root}"

    def version(self) -> str:
        """It changes whenever the file does."""
        status = self.trace_path.stat()
        return f"{status.st_mtime_ns}-{status.st_size}"

    def page(self) -> str:
        version = self.version()
        return render(snapshot(Trace.load(self.trace_path)), version)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A browser that goes away is no error."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: Watcher
    timeout = 60

    def do_GET(self) -> None:
        root = self.server.root
        is_let_in = hmac.compare_digest(self.path[: len(root)].encode(), root.encode())
        answers = {"": (self.server.page, "html"), "version": (self.server.version, "plain")}
        if not is_let_in or (name := self.path[len(root) :]) not in answers:
            return self._send(HTTPStatus.NOT_FOUND, "plain", "Open the address that was printed.")
        make, kind = answers[name]
        try:
            text = make()
        except (FileError, OSError) as error:
            return self._send(HTTPStatus.SERVICE_UNAVAILABLE, "plain", str(error))
        self._send(HTTPStatus.OK, kind, text)

    def log_message(self, *_: Any) -> None:
        """A log would show the token."""

    def _send(self, status: HTTPStatus, kind: str, text: str) -> None:
        body = text.encode(errors="replace")
        self.send_response(status)
        self.send_header("Content-Type", f"text/{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(body)
