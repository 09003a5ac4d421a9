"""Serves a run's live page and its /metrics. They share the coordinator's process, and cost nothing unasked.

A hidden or paused tab does not poll, and the server goes when the command ends. So each page keeps one
request open, `/?end`, whose answer is the final page. The browser stores that even for a frozen tab.
"""

import contextlib
import ipaddress
import logging
import socket
import socketserver
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.hosts import listen_address
from pocketfed.extras import require

if TYPE_CHECKING:
    from pocketfed.pages.live_view import Ending, LiveView

MOST_CONNECTIONS = 32
MOST_WAITING_TABS = (
    4  # From one address. A browser opens six connections to a server, and needs some to poll.
)
_LAST_VIEW_SECONDS = 2.0  # The longest wait for the final page to be sent.
_NOTHING_ALLOWED = "default-src 'none'"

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
        except BaseException as fault:
            server.end("failed" if isinstance(fault, Exception) else "stopped")
            raise
        else:
            server.end("finished")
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


@dataclass(eq=False)
class _Tab:
    """A page that waits for the end of the run."""

    address: str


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
        self._waiting: list[_Tab] = []
        self._ending: Ending | None = None
        self._changed = threading.Condition()
        self._connections: set[object] = set()

    @contextlib.contextmanager
    def view(self) -> Iterator["LiveView"]:
        """The one view of the run, for one thread at a time."""
        from pocketfed.pages.live_view import LiveView

        with self._viewing:
            self._view = self._view or LiveView(self._run)
            if self._ending is not None:
                self._view.end(self._ending)
            yield self._view

    @contextlib.contextmanager
    def waiting_for_end(self, address: str) -> Iterator[bool]:
        """Waits, and yields whether the run has ended. If not, a newer tab has taken this one's place."""
        tab = _Tab(address)
        with self._changed:
            self._waiting.append(tab)
            neighbours = [each for each in self._waiting if each.address == address]
            if len(neighbours) > MOST_WAITING_TABS:
                self._waiting.remove(neighbours[0])
            del self._waiting[: -MOST_CONNECTIONS // 2]
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._ending or tab not in self._waiting)
        try:
            yield self._ending is not None
        finally:
            with self._changed:
                self._waiting = [each for each in self._waiting if each is not tab]
                self._changed.notify_all()

    def end(self, ending: "Ending") -> None:
        """Sends the final page to the tabs that wait for it."""
        self._ending = ending
        if self._waiting:
            with self.view() as view:
                view.page()  # A long history takes a while to read, which must not count against sending.
        with self._changed:
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._waiting, _LAST_VIEW_SECONDS)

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
        path, _, query = self.path.partition("?")
        if not self._is_for_us():
            self.send_error(HTTPStatus.MISDIRECTED_REQUEST, explain="Open this page as localhost")
        elif path == "/metrics":
            self._send_metrics()
        elif path != "/":
            self.send_error(HTTPStatus.NOT_FOUND)
        elif query == "end" and self.command == "GET":
            self._send_final_page()
        else:
            with self.server.view() as view:
                page = view.page()
            self._send(page, "text/html; charset=utf-8", view.policy)

    do_HEAD = do_GET

    def _send_metrics(self) -> None:
        from pocketfed.pages.prometheus import CONTENT_TYPE

        try:
            with self.server.view() as view:
                text = view.metrics()
        except (PocketfedError, OSError):
            self.send_error(
                HTTPStatus.SERVICE_UNAVAILABLE, explain="The run cannot be read; the page says why"
            )
        else:
            self._send(text, CONTENT_TYPE)

    def _send_final_page(self) -> None:
        self.send_response(HTTPStatus.OK)  # At once, since browsers give up on headers after some minutes.
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.end_headers()
        with self.server.waiting_for_end(self.client_address[0]) as has_ended:
            page = b"later"
            if has_ended:
                with self.server.view() as view:
                    page = view.page()
            self.wfile.write(page)

    def _send(self, body: bytes, content_type: str, policy: str = _NOTHING_ALLOWED) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers(policy)
        if self.command == "GET":
            self.wfile.write(body)

    def end_headers(self, policy: str = _NOTHING_ALLOWED) -> None:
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
