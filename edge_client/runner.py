"""Devices, put together: data, a plan cache and a broker."""

from collections.abc import Callable, Mapping
from pathlib import Path

from pocketfed.broker.protocol.topics import Topics
from pocketfed.broker.transport.address import Access
from pocketfed.broker.transport.loop import run_machines
from pocketfed.core.names import checked_name
from pocketfed.edge_client.device import Device
from pocketfed.edge_client.plans import PlanCache
from pocketfed.edge_client.state import DeviceState, ModelWriter
from pocketfed.edge_client.worker import LocalWorker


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
    """Until the run is finished."""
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
