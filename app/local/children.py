"""The processes of a rehearsal. Each ends when its standard input closes, so none can outlive its parent."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pocketfed.broker.transport.address import Access
from pocketfed.core.errors import PocketfedError
from pocketfed.core.records import plain


class Child:
    def __init__(self, what: str, job: Mapping[str, Any]) -> None:
        self._what = what
        self._process = subprocess.Popen(
            # -P keeps the user's own modules in the working folder from shadowing anything.
            [sys.executable, "-P", "-m", "pocketfed.local.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            # Ctrl-C is for the parent, which then ends its children in order. The flag is Windows's way.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        assert self._process.stdin is not None and self._process.stdout is not None
        self._output = self._process.stdout
        # Through a pipe, because it may hold a password, which a command line would show.
        print(json.dumps(job), file=self._process.stdin, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()

    def first_line(self) -> str:
        if line := self._output.readline().strip():
            return line
        raise PocketfedError(f"{self._what} did not start")

    def check(self) -> None:
        if status := self._process.poll():
            raise PocketfedError(self._output.read().strip() or f"{self._what} ended with status {status}")


def start_broker() -> Child:
    return Child("the embedded broker", {"role": "broker"})


def start_devices(data: Mapping[str, Path], access: Access, state: Path) -> Child:
    files = {device: str(path) for device, path in data.items()}
    return Child(
        "a process of devices",
        {"role": "devices", "data": files, "access": plain(access), "state": str(state)},
    )
