"""Join a fleet and train on this device's own data. Only updates, example counts and scores leave it.

The device waits for a coordinator for as long as it takes, and ends once it has the final model.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pocketfed.broker.transport.address import resolve_access
from pocketfed.cli.options import Broker, FleetName, JoinFile, Option
from pocketfed.cli.progress import showing_notices
from pocketfed.core.errors import PocketfedError
from pocketfed.edge_client.runner import Permission, command_hook, run_device
from pocketfed.edge_client.state import DeviceState, default_state


def device(
    data: Annotated[str | Path, Option("PATH", "a file or a folder of examples")],
    *,
    broker: Broker = None,
    id: Annotated[str | None, Option("ID", "this device's name in the fleet")] = None,
    join: JoinFile = None,
    fleet: FleetName = None,
    state: Annotated[str | Path | None, Option("DIR", "where to keep the plan and the last model")] = None,
    threads: Annotated[int, Option("N", "for training (default: 1)")] = 1,
    when: Callable[[], bool] | None = None,
    secure_cohort: Annotated[int | None, Option("N", "send updates only in secure sums of N or more")] = None,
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


def main(
    when: Annotated[str | None, Option("COMMAND", "train only while this shell command exits with 0")] = None,
    **options: Any,
) -> None:
    with showing_notices():
        folder = device(**options, when=None if when is None else command_hook(when))
    print(f"the run is finished; its model is in {folder}")
