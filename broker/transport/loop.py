"""Runs state machines: one thread for all their connections, and another for their slow work.

paho's own loop uses select(), which fails past descriptor 1023, and costs a thread for each client.
"""

import contextlib
import selectors
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from pocketfed.broker.protocol.machine import Job, Machine
from pocketfed.broker.transport.address import Access
from pocketfed.broker.transport.connection import Connection, log

_TICK_SECONDS = 0.05
_TICK_SECONDS_PER_LINK = 0.001  # A process that hosts hundreds of devices ticks less often.


def run_machines(
    machines: Sequence[tuple[Machine, Access]], *, on_tick: Callable[[], None] = lambda: None
) -> None:
    """Return when every machine has finished. An exception from any, or from `on_tick`, closes them all."""
    with selectors.DefaultSelector() as selector, contextlib.closing(_Worker(selector)) as worker:
        links = {Connection(machine, access, selector) for machine, access in machines}
        try:
            _run_loop(links, selector, worker, on_tick)
        except BaseException as fault:
            for link in links:
                link.close(fault, time.monotonic())
            raise


def _run_loop(
    links: set[Connection], selector: selectors.BaseSelector, worker: "_Worker", on_tick: Callable[[], None]
) -> None:
    def settle(link: Connection) -> None:
        machine = link.machine
        while machine.notices:
            log.info("%s", machine.notices.popleft())
        link.flush(time.monotonic())
        while machine.jobs:
            worker.start(link, machine.jobs.popleft())
        if machine.is_finished:
            links.remove(link)
            link.close(None, time.monotonic())

    next_tick = 0.0
    while links:
        for key, events in selector.select(max(0.0, next_tick - time.monotonic())):
            if key.data in links:
                if events & selectors.EVENT_READ:
                    key.data.read(time.monotonic())
                settle(key.data)
        for link, job, future in worker.finished():
            if link in links:
                job.done(future.result(), time.monotonic())
                settle(link)
        if time.monotonic() >= next_tick:
            for link in list(links):
                link.tick(time.monotonic())
                settle(link)
            on_tick()
            next_tick = time.monotonic() + max(_TICK_SECONDS, _TICK_SECONDS_PER_LINK * len(links))


class _Worker:
    def __init__(self, selector: selectors.BaseSelector) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="pocketfed-work")
        self._finished: deque[tuple[Connection, Job, Future[Any]]] = deque()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_reader.setblocking(False)
        self._wake_writer.setblocking(False)
        selector.register(self._wake_reader, selectors.EVENT_READ)

    def start(self, link: Connection, job: Job) -> None:
        def wake(future: Future[Any]) -> None:
            self._finished.append((link, job, future))
            with contextlib.suppress(BlockingIOError):
                self._wake_writer.send(b"!")

        self._thread.submit(job.run).add_done_callback(wake)

    def finished(self) -> list[tuple[Connection, Job, Future[Any]]]:
        with contextlib.suppress(BlockingIOError):
            self._wake_reader.recv(4096)
        return [self._finished.popleft() for _ in range(len(self._finished))]

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)  # Waits, so that a commit under way is completed.
        self._wake_reader.close()
        self._wake_writer.close()
