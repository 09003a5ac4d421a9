"""A device's state folder: the plans it has fetched, by hash, and the last model it received."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from pocketfed.models.data.examples import Vector
from pocketfed.models.errors import explained
from pocketfed.models.files import from_json, read_npz, to_json, to_npz, write_atomically
from pocketfed.models.plan.manifest import BlobRef
from pocketfed.models.records import Whole

_FORMAT: Literal[1] = 1
_MODEL, _BLOBS = "last-model.npz", "plans"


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

    def keep_model(self, kept: KeptModel, weights: Vector, plan: dict[BlobRef, bytes]) -> None:
        """Keep `weights` with the blobs of their `plan`, and only then let go of older plans."""
        for ref, content in plan.items():
            if not (self.folder / _BLOBS / ref.sha256).exists():
                self.keep(ref, content)
        arrays = {"about": np.frombuffer(to_json(kept), np.uint8), "weights": weights}
        write_atomically(self.folder / _MODEL, to_npz(named=arrays))
        needed = {ref.sha256 for ref in plan}
        for path in (self.folder / _BLOBS).glob("[0-9a-f]" * len(kept.plan.sha256)):
            if path.name not in needed:
                path.unlink(missing_ok=True)

    def model(self) -> tuple[KeptModel, Vector] | None:
        if not (self.folder / _MODEL).is_file():
            return None
        arrays = read_npz(self.folder / _MODEL)
        with explained(self.folder / _MODEL, KeyError):
            return from_json(KeptModel, arrays["about"].tobytes(), newest_format=_FORMAT), arrays["weights"]
