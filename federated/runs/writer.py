"""Starting, resuming and committing to a run folder.

Replacing the checkpoint is what commits a round. On resuming, the metrics are brought into line with it and
weights.npz is made again, so a crash at any point loses nothing.
"""

import contextlib
import dataclasses
import json
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.experiment import as_settled, in_effect
from pocketfed.core.files import remove_drafts, to_json, to_npz, write_atomically
from pocketfed.core.records import differences, plain, with_values
from pocketfed.core.settings import Settings
from pocketfed.federated.checkpoint import Checkpoint
from pocketfed.federated.round_metrics import RoundMetrics
from pocketfed.federated.runs.folder import (
    CHECKPOINT,
    LOCK,
    METRICS,
    PLAN,
    RECORD,
    WEIGHTS,
    Run,
    RunRecord,
    SettingChange,
)
from pocketfed.runtime.manifest import Manifest
from pocketfed.runtime.plan import Plan, update_plan, write_plan

ADJUSTABLE = (
    *("training.learning_rate", "training.learning_rate_decay", "server.learning_rate"),
    *("training.epochs", "training.fraction", "fleet.over_selection"),
)

log = logging.getLogger(__name__)


class RunWriter:
    def __init__(self, path: Path, plan: Plan, checkpoint: Checkpoint) -> None:
        self.path, self.plan, self.checkpoint = path, plan, checkpoint
        self._saved: Checkpoint | None = None

    def commit(self, checkpoint: Checkpoint) -> None:
        """Record a round durably. Nothing of it can be seen before it is committed."""
        self._store(checkpoint, is_last=False)
        self.advance(checkpoint)

    def advance(self, checkpoint: Checkpoint) -> None:
        """Record a round that could be computed again if it were lost before the next `save`."""
        with self._writing(), (self.path / METRICS).open("ab") as file:
            file.write(_line(checkpoint.progress.latest))
        self.checkpoint = checkpoint

    def save(self) -> None:
        if self._saved is None or self._saved.rounds_done < self.checkpoint.rounds_done:
            self._store(self.checkpoint)

    def restate(self, checkpoint: Checkpoint) -> None:
        """Make `checkpoint` the last word on its round, and drop whatever was recorded after it."""
        with self._writing():
            (self.path / METRICS).touch()
            lines = _by_round((self.path / METRICS).read_bytes())
            earlier = range(1, checkpoint.rounds_done)
            if lost := sum(number not in lines for number in earlier):
                log.warning("%s had lost %d rounds, whose metrics are now null", self.path / METRICS, lost)
            kept = [lines.get(number) or _line(RoundMetrics(round=number)) for number in earlier]
            write_atomically(self.path / METRICS, b"".join([*kept, _line(checkpoint.progress.latest)]))
        self.checkpoint = checkpoint
        self._store(checkpoint)

    def _store(self, checkpoint: Checkpoint, *, is_last: bool = True) -> None:
        with self._writing():
            with (self.path / METRICS).open("ab") as file:
                os.fsync(file.fileno())
            write_atomically(self.path / CHECKPOINT, checkpoint.to_bytes())
            self._saved = checkpoint
            tensors = self.plan.manifest.model.unflatten(checkpoint.weights, self.plan.initial_weights)
            write_atomically(self.path / WEIGHTS, to_npz(*tensors), durable=is_last)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as fault:
            raise PocketfedError(
                f"cannot write to {self.path}: {fault.strerror}; put that right and run the same command "
                "again to resume"
            ) from fault


@contextlib.contextmanager
def open_run(
    path: Path, plan: Plan, record: RunRecord, *, min_devices: int | None = None
) -> Iterator[RunWriter]:
    """Start a run in `path`, or resume the one that is there. No other process can meanwhile.

    A resumed run may have more rounds, the `min_devices` of a fleet that has grown or shrunk, and other
    values for the `ADJUSTABLE` settings.
    """
    with contextlib.ExitStack() as stack:
        with explained(f"cannot use {path}"):
            path.mkdir(parents=True, exist_ok=True)
            if not (path / RECORD).exists() and any(
                not entry.name.startswith(".") for entry in path.iterdir()
            ):
                raise PocketfedError("it holds other files than a run's; choose another folder")
            try:
                stack.enter_context(FileLock(path / LOCK, timeout=0.5))  # `status` holds it for a moment.
            except Timeout:
                raise PocketfedError("another pocketfed process is writing this run") from None
            remove_drafts(path)
            has_rounds = (path / METRICS).exists() and (path / METRICS).stat().st_size > 0
        resumes = has_rounds or (path / CHECKPOINT).exists()
        writer = _resumed(Run(path), plan, record, min_devices) if resumes else _started(path, plan, record)
        writer.restate(writer.checkpoint)
        yield writer


def _started(path: Path, plan: Plan, record: RunRecord) -> RunWriter:
    if plan.manifest.uses_dp:  # The budget does not cover it.
        record = dataclasses.replace(record, label_mix=())
    with explained(f"cannot write to {path}"):
        write_atomically(path / RECORD, to_json(record))
    shutil.rmtree(path / PLAN, ignore_errors=True)  # Left by a start that was cut short.
    write_plan(plan, path / PLAN)
    return RunWriter(path, plan, Checkpoint.initial(plan))


def _resumed(run: Run, wanted: Plan, record: RunRecord, min_devices: int | None) -> RunWriter:
    checkpoint = run.checkpoint()
    if checkpoint.rounds_done == 0:  # Nothing to lose, so a mistyped setting does not cost the folder's name.
        for name in METRICS, CHECKPOINT:
            (run.path / name).unlink(missing_ok=True)
        return _started(run.path, wanted, record)
    plan = run.plan().amended(rounds=wanted.manifest.settings.training.rounds, min_devices=min_devices)
    stored, settings = run.record(), plan.manifest.settings
    # A private run's noise was calibrated for its sampling.
    adjusted = [
        SettingChange(checkpoint.rounds_done + 1, key, was, now)
        for key, was, now in differences(settings, wanted.manifest.settings)
        if key in ADJUSTABLE and not (key == "training.fraction" and plan.manifest.uses_dp)
    ]
    settings = with_values(settings, {change.key: change.now for change in adjusted})
    changes = _changed_settings(settings, wanted.manifest.settings)
    # Other settings would also change the model or the data, and to say so would only repeat the cause.
    changes = changes or list(_changed_origins(plan.manifest, _comparable(wanted, plan)))
    if stored.kind != record.kind:
        changes.insert(0, f"it is a {stored.kind}'s, not a {record.kind}'s")
    elif not changes and stored.test != record.test:
        changes = ["the test data has changed"]
    _refuse(run.path, changes)
    # From now on, the fuller digest of the code counts.
    origin = dataclasses.replace(plan.manifest.origin, model_code=wanted.manifest.origin.model_code)
    plan = dataclasses.replace(
        plan, manifest=dataclasses.replace(plan.manifest, settings=settings, origin=origin)
    )
    if any(change.key == "server.learning_rate" for change in adjusted):  # It is a constant of that graph.
        manifest = dataclasses.replace(plan.manifest, server_graph=wanted.manifest.server_graph)
        plan = dataclasses.replace(plan, manifest=manifest, server_graph=wanted.server_graph)
    if not record.forever:
        plan = plan.amended(rounds=max(checkpoint.rounds_done, settings.training.rounds))
    for change in adjusted:
        log.info("from round %d, %s is %s instead of %s", change.round, change.key, change.now, change.was)
    history = tuple(dict.fromkeys([*stored.changes, *adjusted]))
    with explained(f"cannot write to {run.path}"):
        write_atomically(
            run.path / RECORD, to_json(dataclasses.replace(stored, forever=record.forever, changes=history))
        )
        update_plan(plan, run.path / PLAN)
    return RunWriter(run.path, plan, checkpoint)


def require_same_settings(run: Run, wanted: Settings) -> None:
    """Refuses to go on with `run` if an experiment's settings differ from those that it was started with."""
    stored = run.manifest().settings
    wanted = as_settled(wanted, stored)
    fleet = dataclasses.replace(
        wanted.fleet, min_devices=wanted.fleet.min_devices or stored.fleet.min_devices
    )
    _refuse(run.path, _changed_settings(stored, dataclasses.replace(wanted, fleet=fleet).without_folders()))


def _refuse(path: Path, changes: list[str]) -> None:
    if changes:
        raise PocketfedError(f"{path} holds a different run ({'; '.join(changes[:4])}); choose another --out")


def _changed_settings(stored: Settings, wanted: Settings) -> list[str]:
    found = differences(in_effect(stored), in_effect(wanted))
    return [f"{key} was {was!r}, now {now!r}" for key, was, now in found if key != "training.rounds"]


def _comparable(wanted: Plan, stored: Plan) -> Manifest:
    """The wanted manifest, without the differences that come from another version of Keras.

    That draws other initial weights and names tensors otherwise, but a run goes on with its own plan.
    """
    new, old = wanted.manifest, stored.manifest
    if wanted.keras_version == stored.keras_version:
        return new
    same_sizes = (new.model.size, new.model.trainable_size) == (old.model.size, old.model.trainable_size)
    return dataclasses.replace(
        new,
        model=dataclasses.replace(new.model, tensors=old.model.tensors) if same_sizes else new.model,
        origin=dataclasses.replace(new.origin, initial_weights=old.origin.initial_weights),
    )


def _changed_origins(stored: Manifest, wanted: Manifest) -> Iterator[str]:
    code, new_code = stored.origin.model_code or "", wanted.origin.model_code or ""
    # Format 1's digest covers the model's file alone. A fuller one opens with its second half.
    if code != new_code and code[32:] != new_code[:32]:
        yield "the model's code has changed"
    for what, was, now in (
        ("the model's layout", stored.model, wanted.model),
        ("the model's starting point", stored.origin.initial_weights, wanted.origin.initial_weights),
        ("the training data", stored.origin.data, wanted.origin.data),
    ):
        if was != now:
            yield f"{what} has changed"


def _by_round(content: bytes) -> dict[int, bytes]:
    """The lines of a metrics file that are intact."""
    lines = {}
    for line in content.splitlines():
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
            lines[json.loads(line)["round"]] = line + b"\n"
    return lines


def _line(metrics: RoundMetrics | None) -> bytes:
    return b"" if metrics is None else json.dumps(plain(metrics), allow_nan=False).encode() + b"\n"
