"""A stint as a cluster's worker runs it: in a temporary folder, from parcels alone."""

import contextlib
import json
import tempfile
import threading
import time
from pathlib import Path

from pocketfed.core.errors import PocketfedError
from pocketfed.core.experiment import Experiment
from pocketfed.core.records import read_record
from pocketfed.core.settings import Settings
from pocketfed.federated.round_metrics import RoundMetrics
from pocketfed.sweeps.archives import pack_run, unpack
from pocketfed.sweeps.grid import Trial
from pocketfed.sweeps.segments import Pause, Simulate, Stint, run_stint

# Keras's seed belongs to the process, so a worker's threads take turns to build their models.
_BUILDING = threading.Lock()


def work(
    simulate: Simulate,
    settings: bytes,
    inputs: bytes,
    run: bytes,
    *,
    until: int,
    threads: int,
    seconds: float,
) -> bytes | str:
    """The run's parcel after about `seconds` at most, or else what went wrong."""
    with tempfile.TemporaryDirectory(prefix="pocketfed-") as folder, contextlib.ExitStack() as building:
        building.enter_context(_BUILDING)
        deadline = time.monotonic() + seconds

        def on_round(_: RoundMetrics) -> None:
            building.close()
            if time.monotonic() >= deadline:
                raise Pause

        out = Path(folder, "run")
        try:
            unpack(inputs, Path(folder))
            unpack(run, out)
            experiment = Experiment(read_record(Settings, json.loads(settings)), Path(folder))
            run_stint(simulate, Stint(Trial({}, experiment, out), until), on_round, threads=threads)
            return pack_run(out)
        except PocketfedError as fault:
            return str(fault).replace(str(out), "the folder").replace(f"{folder}/", "")
