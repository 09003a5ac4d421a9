"""Writing the last model to the state folder, without making training wait or wearing out an SD card."""

import logging
import threading

from pocketfed.core.arrays import Vector
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.edge_client.device_state import DeviceState, KeptModel
from pocketfed.runtime.manifest import BlobRef

_DELAY_SECONDS = 2.0

log = logging.getLogger("pocketfed")


class Keeper:
    """Of the models that arrive within the delay, only the last is written."""

    def __init__(self, state: DeviceState) -> None:
        self._state = state
        self._waiting: tuple[KeptModel, Vector, dict[BlobRef, bytes]] | None = None
        self._noted: tuple[KeptModel, Vector] | None = None
        self._writing = threading.Lock()
        self._has_failed = False

    def keep(self, kept: KeptModel, weights: Vector, plan: dict[BlobRef, bytes]) -> None:
        if self._noted is not None and self._noted[0] == kept and self._noted[1] is weights:
            return
        self._noted = kept, weights
        with self._writing:
            if self._waiting is None:
                timer = threading.Timer(_DELAY_SECONDS, self.flush_or_warn)
                timer.daemon = True
                timer.start()
            self._waiting = kept, weights, plan

    def keep_finished(self, kept: KeptModel, weights: Vector, plan: dict[BlobRef, bytes]) -> None:
        with self._writing:
            self._waiting = None
            self._write(kept, weights, plan, finished=True)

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

    def _write(self, kept: KeptModel, weights: Vector, plan: dict[BlobRef, bytes], *, finished: bool) -> None:
        with explained(f"cannot keep the model in {self._state.folder}"):
            self._state.keep_model(kept, weights, plan, finished=finished)
