"""Runs a state machine in a browser's worker, which has neither sockets nor threads.

The page owns the WebSocket, and puts what arrives into memory that it shares with the worker. Jobs run on the
worker's only thread. A timer's signal interrupts them to serve the connection, as the network thread would,
so heartbeats go on and a task can be called off.
"""

import contextlib
import logging
import selectors
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any

from paho.mqtt import client as mqtt

from pocketfed.broker.protocol.machine import Job, Machine
from pocketfed.broker.transport.address import Access
from pocketfed.broker.transport.connection import Connection

_INTERRUPT_SECONDS = 0.1

log = logging.getLogger("pocketfed")


class _PipeSocket:
    """As much of a non-blocking socket as paho uses, over a pipe from page/worker.js."""

    def __init__(self, pipe: Any) -> None:
        self._pipe, self._received = pipe, bytearray()

    def is_readable(self) -> bool:
        return bool(self._received) or bool(self._pipe.isReadable())

    def recv(self, size: int) -> bytes:
        if not self._received:
            if not self._pipe.isReadable():
                raise BlockingIOError
            self._received += self._pipe.read().to_bytes()  # Nothing, once it is closed.
        piece = bytes(self._received[:size])
        del self._received[:size]
        return piece

    def send(self, content: bytes) -> int:
        self._pipe.send(bytes(content))
        return len(content)

    def close(self) -> None:
        self._pipe.close()

    def setblocking(self, *_: object) -> None: ...

    def setsockopt(self, *_: object) -> None: ...


class _NoSelector(selectors.SelectSelector):
    """The page says when there is something to read, and always takes what is sent."""

    def register(self, *_: Any, **__: Any) -> Any: ...

    def modify(self, *_: Any, **__: Any) -> Any: ...

    def unregister(self, *_: Any, **__: Any) -> Any: ...


class BrowserLoop:
    """`host` is the object from page/worker.js. A fault ends the machine, and is kept as `fault`."""

    def __init__(self, machine: Machine, access: Access, host: Any) -> None:
        class Client(mqtt.Client):
            def _create_socket_connection(_) -> Any:
                self._socket = _PipeSocket(host.connect())
                return self._socket

        self.machine, self.is_closed = machine, False
        self.fault: Exception | None = None
        self._finished: tuple[Job, object] | None = None
        self._socket: _PipeSocket | None = None
        self._connection = Connection(machine, access, _NoSelector(), client_type=Client)

    def serve(self) -> None:
        """Reads what has come, lets time pass, and sends what is due."""
        if self.is_closed:
            return
        with self._closing_on_fault():
            connection = self._connection
            while connection.is_open and self._socket is not None and self._socket.is_readable():
                connection.read(time.monotonic())
            connection.tick(time.monotonic())
            connection.flush(time.monotonic())
        while self.machine.notices:
            log.info("%s", self.machine.notices.popleft())

    def run_job(self) -> bool:
        """Runs the next job, if there is one. `serve` may interrupt this."""
        if self.is_closed or not self.machine.jobs:
            return False
        job = self.machine.jobs.popleft()
        with self._closing_on_fault():
            self._finished = job, job.run()
        return True

    def finish_job(self) -> None:
        """Gives the machine the job's result. Nothing may interrupt this."""
        finished, self._finished = self._finished, None
        if finished is not None and not self.is_closed:
            with self._closing_on_fault():
                finished[0].done(finished[1], time.monotonic())
                self._connection.flush(time.monotonic())

    def reconnect_soon(self) -> None:
        self._connection.forget_failures()

    def close(self, fault: Exception | None = None) -> None:
        if not self.is_closed:
            self.is_closed, self.fault = True, fault
            self._connection.close(fault, time.monotonic())

    @contextlib.contextmanager
    def _closing_on_fault(self) -> Iterator[None]:
        try:
            yield
        except Exception as fault:
            self.close(fault)


@contextlib.contextmanager
def interrupted_by(serve: Callable[[], None], host: Any) -> Iterator[None]:
    """Calls `serve` several times a second, between two bytecodes of whatever is running."""
    is_running = True

    def handle(*_: object) -> None:
        if is_running:
            serve()
            host.signalAfter(_INTERRUPT_SECONDS, int(signal.SIGALRM))

    signal.signal(signal.SIGALRM, handle)
    host.signalAfter(_INTERRUPT_SECONDS, int(signal.SIGALRM))
    try:
        yield
    finally:
        is_running = False
        host.signalAfter(0, 0)
