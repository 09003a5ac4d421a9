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
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pocketfed.broker.protocol.topics import Topics
from pocketfed.broker.transport.address import Access
from pocketfed.broker.transport.loop import run_machines
from pocketfed.core.errors import PocketfedError
from pocketfed.core.names import checked_name
from pocketfed.edge_client.device import Device
from pocketfed.edge_client.personalizer import Personalizer
from pocketfed.edge_client.plans import PlanCache
from pocketfed.edge_client.state import DeviceState, ModelWriter, default_state
from pocketfed.edge_client.worker import LocalWorker
from pocketfed.inputs.local import LocalData

POLL_SECONDS = 5.0
_COMMAND_SECONDS = 30.0

log = logging.getLogger("pocketfed")


@dataclass(frozen=True)
class DeviceOptions:
    """What a device's owner has chosen; `pocketfed.device` explains each."""

    id: str
    access: Access
    state: DeviceState
    threads: int = 1
    when: Callable[[], bool] | None = None
    secure_cohort: int | None = None
    forever: bool = False
    personalize: bool = False

    @classmethod
    def of(cls, access: Access, id: str | None, state: str | Path | None, **options: Any) -> "DeviceOptions":
        """Checks them, and takes the id and the state folder from `access` where they are not given."""
        if (name := access.id if id is None else id) is None:
            raise PocketfedError("give the device an id, with --id ID or a device's join file")
        folder = default_state(access) if state is None else Path(state)
        chosen = cls(checked_name(name, "device id"), access, DeviceState(folder), **options)
        if chosen.threads < 1:
            raise PocketfedError(f"threads must be 1 or more, not {chosen.threads}")
        return chosen


def run_device(
    options: DeviceOptions,
    data: Path | None,
    *,
    on_release: Callable[[int], None] = lambda round_number: None,
    on_adapted: Callable[[], None] = lambda: None,
    on_tick: Callable[[], None] = lambda: None,
) -> None:
    """Takes part in a fleet until its run is finished, or for ever. An exception from `on_tick` ends it."""
    if options.personalize and data is None:
        raise PocketfedError("--personalize adapts the model to this device's data, so it needs --data")
    writer, local = ModelWriter(options.state), None if data is None else LocalData(data)
    personalizer: Personalizer | None = None

    def released(round_number: int) -> None:
        if personalizer is not None:
            personalizer.wake()
        on_release(round_number)

    with Permission(options.when) as permission:
        worker = LocalWorker(
            device=options.id,
            data=local,
            plans=PlanCache(options.state, threads=options.threads),
            writer=writer,
            may_train=permission.is_granted,
            secure_cohort=options.secure_cohort,
            on_release=released,
        )
        if options.personalize and local is not None:
            personalizer = Personalizer(
                options.state,
                local,
                worker.busy,
                device=options.id,
                threads=options.threads,
                may_train=permission.is_granted,
                on_change=on_adapted,
            )
        else:
            options.state.drop_personal()
        topics = Topics(options.access.fleet)
        machine = Device(worker, topics=topics, device=options.id, forever=options.forever)
        with personalizer or contextlib.nullcontext():
            try:
                run_machines([(machine, options.access)], on_tick=on_tick)
            finally:
                writer.flush_or_warn()


def run_rehearsed_devices(data: Mapping[str, Path], access: Access, state: DeviceState) -> None:
    """A device for each id, each with its own connection. They share a runtime, and keep no model."""
    topics, plans = Topics(access.fleet), PlanCache(state)
    workers = {
        device: LocalWorker(device=device, data=LocalData(path), plans=plans) for device, path in data.items()
    }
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
