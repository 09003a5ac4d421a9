"""A device's state folder: the plans it has fetched, its last finished model, and the model in training."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from pocketfed.core.arrays import Vector
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.files import from_json, read_npz, to_json, to_npz, write_atomically
from pocketfed.core.records import Whole
from pocketfed.runtime.manifest import BlobRef
from pocketfed.runtime.offer import Offer

_FORMAT: Literal[1] = 1
_FINISHED, _IN_TRAINING, _BLOBS = "last-model.npz", "training-model.npz", "plans"


@dataclass(frozen=True, kw_only=True)
class KeptModel:
    """Which plan the kept weights belong to, and how many rounds had trained them."""

    format: Literal[1] = _FORMAT
    plan: BlobRef
    round: Whole


class DeviceState:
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
        self, kept: KeptModel, weights: Vector, plan: dict[BlobRef, bytes], *, finished: bool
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

    def model(self, *, finished: bool) -> tuple[KeptModel, Vector] | None:
        if not self.has_model(finished=finished):
            return None
        arrays = read_npz(path := self._model_file(finished))
        with explained(path, KeyError):
            return from_json(KeptModel, arrays["about"].tobytes(), newest_format=_FORMAT), arrays["weights"]

    def _model_file(self, finished: bool) -> Path:
        return self.folder / (_FINISHED if finished else _IN_TRAINING)
