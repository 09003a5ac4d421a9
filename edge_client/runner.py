"""Devices, put together: data, a plan cache and a broker."""

from collections.abc import Callable, Mapping
from pathlib import Path

from pocketfed.broker.protocol.topics import Topics
from pocketfed.broker.transport.address import Access
from pocketfed.broker.transport.loop import run_machines
from pocketfed.edge_client.device import Device
from pocketfed.edge_client.plans import PlanCache
from pocketfed.edge_client.worker import LocalWorker
from pocketfed.models.names import checked_name


def run_devices(
    data: Mapping[str, Path],
    access: Access,
    plans: PlanCache,
    *,
    may_train: Callable[[], bool] = lambda: True,
    secure_cohort: int | None = None,
) -> None:
    """Run a device for each id in `data`, each with its own connection, until the run is finished."""
    topics, machines = Topics(access.fleet), []
    for device, path in data.items():
        worker = LocalWorker(
            device=checked_name(device, "device id"),
            data=path,
            plans=plans,
            may_train=may_train,
            secure_cohort=secure_cohort,
        )
        machines.append((Device(worker, topics=topics, device=device), access))
    run_machines(machines)
