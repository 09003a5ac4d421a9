"""Asking a device's owner whether it may train now, for instance only while charging and idle."""

import atexit
import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Self

POLL_SECONDS = 5.0
_COMMAND_SECONDS = 30.0

log = logging.getLogger("pocketfed")


class Permission:
    """Asks on a thread of its own, so that a slow hook delays no heartbeat. A hook that fails means no."""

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
