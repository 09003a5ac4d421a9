"""Join a fleet and train on this device's own data. Only updates, example counts and scores leave it.

The device waits for a coordinator for as long as it takes, and ends once it has the final model.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pocketfed.broker.transport.address import resolve_access
from pocketfed.cli.options import Broker, FleetName, JoinFile, Option
from pocketfed.cli.progress import showing_notices
from pocketfed.edge_client.runner import DeviceOptions, command_hook, run_device


def device(
    data: Annotated[
        str | Path | None, Option("PATH", "a file or a folder of examples (without: only take models)")
    ] = None,
    *,
    broker: Broker = None,
    id: Annotated[str | None, Option("ID", "this device's name in the fleet")] = None,
    join: JoinFile = None,
    fleet: FleetName = None,
    state: Annotated[str | Path | None, Option("DIR", "where to keep the plan and the last model")] = None,
    threads: Annotated[int, Option("N", "for training (default: 1)")] = 1,
    when: Callable[[], bool] | None = None,
    secure_cohort: Annotated[int | None, Option("N", "send updates only in secure sums of N or more")] = None,
    forever: Annotated[bool, Option("--forever", "stay through the end of runs and changes of plan")] = False,
    personalize: Annotated[
        bool, Option("--personalize", "adapt each model to this device's data, if that helps")
    ] = False,
) -> Path:
    """Train on `data` for a fleet until its run is finished, and return the folder that holds the model.

    Give a `broker` URL and an `id`, or a `join` file. Training uses at most `threads` threads, and happens
    only while `when()` is true, which is asked every few seconds. With `secure_cohort`, its update
    leaves only inside a secure sum of at least so many devices. With `forever`, it stays for the next run,
    and waits for a broker that is not up yet. With `personalize`, it adapts each model that it is given
    to its own data, and predicts with the result if that is better; nothing of this leaves the device.
    """
    access = resolve_access(broker=broker, join=join, fleet=fleet)
    options = DeviceOptions.of(
        access,
        id,
        state,
        threads=threads,
        when=when,
        secure_cohort=secure_cohort,
        forever=forever,
        personalize=personalize,
    )
    run_device(options, None if data is None else Path(data))
    return options.state.folder


def main(
    when: Annotated[str | None, Option("COMMAND", "train only while this shell command exits with 0")] = None,
    **options: Any,
) -> None:
    with showing_notices():
        folder = device(**options, when=None if when is None else command_hook(when))
    print(f"the run is finished; its model is in {folder}")
