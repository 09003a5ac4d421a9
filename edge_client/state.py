"""A device's state folder: its plans, the model in use, its personal model, and the model in training."""

import contextlib
import glob
import hashlib
import logging
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import platformdirs

from pocketfed.broker.protocol.topics import DEFAULT_FLEET
from pocketfed.broker.transport.address import Access, parse_url
from pocketfed.core.arrays import Vector
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.files import from_json, read_npz, to_json, to_npz, write_atomically
from pocketfed.core.names import checked_name, escaped
from pocketfed.core.records import Whole, since
from pocketfed.runtime.manifest import BlobRef
from pocketfed.runtime.plan import Offer

_FORMAT = 2
_FINISHED, _IN_TRAINING, _BLOBS = "last-model.npz", "training-model.npz", "plans"
_PERSONAL = "personal-model.npz"
_DELAY_SECONDS = 2.0

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ModelRecord:
    """Which plan the kept weights belong to, and how many rounds had trained them."""

    format: Literal[1, 2] = 1
    plan: BlobRef
    round: Whole
    threshold: float | None = since(2, None)  # Of an anomaly detector's scores.


@dataclass(frozen=True, kw_only=True)
class PersonalRecord:
    """The id of the `release` that was adapted, and a hash of the sizes and times of the `data` it had."""

    format: Literal[2] = 2
    release: str
    data: str


class DeviceState:
    """Reads and writes the folder. Plans are stored by hash."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def find(self, ref: BlobRef) -> bytes | None:
        try:
            content = (self.folder / _BLOBS / ref.sha256).read_bytes()
        except OSError:
            return None
        return content if BlobRef.of(content) == ref else None

    def keep(self, ref: BlobRef, content: bytes) -> None:
        (self.folder / _BLOBS).mkdir(parents=True, exist_ok=True)
        write_atomically(self.folder / _BLOBS / ref.sha256, content)

    def keep_model(
        self, kept: ModelRecord, weights: Vector, plan: dict[BlobRef, bytes], *, finished: bool
    ) -> None:
        """Keep `weights` with the blobs of their `plan`, and only then let go of plans that no model needs.

        Only a finished model replaces a finished one.
        """
        for ref, content in plan.items():
            if self.find(ref) is None if finished else not (self.folder / _BLOBS / ref.sha256).exists():
                self.keep(ref, content)
        arrays = {"about": np.frombuffer(to_json(kept), np.uint8), "weights": weights}
        write_atomically(self._model_file(finished), to_npz(named=arrays))
        stored = {path.name for path in (self.folder / _BLOBS).glob("[0-9a-f]" * len(kept.plan.sha256))}
        unused = stored - {ref.sha256 for ref in plan}
        with contextlib.suppress(PocketfedError):  # If it is unclear what is needed, all of it stays.
            if finished:
                self._model_file(False).unlink(missing_ok=True)
            elif unused and (found := self.model(finished=True)):
                offer = found[0].plan
                unused -= {offer.sha256, Offer.unpack(self.find(offer) or b"").graph.sha256}
            for name in unused:
                (self.folder / _BLOBS / name).unlink(missing_ok=True)

    def has_model(self, *, finished: bool) -> bool:
        return self._model_file(finished).is_file()

    def model(self, *, finished: bool) -> tuple[ModelRecord, Vector] | None:
        if not self.has_model(finished=finished):
            return None
        arrays = read_npz(path := self._model_file(finished))
        with explained(path, KeyError):
            return from_json(ModelRecord, arrays["about"].tobytes(), newest_format=_FORMAT), arrays["weights"]

    def keep_personal(self, record: PersonalRecord, weights: Vector | None) -> None:
        """Without `weights`, this records that adapting did not help."""
        arrays = {"about": np.frombuffer(to_json(record), np.uint8)}
        named = arrays if weights is None else {**arrays, "weights": weights}
        write_atomically(self.folder / _PERSONAL, to_npz(named=named))

    def personal_model(self) -> tuple[PersonalRecord, Vector | None] | None:
        """None if there is none. A damaged one is as good as none, since it can be made again."""
        with contextlib.suppress(PocketfedError, KeyError):
            arrays = read_npz(self.folder / _PERSONAL)
            return from_json(PersonalRecord, arrays["about"].tobytes(), newest_format=2), arrays.get(
                "weights"
            )
        return None

    def drop_personal(self) -> None:
        with contextlib.suppress(OSError):  # There is seldom one, and the card may be read-only.
            (self.folder / _PERSONAL).unlink()

    def _model_file(self, finished: bool) -> Path:
        return self.folder / (_FINISHED if finished else _IN_TRAINING)


class ModelWriter:
    """Writes models to the state folder without making training wait or wearing out an SD card.

    Of the models in training that arrive within a short delay, only the last is written.
    """

    def __init__(self, state: DeviceState) -> None:
        self.state = state
        self._waiting: tuple[ModelRecord, Vector, dict[BlobRef, bytes]] | None = None
        self._noted: tuple[ModelRecord, Vector] | None = None
        self._writing = threading.Lock()
        self._has_failed = False

    def keep(self, kept: ModelRecord, weights: Vector, plan: dict[BlobRef, bytes]) -> None:
        if self._noted is not None and self._noted[0] == kept and self._noted[1] is weights:
            return
        self._noted = kept, weights
        with self._writing:
            if self._waiting is None:
                self.flush_later(_DELAY_SECONDS)
            self._waiting = kept, weights, plan

    def keep_finished(self, kept: ModelRecord, weights: Vector, plan: dict[BlobRef, bytes]) -> None:
        with self._writing:
            self._waiting = None
            self._write(kept, weights, plan, finished=True)

    def flush_later(self, seconds: float) -> None:
        timer = threading.Timer(seconds, self.flush_or_warn)
        timer.daemon = True
        timer.start()

    def flush_or_warn(self) -> None:
        try:
            with self._writing:
                waiting, self._waiting = self._waiting, None
                if waiting is not None:
                    self._write(*waiting, finished=False)
        except PocketfedError as fault:
            if not self._has_failed:
                log.warning("%s", fault)
            self._has_failed = True

    def _write(
        self, kept: ModelRecord, weights: Vector, plan: dict[BlobRef, bytes], *, finished: bool
    ) -> None:
        with explained(f"cannot keep the model in {self.state.folder}"):
            self.state.keep_model(kept, weights, plan, finished=finished)


def default_state(access: Access) -> Path:
    """Where a device keeps its state unless told otherwise: a folder for each fleet of each broker."""
    endpoint, unnamed = parse_url(access.broker), _without_broker(access.fleet)
    host = escaped(endpoint.host)
    if len(host) > 100:  # File names end at 255 bytes.
        host = f"{host[:80]}-{hashlib.sha256(host.encode()).hexdigest()[:16]}"
    return unnamed.with_name(f"{unnamed.name}@{host}-{endpoint.port}")


def find_state(fleet: str | None) -> Path:
    """The default state folder that holds a fleet's model, whichever broker it came through."""
    unnamed = _without_broker(fleet or DEFAULT_FLEET)
    folders = sorted(unnamed.parent.glob(f"{glob.escape(unnamed.name)}@*"))
    for candidates, finished in (folders, True), ([unnamed], True), (folders, False):
        found = [folder for folder in candidates if DeviceState(folder).has_model(finished=finished)]
        if len(found) > 1:
            raise PocketfedError(
                f"this device has a model from each of {len(found)} brokers; "
                f"give the folder of the one to use as MODEL: {', '.join(map(str, found))}"
            )
        if found:
            return found[0]
    return unnamed


def _without_broker(fleet: str) -> Path:
    """Release 0.1 kept a fleet's state here, whatever its broker."""
    return platformdirs.user_state_path("pocketfed") / f"fleet-{escaped(checked_name(fleet, 'fleet name'))}"
