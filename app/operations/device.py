"""`pocketfed.device`."""

from collections.abc import Callable
from pathlib import Path

from pocketfed.broker.transport.address import resolve_access
from pocketfed.core.errors import PocketfedError
from pocketfed.edge_client.runner import Permission, run_device
from pocketfed.edge_client.state import DeviceState, default_state


def device(
    data: str | Path,
    *,
    broker: str | None = None,
    id: str | None = None,
    join: str | Path | None = None,
    fleet: str | None = None,
    state: str | Path | None = None,
    threads: int = 1,
    when: Callable[[], bool] | None = None,
    secure_cohort: int | None = None,
) -> Path:
    """Train on `data` for a fleet until its run is finished, and return the folder that holds the model.

    Give a `broker` URL and an `id`, or a `join` file. Training uses at most `threads` threads, and happens
    only while `when()` is true, which is asked every few seconds. With `secure_cohort`, its update
    leaves only inside a secure sum of at least so many devices.
    """
    access = resolve_access(broker=broker, join=join, fleet=fleet)
    name = access.id if id is None else id
    if name is None:
        raise PocketfedError("give the device an id, with --id ID or a device's join file")
    if threads < 1:
        raise PocketfedError(f"threads must be 1 or more, not {threads}")
    folder = default_state(access) if state is None else Path(state)
    with Permission(when) as permission:
        run_device(
            name,
            Path(data),
            access,
            DeviceState(folder),
            threads=threads,
            may_train=permission.is_granted,
            secure_cohort=secure_cohort,
        )
    return folder
