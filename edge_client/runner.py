"""Running a device: its data, its state folder, a broker, and its owner's permission to train."""

import atexit
import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

from pocketfed.broker.protocol.topics import Topics
from pocketfed.broker.transport.address import Access
from pocketfed.broker.transport.loop import run_machines
from pocketfed.core.names import checked_name
from pocketfed.edge_client.device import Device
from pocketfed.edge_client.plans import PlanCache
from pocketfed.edge_client.state import DeviceState, ModelWriter
from pocketfed.edge_client.worker import LocalWorker

POLL_SECONDS = 5.0
_COMMAND_SECONDS = 30.0

log = logging.getLogger("pocketfed")


def run_device(
    device: str,
    data: Path,
    access: Access,
    state: DeviceState,
    *,
    threads: int,
    may_train: Callable[[], bool],
    secure_cohort: int | None,
) -> None:
    """Takes part in a fleet until its run is finished."""
    writer = ModelWriter(state)
    worker = LocalWorker(
        device=checked_name(device, "device id"),
        data=data,
        plans=PlanCache(state, threads=threads),
        writer=writer,
        may_train=may_train,
        secure_cohort=secure_cohort,
    )
    try:
        run_machines([(Device(worker, topics=Topics(access.fleet), device=device), access)])
    finally:
        writer.flush_or_warn()


def run_rehearsed_devices(data: Mapping[str, Path], access: Access, state: DeviceState) -> None:
    """A device for each id, each with its own connection. They share a runtime, and keep no model."""
    topics, plans = Topics(access.fleet), PlanCache(state)
    workers = {device: LocalWorker(device=device, data=path, plans=plans) for device, path in data.items()}
    run_machines(
        [(Device(worker, topics=topics, device=device), access) for device, worker in workers.items()]
    )


class Permission:
    """Whether the owner allows training now, for instance only while the device is charging.

    It asks on a thread of its own, so that a slow hook delays no heartbeat. A hook that fails means no.
    """

    def __init__(self, hook: Callable[[], bool] | None, *, interval: float = POLL_SECONDS) -> None:
        self._hook, self._interval = hook, interval
        self._is_granted = hook is None
        self._last_fault: str | None = None
        self._closing = threading.Event()

    def __enter__(self) -> Self:
        if self._hook is not None:
            self._ask(self._hook)
            threading.Thread(target=self._keep_asking, args=[self._hook], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()

    def is_granted(self) -> bool:
        return self._is_granted

    def _keep_asking(self, hook: Callable[[], bool]) -> None:
        while not self._closing.wait(self._interval):
            self._ask(hook)

    def _ask(self, hook: Callable[[], bool]) -> None:
        try:
            self._is_granted = bool(hook())
        except Exception as fault:
            self._is_granted = False
            if self._last_fault != str(fault):
                self._last_fault = str(fault)
                log.warning("not training, because the check for permission failed: %s", fault)


def command_hook(command: str) -> Callable[[], bool]:
    """The owner's own shell command, which allows training by exiting with status 0."""

    def hook() -> bool:
        quiet = subprocess.DEVNULL
        shell = subprocess.Popen(command, shell=True, stdin=quiet, stdout=quiet, start_new_session=True)
        end = atexit.register(lambda: _end_with_children(shell))  # The device may end while this waits.
        try:
            status = shell.wait(_COMMAND_SECONDS)
        finally:
            end()
            atexit.unregister(end)
        if status in (126, 127):
            raise OSError(f"the shell cannot run {command!r}")
        return status == 0

    return hook


def _end_with_children(shell: subprocess.Popen[bytes]) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(shell.pid, signal.SIGKILL)
    elif shell.poll() is None:
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(shell.pid)], capture_output=True)
    with contextlib.suppress(subprocess.TimeoutExpired):  # One run through sudo is not ours to end.
        shell.wait(1)
