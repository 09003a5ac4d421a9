"""A web server for phones: it serves a fixed set of files, and pipes WebSockets to one broker.

It parses nothing that it pipes, and has no login of its own: a page logs in to the broker as any device does.
"""

import asyncio
import contextlib
import dataclasses
import logging
import socket
import ssl
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from tornado import httpserver, iostream, netutil, web, websocket

from pocketfed.broker.transport.address import Access, parse_url, tls_context
from pocketfed.core.errors import explained
from pocketfed.core.hosts import is_loopback

MAX_CONNECTIONS = 400  # A pipe takes two file descriptors, of which many systems allow 1,024.
MAX_FRAME_BYTES = 2**17
_PIECE_BYTES = 2**16
_CONNECT_SECONDS, _IDLE_SECONDS, _STALL_SECONDS = 10, 15, 120

_POLICY = (
    "default-src 'none'; script-src 'self' 'wasm-unsafe-eval'; worker-src 'self'; connect-src 'self'; "
    "style-src 'self'; img-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    # These two let the page share memory with its worker.
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Embedder-Policy": "require-corp",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # Browsers keep each file, and ask only whether it has changed.
}

log = logging.getLogger("pocketfed")


@dataclass(frozen=True)
class WebFile:
    media_type: str
    gzipped: bytes
    etag: str


@contextlib.contextmanager
def running_gateway(
    files: Mapping[str, WebFile],
    broker: Access,
    host: str,
    port: int,
    *,
    tls: ssl.SSLContext | None = None,
    url: str | None = None,
) -> Iterator[int]:
    """Serves on a thread of its own, and yields its port. `url` is where phones find it, if not here."""
    pipe = _Broker(broker)
    with explained(f"cannot listen on {host}:{port}", UnicodeError):
        sockets = netutil.bind_sockets(port, host)
    site = _Site(url, is_local=tls is None)
    loop, stopping = asyncio.new_event_loop(), asyncio.Event()

    async def serve() -> None:
        routes: Any = [("/mqtt", _Pipe, {"broker": pipe}), ("/(.*)", _Files, {"files": files})]
        application = web.Application(
            routes, site=site, websocket_max_message_size=MAX_FRAME_BYTES, log_function=lambda _: None
        )
        server = _Server(
            application,
            ssl_options=tls,
            max_buffer_size=2 * MAX_FRAME_BYTES,
            max_header_size=2**14,
            max_body_size=0,
            idle_connection_timeout=_IDLE_SECONDS,
        )
        server.add_sockets(sockets)
        await stopping.wait()
        server.stop()
        for stream in server.streams:
            stream.close()
        await server.close_all_connections()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(serve())

    logging.getLogger("tornado.general").setLevel(logging.ERROR)  # It warns of each stranger's bad request.
    thread = threading.Thread(target=run, name="gateway", daemon=True)
    thread.start()
    try:
        yield sockets[0].getsockname()[1]
    finally:
        loop.call_soon_threadsafe(stopping.set)
        thread.join()


@dataclass(frozen=True)
class _Site:
    url: str | None
    is_local: bool

    def has_host(self, host: str) -> bool:
        """Without TLS, any site could point a name of its own at this machine, and so pass for the page."""
        known = self.url and urlsplit(self.url).hostname
        return not self.is_local or is_loopback(host.strip("[]")) or host.strip("[]") == known


class _Broker:
    """The one place that pipes lead to."""

    def __init__(self, access: Access) -> None:
        self._endpoint, self._last_fault = parse_url(access.broker), ""
        # A join file's client certificate would log every visitor in as its owner.
        anonymous = dataclasses.replace(access, certificate_file=None, key_file=None)
        self._tls = tls_context(anonymous) if self._endpoint.tls else None

    async def connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter] | None:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                streams = await asyncio.open_connection(
                    self._endpoint.host, self._endpoint.port, ssl=self._tls
                )
        except OSError as fault:
            cause = str(fault) or "it does not answer"
            if isinstance(fault, ssl.SSLCertVerificationError):
                cause = "its certificate is not trusted; give one of its join files with --join"
            if cause != self._last_fault:
                log.warning("cannot reach the broker at %s: %s", self._endpoint, cause)
            self._last_fault = cause
            return None
        self._last_fault = ""
        return streams


class _Server(httpserver.HTTPServer):
    streams: tuple[iostream.IOStream, ...] = ()

    def handle_stream(self, stream: iostream.IOStream, address: tuple[Any, ...]) -> None:
        self.streams = tuple(each for each in self.streams if not each.closed())
        if len(self.streams) >= MAX_CONNECTIONS:
            stream.close()
            return
        self.streams += (stream,)
        stream.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        super().handle_stream(stream, address)


class _Handler(web.RequestHandler):
    def set_default_headers(self) -> None:
        self.clear_header("Server")
        for name, value in _HEADERS.items():
            self.set_header(name, value)

    def prepare(self) -> None:
        if not self.settings["site"].has_host(self.request.host_name):
            raise web.HTTPError(403)


class _Files(_Handler):
    def initialize(self, files: Mapping[str, WebFile]) -> None:
        self._files = files

    async def get(self, name: str) -> None:
        if (file := self._files.get(name or "index.html")) is None:
            raise web.HTTPError(404)
        self.set_header("Etag", f'"{file.etag}"')
        if self.check_etag_header():
            self.set_status(304)
            return
        self.set_header("Content-Type", file.media_type)
        self.set_header("Content-Encoding", "gzip")
        self.set_header("Content-Length", len(file.gzipped))
        try:
            for start in range(0, len(file.gzipped), _PIECE_BYTES):
                self.write(file.gzipped[start : start + _PIECE_BYTES])
                await asyncio.wait_for(self.flush(), _STALL_SECONDS)
        except (iostream.StreamClosedError, TimeoutError):
            self.detach().close()


class _Pipe(_Handler, websocket.WebSocketHandler):
    """Each direction waits until its last piece is sent, so a slow reader slows the writer down."""

    _writer: asyncio.StreamWriter | None = None

    def initialize(self, broker: _Broker) -> None:
        self._broker = broker

    def prepare(self) -> None:
        super().prepare()
        # Tornado's own check lets in a request with no origin, or with one that differs only in its scheme.
        if not self.check_origin(self.request.headers.get("Origin", "")):
            raise web.HTTPError(403)

    def check_origin(self, origin: str) -> bool:
        return origin in (f"{self.request.protocol}://{self.request.host}", self.settings["site"].url)

    async def open(self, *_: str, **__: str) -> None:
        if (streams := await self._broker.connect()) is None:
            self.close()
            return
        reader, self._writer = streams
        self._forwarding = asyncio.create_task(self._forward(reader, self._writer))

    async def _forward(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        seconds: float | None = _IDLE_SECONDS  # For a login. After that, the broker drops silent clients.
        try:
            with contextlib.suppress(OSError, websocket.WebSocketClosedError):
                while piece := await asyncio.wait_for(reader.read(_PIECE_BYTES), seconds):
                    await asyncio.wait_for(self.write_message(piece, binary=True), _STALL_SECONDS)
                    seconds = None
        finally:
            writer.close()
            self.close()

    async def on_message(self, message: str | bytes) -> None:
        if self._writer is None or self._writer.is_closing() or isinstance(message, str):
            self.close()
            return
        with contextlib.suppress(OSError):  # `_forward` sees the end too, and closes the pipe.
            self._writer.write(message)
            await self._writer.drain()

    def on_close(self) -> None:
        if self._writer is not None:
            self._writer.close()
