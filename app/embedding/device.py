"""A device that runs in the background of a program, which gives it examples and asks it for predictions."""

import logging
import threading
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from numpy.typing import ArrayLike

from pocketfed.broker.transport.address import resolve_access
from pocketfed.commands.predict import Prediction, Predictor
from pocketfed.edge_client.runner import DeviceOptions, run_device
from pocketfed.embedding.examples import ExampleLog
from pocketfed.inputs.reading import RawInputs

log = logging.getLogger(__name__)


class _Stopped(Exception):
    pass


class BackgroundDevice:
    """Takes part in a fleet on a thread of its own, from `start` until `stop`, or inside a `with` block.

    It is `pocketfed device --forever`, and takes the arguments of `pocketfed.device`. It trains on the
    examples that are given to `add`, of which it keeps the newest `max_bytes` in its state folder.
    `on_release` is called, on the device's thread, with the round of each model that goes into use.
    Any thread may call its methods.
    """

    def __init__(
        self,
        *,
        broker: str | None = None,
        id: str | None = None,
        join: str | Path | None = None,
        fleet: str | None = None,
        state: str | Path | None = None,
        threads: int = 1,
        when: Callable[[], bool] | None = None,
        secure_cohort: int | None = None,
        personalize: bool = False,
        on_release: Callable[[int], object] | None = None,
        max_bytes: int = 256 * 2**20,
    ) -> None:
        access = resolve_access(broker=broker, join=join, fleet=fleet)
        self._options = DeviceOptions.of(
            access,
            id,
            state,
            threads=threads,
            when=when,
            secure_cohort=secure_cohort,
            forever=True,
            personalize=personalize,
        )
        self.folder = self._options.state.folder
        self._examples = ExampleLog(self.folder / "examples", max_bytes=max_bytes)
        self._on_release = on_release
        self._thread: threading.Thread | None = None
        self._stopping, self._lock = threading.Event(), threading.Lock()
        self._predictor: Predictor | None = None
        self._fault: BaseException | None = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> Self:
        if self._thread is None:
            self._stopping.clear()
            self._thread = threading.Thread(target=self._run, name="pocketfed-device", daemon=True)
            self._thread.start()
        return self

    def stop(self) -> None:
        """Leaves the fleet. If a fault has ended the device, such as a denied login, this raises it."""
        self._stopping.set()
        thread, self._thread = self._thread, None
        if thread is not None and not threading.current_thread().name.startswith("pocketfed-"):
            thread.join()
        fault, self._fault = self._fault, None
        if fault is not None:
            raise fault

    def add(
        self, x: Mapping[str, object] | Sequence[Mapping[str, object]] | ArrayLike, y: ArrayLike | None = None
    ) -> None:
        """Adds labelled examples: rows of a table, each a dict with its label; or arrays `x` and `y`."""
        if y is None:
            self._examples.add_rows([x] if isinstance(x, Mapping) else list(typing.cast(Any, x)))
        else:
            self._examples.add_arrays(typing.cast(Any, x), y)

    @property
    def has_model(self) -> bool:
        """Whether a model has been released to this device, now or before the program started."""
        return self._options.state.has_model(finished=True)

    def predict(self, data: RawInputs) -> list[Prediction]:
        """What the model in use says about `data`, as for `pocketfed.predict`. It needs no network."""
        with self._lock:
            if self._predictor is None or not self._predictor.is_finished:
                self._predictor = Predictor(self.folder)
            return self._predictor(data)

    def _run(self) -> None:
        try:
            run_device(
                self._options,
                self._examples.folder,
                on_release=self._released,
                on_adapted=self._reload,
                on_tick=self._check,
            )
        except _Stopped:
            pass
        except Exception as fault:
            log.error("the device has stopped: %s", fault)
            self._fault = fault

    def _check(self) -> None:
        if self._stopping.is_set():
            raise _Stopped

    def _reload(self) -> None:
        with self._lock:
            self._predictor = None

    def _released(self, round_number: int) -> None:
        self._reload()
        try:
            if self._on_release is not None:
                self._on_release(round_number)
        except Exception:  # The program's fault must not take its device out of the fleet.
            log.exception("on_release failed")
