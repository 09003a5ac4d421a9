"""Keeps a device's personal model up to date: the release in use, adapted to the device's own data."""

import hashlib
import logging
import threading
from collections.abc import Callable
from typing import Self

from pocketfed.core.errors import PocketfedError, explained
from pocketfed.edge_client.assignment import Abandoned
from pocketfed.edge_client.plans import read_released
from pocketfed.edge_client.state import DeviceState, PersonalRecord
from pocketfed.federated.compression.levels import PublishedModel
from pocketfed.federated.personalization import personalize
from pocketfed.inputs.local import LocalData
from pocketfed.runtime.signatures import Runtime

_POLL_SECONDS = 0.5

log = logging.getLogger("pocketfed")


class Personalizer:
    """Works on a thread of its own, from the state folder alone, so it needs no broker.

    It looks for work when it starts and after each `wake`. It pauses while the fleet's tasks hold `busy`,
    which also guards `data`, and while the owner does not allow training.
    """

    def __init__(
        self,
        state: DeviceState,
        data: LocalData,
        busy: threading.Lock,
        *,
        device: str,
        threads: int,
        may_train: Callable[[], bool],
        on_change: Callable[[], None],
    ) -> None:
        self._state, self._data, self._busy, self._device, self._threads = state, data, busy, device, threads
        self._may_train, self._on_change = may_train, on_change
        self._woken, self._finishing, self._stopping = threading.Event(), threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="pocketfed-personalizer", daemon=True)

    def __enter__(self) -> Self:
        self.wake()
        self._thread.start()
        return self

    def __exit__(self, fault: type[BaseException] | None, *_: object) -> None:
        """After a run that has finished, this waits until its model has been adapted."""
        (self._finishing if fault is None else self._stopping).set()
        try:
            self._thread.join()
        finally:
            self._stopping.set()

    def wake(self) -> None:
        self._woken.set()

    def _run(self) -> None:
        while not self._stopping.is_set() and (not self._finishing.is_set() or self._woken.is_set()):
            if self._woken.wait(_POLL_SECONDS):
                self._woken.clear()
                try:
                    with explained("its graph failed", RuntimeError, ValueError, MemoryError):
                        self._adapt()
                except Abandoned:
                    pass
                except PocketfedError as fault:
                    log.warning("cannot personalise the model: %s", fault)

    def _adapt(self) -> None:
        with self._busy:
            if not self._state.has_model(finished=True):
                return
            shared, stamp = read_released(self._state), hashlib.sha256()
            manifest = shared.manifest
            stamp.update(repr(self._data.stamp(manifest.schema)).encode())
            record = PersonalRecord(release=PublishedModel.of(shared.weights).id, data=stamp.hexdigest())
            if (kept := self._state.personal_model()) is not None and kept[0] == record:
                return
            split = self._data.load(manifest.schema, manifest.model)
        if not split.validation:
            raise PocketfedError("this device has no validation rows to say whether that helps")
        self._pause(0.0)
        runtime = Runtime(shared.graph, manifest.model, threads=self._threads)
        adapted = personalize(
            runtime,
            manifest,
            shared.weights,
            split.train,
            split.validation,
            client=self._device,
            on_progress=self._pause,
        )
        with explained(f"cannot keep it in {self._state.folder}"):
            self._state.keep_personal(record, adapted.weights)
        verdict = "does not help" if adapted.weights is None else "helps, so the result is now in use"
        log.info("adapting the model of round %d to this device's data %s", shared.round, verdict)
        self._on_change()

    def _pause(self, share: float) -> None:
        """Waits for its turn. A newer release, or the device's end, calls the work off."""
        while not (self._woken.is_set() or self._stopping.is_set()):
            if self._may_train():
                with self._busy:
                    return
            self._stopping.wait(_POLL_SECONDS)
        raise Abandoned
