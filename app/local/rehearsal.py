"""Runs the real coordinator and real devices on this machine, the devices in child processes."""

import contextlib
import dataclasses
import json
import math
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pocketfed.broker.coordinator.service import coordinate
from pocketfed.broker.transport.address import Access
from pocketfed.core.errors import PocketfedError
from pocketfed.core.records import plain
from pocketfed.federated.round_metrics import Observer
from pocketfed.federated.runs.folder import RunRecord
from pocketfed.federated.runs.writer import open_run
from pocketfed.inputs.federation import Federation, write_split
from pocketfed.pages.live import optional_live_page
from pocketfed.runtime.plan import Plan
from pocketfed.runtime.pool import usable_cores

_MOST_DEVICES_IN_A_PROCESS = 500  # Each takes a file descriptor, of which many systems allow 1,024.


def run_rehearsal(
    plan: Plan,
    federation: Federation,
    out: Path,
    access: Access | None,
    observer: Observer,
    *,
    processes: int | None = None,
    page: str | None = None,
) -> None:
    """Runs `plan` with a device for each client. Without `access`, it starts an embedded broker."""
    manifest, clients = plan.manifest, len(federation.sizes)
    if (needed := manifest.settings.fleet.min_devices or 0) > clients:
        raise PocketfedError(f"fleet.min_devices is {needed:,}, but the data has only {clients:,} clients")
    if processes is not None and processes < 1:
        raise PocketfedError(f"processes must be 1 or more, not {processes}")
    hosts = min(clients, processes or max(usable_cores(), math.ceil(clients / _MOST_DEVICES_IN_A_PROCESS)))
    test = federation.test(manifest.model)
    with contextlib.ExitStack() as stack:
        greeting = stack.enter_context(optional_live_page(out, page))
        run = stack.enter_context(open_run(out, plan, RunRecord.of("fleet", test, federation.label_mix())))
        if run.checkpoint.is_finished(run.plan.manifest):
            observer.begin(run.plan.manifest, run.checkpoint.rounds_done)
            return
        observer.activity("starting the fleet")
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pocketfed-")))
        children: list[Child] = []
        if access is None:
            children.append(stack.enter_context(Child("the embedded broker", {"role": "broker"})))
        files = list(write_split(federation, scratch / "data").clients.items())
        access = access or Access(broker=children[0].first_line())
        # A name of its own keeps a rehearsal apart from any real fleet on the same broker.
        access = dataclasses.replace(access, fleet=f"rehearsal-{secrets.token_hex(4)}")
        for host in range(hosts):
            devices = start_devices(dict(files[host::hosts]), access, scratch / "state")
            children.append(stack.enter_context(devices))

        def check_children() -> None:
            for child in children:
                child.check()

        coordinate(
            run,
            access,
            test=test,
            observer=observer,
            rehearsal=clients,
            on_tick=check_children,
            greeting=greeting,
        )


class Child:
    """A process that runs child.py. It ends when its standard input closes, so it cannot outlive us."""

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


def start_devices(data: Mapping[str, Path], access: Access, state: Path) -> Child:
    files = {device: str(path) for device, path in data.items()}
    job = {"role": "devices", "data": files, "access": plain(access), "state": str(state)}
    return Child("a process of devices", job)
