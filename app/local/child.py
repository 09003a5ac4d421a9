"""The child process of a rehearsal. It runs the broker or some devices, as its first line of input says."""

import asyncio
import json
import logging
import os
import sys
import threading
from pathlib import Path
from typing import Any

from pocketfed.core.errors import PocketfedError, reporting_shortages


def _run_broker() -> None:
    from pocketfed.broker.setup.embedded import serve_forever

    asyncio.run(serve_forever())


def _run_devices(job: dict[str, Any]) -> None:
    from pocketfed.broker.transport.address import Access
    from pocketfed.edge_client.runner import run_rehearsed_devices
    from pocketfed.edge_client.state import DeviceState

    data = {device: Path(path) for device, path in job["data"].items()}
    run_rehearsed_devices(data, Access(**job["access"]), DeviceState(Path(job["state"])))


def _end_with_parent() -> None:
    """The pipe is moved off standard input: on Windows, a read that waits there hangs NumPy's import."""
    pipe = os.dup(0)
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)

    def wait() -> None:
        while os.read(pipe, 1):
            pass
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()


def main() -> int:
    job = json.loads(sys.stdin.readline())
    _end_with_parent()
    logging.disable(logging.WARNING)
    try:
        with reporting_shortages():
            _run_broker() if job["role"] == "broker" else _run_devices(job)
    except PocketfedError as fault:
        print(fault)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
