"""Runs a sweep's segments on a Dask cluster. Workers keep nothing, so any of them can be lost."""

import contextlib
import json
import logging
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dask
import distributed

from pocketfed.core.errors import PocketfedError
from pocketfed.core.experiment import Experiment
from pocketfed.core.files import to_json
from pocketfed.core.records import read_record
from pocketfed.core.settings import Settings
from pocketfed.federated.round_metrics import RoundMetrics
from pocketfed.sweeps.archives import (
    Sources,
    pack_inputs,
    pack_run,
    relocated,
    sources_of,
    unpack,
    update_run,
)
from pocketfed.sweeps.grid import Trial
from pocketfed.sweeps.scheduler import Pause, Segment, Simulate, run_segment

log = logging.getLogger(__name__)

CONNECT_SECONDS = 10.0
SEGMENT_SECONDS = 300.0  # The most work that is lost with a worker, or left running once we have stopped.
# Keras's seed belongs to the process, so a worker's threads take turns to build their models.
_BUILDING = threading.Lock()


class Cluster:
    """The `Workers` of a Dask scheduler."""

    def __init__(self, client: Any, simulate: Simulate, *, threads: int) -> None:
        self._client, self._simulate, self._threads = client, simulate, threads
        self._inputs: dict[Sources, Any] = {}
        self._running: dict[Any, Segment] = {}

    def capacity(self) -> int:
        with _reporting_faults():
            slots = sum(self._client.nthreads().values())
        if not slots:
            log.warning("waiting for a worker to join the cluster")
        return max(1, slots)

    def start(self, segment: Segment) -> None:
        experiment = segment.trial.experiment
        sources = sources_of(experiment)
        with _reporting_faults():
            if sources not in self._inputs:
                # Unlike scattered data, a task's result is made again if the worker that held it dies.
                self._inputs[sources] = self._client.submit(bytes, pack_inputs(sources), pure=False)
            future = self._client.submit(
                run_on_worker,
                self._simulate,
                to_json(relocated(experiment)),
                self._inputs[sources],
                pack_run(segment.trial.path),
                until=segment.until,
                threads=self._threads,
                seconds=SEGMENT_SECONDS,
                pure=False,
            )
        self._running[future] = segment

    def wait(self) -> Segment:
        with _reporting_faults():
            future = distributed.wait(list(self._running), return_when="FIRST_COMPLETED").done.pop()
            segment, outcome = self._running.pop(future), future.result()
        if isinstance(outcome, str):
            raise PocketfedError(f"{segment.trial.path}, on the cluster: {outcome}")
        if segment.until:
            update_run(outcome, segment.trial.path)
        return segment


@contextlib.contextmanager
def connected(address: str, simulate: Simulate, *, threads: int) -> Iterator[Cluster]:
    if not address.strip():
        raise PocketfedError("the cluster's address is empty; it looks like tls://HOST:8786")
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "4GB"}), _without_tracebacks():
        try:
            client = distributed.Client(address, timeout=CONNECT_SECONDS)
        except (OSError, ValueError, TypeError) as fault:
            raise PocketfedError(
                f"cannot reach a Dask scheduler at {address!r:.80}: {_one_line(fault)}"
            ) from fault
        with client:
            yield Cluster(client, simulate, threads=threads)


@contextlib.contextmanager
def _without_tracebacks() -> Iterator[None]:
    """Hides the tracebacks that a client logs on losing its scheduler; its error says enough."""

    def is_plain(record: logging.LogRecord) -> bool:
        return not record.exc_info

    client_log = logging.getLogger("distributed.client")
    client_log.addFilter(is_plain)
    try:
        yield
    finally:
        client_log.removeFilter(is_plain)


@contextlib.contextmanager
def _reporting_faults() -> Iterator[None]:
    try:
        yield
    except PocketfedError:
        raise
    except Exception as fault:  # Dask raises here whatever was raised over there.
        raise PocketfedError(
            f"the cluster failed ({type(fault).__name__}: {_one_line(fault)}); the same command resumes"
        ) from fault


def _one_line(fault: BaseException) -> str:
    return f"{' '.join(str(fault).split()):.200}"


def run_on_worker(
    simulate: Simulate,
    settings: bytes,
    inputs: bytes,
    run: bytes,
    *,
    until: int,
    threads: int,
    seconds: float,
) -> bytes | str:
    """Runs a segment for about `seconds` at most. Returns the run's archive, or else an error message."""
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
            run_segment(simulate, Segment(Trial({}, experiment, out), until), on_round, threads=threads)
            return pack_run(out)
        except PocketfedError as fault:
            return str(fault).replace(str(out), "the folder").replace(f"{folder}/", "")
