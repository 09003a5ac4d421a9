"""The real coordinator and the real devices, all on this machine."""

import contextlib
import dataclasses
import math
import secrets
import tempfile
from pathlib import Path

from pocketfed.broker.coordinator.service import coordinate
from pocketfed.broker.transport.address import Access
from pocketfed.core.errors import PocketfedError
from pocketfed.federated.round_metrics import Observer
from pocketfed.federated.runs.folder import RunRecord
from pocketfed.federated.runs.writer import open_run
from pocketfed.inputs.federation import Federation, write_split
from pocketfed.local.children import Child, start_broker, start_devices
from pocketfed.runtime.plan import Plan
from pocketfed.runtime.pool import usable_cores
from pocketfed.watching import watched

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
    """Without `access` to a broker, an embedded one is started."""
    manifest, clients = plan.manifest, len(federation.sizes)
    if (needed := manifest.settings.fleet.min_devices or 0) > clients:
        raise PocketfedError(f"fleet.min_devices is {needed:,}, but the data has only {clients:,} clients")
    if processes is not None and processes < 1:
        raise PocketfedError(f"processes must be 1 or more, not {processes}")
    hosts = min(clients, processes or max(usable_cores(), math.ceil(clients / _MOST_DEVICES_IN_A_PROCESS)))
    test = federation.test(manifest.model)
    with contextlib.ExitStack() as stack:
        greeting = stack.enter_context(watched(out, page))
        run = stack.enter_context(open_run(out, plan, RunRecord.of("fleet", test, federation.label_mix())))
        if run.checkpoint.is_finished(run.plan.manifest):
            observer.begin(run.plan.manifest, run.checkpoint.rounds_done)
            return
        observer.activity("starting the fleet")
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pocketfed-")))
        children: list[Child] = []
        if access is None:
            children.append(stack.enter_context(start_broker()))
        files = list(write_split(federation, scratch / "data").clients.items())
        access = access or Access(broker=children[0].first_line())
        # A name of its own keeps a rehearsal apart from any real fleet on the same broker.
        access = dataclasses.replace(access, fleet=f"rehearsal-{secrets.token_hex(4)}")
        for host in range(hosts):
            children.append(
                stack.enter_context(start_devices(dict(files[host::hosts]), access, scratch / "state"))
            )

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
