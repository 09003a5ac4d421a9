"""Reading a run folder."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from pocketfed.core.arrays import Array, Examples, Vector
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.files import fingerprint, read_json, read_npz
from pocketfed.core.records import Count, Whole, read_record, since
from pocketfed.federated.checkpoint import Checkpoint
from pocketfed.federated.metrics.summary import Summary
from pocketfed.federated.round_metrics import RoundMetrics
from pocketfed.federated.runs.releases import ReleaseStore
from pocketfed.runtime.manifest import Digest, Manifest
from pocketfed.runtime.pixels import unpacked_on_demand
from pocketfed.runtime.plan import Plan, read_manifest, read_plan

RUN_FORMAT = 2
RECORD, PLAN, CHECKPOINT = "run.json", "plan", "checkpoint.npz"
METRICS, WEIGHTS, LOCK = "metrics.jsonl", "weights.npz", ".lock"

RunKind = Literal["simulation", "fleet"]


@dataclass(frozen=True)
class ClientMix:
    """A client's training examples in each class."""

    client: str
    counts: tuple[Whole, ...]


@dataclass(frozen=True)
class SettingChange:
    """A setting that was changed on resuming, and the first round with its new value."""

    round: Count
    key: str
    was: float | None
    now: float | None


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """`test` is the test set's fingerprint. `label_mix` is known only where the data is on this machine."""

    format: Literal[1, 2] = 1
    kind: RunKind
    test: Digest | None
    label_mix: tuple[ClientMix, ...] = ()
    forever: bool = since(2, False)  # Whether it was last served with --forever.
    changes: tuple[SettingChange, ...] = since(2, ())

    @classmethod
    def of(
        cls, kind: RunKind, test: Examples | None, mix: Mapping[str, list[int]] | None = None
    ) -> "RunRecord":
        return cls(
            kind=kind,
            test=None if test is None else fingerprint([unpacked_on_demand(test.x), test.y]),
            label_mix=tuple(ClientMix(client, tuple(counts)) for client, counts in (mix or {}).items()),
        )


class Run:
    """A run folder, which may still be being written."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        if not (self.path / RECORD).is_file():
            raise PocketfedError(f"{path} is not a run folder: it has no {RECORD}")

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def is_being_written(self) -> bool:
        try:
            with FileLock(self.path / LOCK, timeout=0):
                return False
        except Timeout:
            return True
        except OSError:  # Another user's run: all that is left to go by is that the lock was made.
            return (self.path / LOCK).exists()

    def record(self) -> RunRecord:
        return read_json(RunRecord, self.path / RECORD, newest_format=RUN_FORMAT)

    def manifest(self) -> Manifest:
        return read_manifest(self.path / PLAN)

    def plan(self) -> Plan:
        return read_plan(self.path / PLAN)

    def checkpoint(self) -> Checkpoint:
        return Checkpoint.read(self.path / CHECKPOINT)

    def weights(self) -> list[Array]:
        """The latest weights, ready for Keras's `set_weights`."""
        return list(read_npz(self.path / WEIGHTS).values())

    def delivered(self) -> tuple[int, Vector]:
        """The round and the weight vector of the model that devices, `predict` and `package` get.

        That is the release in use, or until there is one, the best round so far.
        """
        store, checkpoint = ReleaseStore(self.path), self.checkpoint()
        index = store.index()
        if (release := index.current) and (
            self.record().forever or index.considered >= checkpoint.rounds_done
        ):
            return release.round, store.weights(release)
        return checkpoint.best_round, checkpoint.best_weights

    def best_round(self) -> int:
        """The round of the model that is delivered."""
        return self.delivered()[0]

    def scores(self) -> Summary | None:
        """That round's scores beside their baselines, less the luck of being chosen, if it has any."""
        best = self.checkpoint().progress.best
        return None if best is None else best.summary

    def best_weights(self) -> list[Array]:
        """That model's weights, ready for Keras's `set_weights`."""
        plan = self.plan()
        return plan.manifest.model.unflatten(self.delivered()[1], plan.initial_weights)

    def metrics(self) -> list[RoundMetrics]:
        """One entry for each round, in order."""
        with explained(self.path / METRICS, ValueError, RecursionError):
            lines = (self.path / METRICS).read_bytes().split(b"\n")[:-1]  # The rest is still being written.
            return [read_record(RoundMetrics, json.loads(line), skip_unknown=True) for line in lines]
