"""Running stints on a Dask cluster. Workers keep nothing, so any of them can be lost."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import dask
import distributed

from pocketfed.core.errors import PocketfedError
from pocketfed.core.files import to_json
from pocketfed.sweeps.archives import Sources, pack_inputs, pack_run, relocated, sources_of, update_run
from pocketfed.sweeps.remote import work
from pocketfed.sweeps.segments import Simulate, Stint

log = logging.getLogger(__name__)

CONNECT_SECONDS = 10.0
STINT_SECONDS = 300.0  # The most work that is lost with a worker, or left running once we have stopped.


class Cluster:
    def __init__(self, client: Any, simulate: Simulate, *, threads: int) -> None:
        self._client, self._simulate, self._threads = client, simulate, threads
        self._inputs: dict[Sources, Any] = {}
        self._running: dict[Any, Stint] = {}

    def capacity(self) -> int:
        with _reporting_faults():
            slots = sum(self._client.nthreads().values())
        if not slots:
            log.warning("waiting for a worker to join the cluster")
        return max(1, slots)

    def start(self, stint: Stint) -> None:
        experiment = stint.trial.experiment
        sources = sources_of(experiment)
        with _reporting_faults():
            if sources not in self._inputs:
                # Unlike scattered data, a task's result is made again if the worker that held it dies.
                self._inputs[sources] = self._client.submit(bytes, pack_inputs(sources), pure=False)
            future = self._client.submit(
                work,
                self._simulate,
                to_json(relocated(experiment)),
                self._inputs[sources],
                pack_run(stint.trial.path),
                until=stint.until,
                threads=self._threads,
                seconds=STINT_SECONDS,
                pure=False,
            )
        self._running[future] = stint

    def wait(self) -> Stint:
        with _reporting_faults():
            future = distributed.wait(list(self._running), return_when="FIRST_COMPLETED").done.pop()
            stint, outcome = self._running.pop(future), future.result()
        if isinstance(outcome, str):
            raise PocketfedError(f"{stint.trial.path}, on the cluster: {outcome}")
        if stint.until:
            update_run(outcome, stint.trial.path)
        return stint


@contextlib.contextmanager
def connected(address: str, simulate: Simulate, *, threads: int) -> Iterator[Cluster]:
    if not address.strip():
        raise PocketfedError("the cluster's address is empty; it looks like tls://HOST:8786")
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "4GB"}), _without_tracebacks():
        try:
            client = distributed.Client(address, timeout=CONNECT_SECONDS)
        except (OSError, ValueError, TypeError) as fault:
            raise PocketfedError(
                f"cannot reach a Dask scheduler at {address!r:.80}: {_gist(fault)}"
            ) from fault
        with client:
            yield Cluster(client, simulate, threads=threads)


@contextlib.contextmanager
def _without_tracebacks() -> Iterator[None]:
    """A client that loses its scheduler logs several, and they add nothing to the fault that it raises."""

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
            f"the cluster failed ({type(fault).__name__}: {_gist(fault)}); the same command resumes"
        ) from fault


def _gist(fault: BaseException) -> str:
    return f"{' '.join(str(fault).split()):.200}"
