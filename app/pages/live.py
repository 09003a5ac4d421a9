"""Serves a run's live page. It shares the coordinator's process, so it does nothing until someone looks."""

import contextlib
import ipaddress
import logging
import math
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from pocketfed.broker.transport.address import listen_address
from pocketfed.core.errors import explained
from pocketfed.extras import require

if TYPE_CHECKING:
    from pocketfed.pages.live_view import LiveView

MOST_CONNECTIONS = 32
_LAST_VIEW_SECONDS = 2.0  # An open page asks every second.

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def live_page(run: Path, address: str) -> Iterator[str]:
    """Serve a read-only page about `run`, which need not exist yet, at HOST:PORT, and yield its URL.

    Port 0 takes a free one.
    """
    host, port = listen_address(address, "the live page's")
    with explained(f"cannot serve the live page at {address}", UnicodeError):
        server = _Server(run, host, port)
    with server:
        if server.hosts is None:
            _log.warning("the live page has no password: anyone who can reach %s can read it", address)
        threading.Thread(target=server.serve_forever, args=(0.2,), name="live page", daemon=True).start()
        try:
            yield server.url
            server.wait_for_last_view()
        finally:
            server.shutdown()


@contextlib.contextmanager
def optional_live_page(run: Path, page: str | None) -> Iterator[str | None]:
    """Serves the page at the address `page`, if there is one, and yields the line that announces it."""
    if page is None:
        yield None
        return
    require("server")
    with live_page(run, page) as url:
        yield f"live page: {url}"


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = sys.platform != "win32"  # There it would share a port that is in use.
    daemon_threads = True
    request_queue_size = MOST_CONNECTIONS

    def __init__(self, run: Path, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        bound, port = self.socket.getsockname()[:2]
        ip = ipaddress.ip_address(bound)
        # A web site can point its own name at loopback, but the browser then sends that name.
        self.hosts = {host, bound, "localhost", "127.0.0.1", "::1"} if ip.is_loopback else None
        shown = "localhost" if ip.is_unspecified else f"[{host}]" if ":" in host else host
        self.url = f"http://{shown}:{port}/"
        self._run = run
        self._view: LiveView | None = None
        self._viewing = threading.Lock()
        self._last_look = -math.inf
        self._connections: set[object] = set()

    def look(self) -> tuple[bytes, str]:
        """Returns the page and its Content-Security-Policy."""
        from pocketfed.pages.live_view import POLICY, LiveView

        with self._viewing:
            self._view = self._view or LiveView(self._run)
            page = self._view.page()
            self._last_look = time.monotonic()
            return page, POLICY

    def wait_for_last_view(self) -> None:
        """Stay until an open page has fetched the final state."""
        with self._viewing:
            if self._view is None or time.monotonic() - self._last_look > _LAST_VIEW_SECONDS:
                return
            self._view.expire()
        time.sleep(_LAST_VIEW_SECONDS)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        self._connections.add(request)
        return len(self._connections) <= MOST_CONNECTIONS

    def close_request(self, request: Any) -> None:
        self._connections.discard(request)
        super().close_request(request)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # The reader has closed the tab.
            super().handle()

    def do_GET(self) -> None:
        if not self._is_for_us():
            self.send_error(HTTPStatus.MISDIRECTED_REQUEST, explain="Open this page as localhost")
        elif self.path.partition("?")[0] != "/":
            self.send_error(HTTPStatus.NOT_FOUND)
        else:
            page, policy = self.server.look()
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "text/html; charset=utf-8")
            self.send_header("Content-Length", str(len(page)))
            self.end_headers(policy)
            if self.command == "GET":
                self.wfile.write(page)

    do_HEAD = do_GET

    def end_headers(self, policy: str = "default-src 'none'") -> None:
        self.send_header("Content-Security-Policy", f"{policy}; frame-ancestors 'none'")
        self.send_header("Cross-Origin-Resource-Policy", "same-origin")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cache-Control", "no-store")
        super().end_headers()

    def version_string(self) -> str:
        return "pocketfed"

    def log_message(self, format: str, *args: Any) -> None:
        """The terminal belongs to the run's progress."""

    def _is_for_us(self) -> bool:
        try:
            host = urlsplit(f"//{self.headers.get('Host', '')}").hostname
        except ValueError:
            return False
        return self.server.hosts is None or host in self.server.hosts
