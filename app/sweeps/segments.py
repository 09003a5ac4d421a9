"""A stint is a stretch of one trial's rounds: the unit of work that a sweep hands out."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pocketfed.core.errors import DivergedError
from pocketfed.core.experiment import Experiment
from pocketfed.federated.round_metrics import Observer, RoundMetrics
from pocketfed.federated.runs.folder import CHECKPOINT
from pocketfed.runtime.manifest import Manifest
from pocketfed.sweeps.grid import Trial
from pocketfed.sweeps.results import note_divergence


class Simulate(Protocol):
    """`pocketfed.simulate`."""

    def __call__(
        self, experiment: Experiment, out: Path, *, threads: int | None, observer: Observer
    ) -> object: ...


@dataclass(frozen=True, eq=False)
class Stint:
    """Run `trial` up to round `until`. At 0, only check that its folder holds this very experiment."""

    trial: Trial
    until: int


class Workers(Protocol):
    def capacity(self) -> int:
        """How many stints can run at once."""

    def start(self, stint: Stint) -> None: ...

    def wait(self) -> Stint:
        """The next stint to end, which may be early. What it did is in its trial's folder."""


class ThisProcess:
    """One stint at a time, its clients spread over the cores. TFF is imported once for all of them."""

    def __init__(self, simulate: Simulate, observer: Observer, *, threads: int | None) -> None:
        self._simulate, self._observer, self._threads = simulate, observer, threads
        self._waiting: list[Stint] = []

    def capacity(self) -> int:
        return 1

    def start(self, stint: Stint) -> None:
        self._waiting.append(stint)

    def wait(self) -> Stint:
        stint = self._waiting.pop()
        run_stint(self._simulate, stint, self._observer.round_done, threads=self._threads)
        return stint


class Pause(Exception):
    """Ends a stint. Lowering `training.rounds` instead would charge the run for its final download."""


def run_stint(
    simulate: Simulate, stint: Stint, on_round: Callable[[RoundMetrics], None], *, threads: int | None
) -> None:
    trial = stint.trial
    try:
        simulate(trial.experiment, trial.path, threads=threads, observer=_Until(stint.until, on_round))
    except Pause:
        pass
    except DivergedError as fault:
        if not (trial.path / CHECKPOINT).exists():
            raise
        note_divergence(trial, str(fault))


class _Until(Observer):
    def __init__(self, last: int, on_round: Callable[[RoundMetrics], None]) -> None:
        self._last, self._on_round = last, on_round

    def begin(self, manifest: Manifest, rounds_done: int) -> None:
        if rounds_done >= self._last:
            raise Pause

    def round_done(self, metrics: RoundMetrics) -> None:
        self._on_round(metrics)
        if metrics.round >= self._last:
            raise Pause
