"""A device as its page sees it: requests come in, and a description of its state goes out.

Inside is an ordinary `Device` with a `LocalWorker`, as in `pocketfed device --forever`.
"""

import collections
import contextlib
import functools
import itertools
import json
import logging
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from pocketfed.broker.protocol.topics import Topics
from pocketfed.broker.protocol.transfer import Blob
from pocketfed.broker.transport.address import Access
from pocketfed.broker.transport.connection import LoginError
from pocketfed.core.errors import PocketfedError, reporting_shortages
from pocketfed.core.names import checked_name
from pocketfed.edge_client.assignment import Assignment, TaskResult
from pocketfed.edge_client.browser.interpreter import BrowserInterpreter
from pocketfed.edge_client.browser.motion import Reading, as_rows, as_table, why_not_sensed
from pocketfed.edge_client.browser.own_data import OwnData
from pocketfed.edge_client.browser.transport import BrowserLoop, interrupted_by
from pocketfed.edge_client.device import Device
from pocketfed.edge_client.plans import LoadedPlan, PlanCache, TrainedModel, read_trained
from pocketfed.edge_client.state import DeviceState, ModelWriter
from pocketfed.edge_client.worker import LocalWorker
from pocketfed.runtime.litert import use_runtime
from pocketfed.runtime.manifest import BlobRef, Manifest

_MOST_PREDICTIONS = 20
_LOG_LINES = 30

log = logging.getLogger("pocketfed")


class _Plans(PlanCache):
    """Refuses what needs a library that no browser has. `current` is the plan that was last loaded."""

    current: LoadedPlan | None = None

    def load(self, ref: BlobRef, fetched: Blob | None) -> LoadedPlan | BlobRef:
        if isinstance(plan := super().load(ref, fetched), LoadedPlan):
            schema = plan.manifest.schema  # Grey images, and CIFAR-10's cropped ones, come as arrays.
            has_photos = schema.image_shape[2:] == (3,) and schema.crop is None
            needs = {"secure aggregation": plan.aggregator.is_secure, "photos": has_photos}
            if lacking := " and ".join(name for name, is_needed in needs.items() if is_needed):
                raise PocketfedError(f"it uses {lacking}, which this page does not support")
            self.current = plan
        return plan


class _Writer(ModelWriter):
    """Has no timer thread. The phone flushes it once `due` has passed."""

    due: float | None = None

    def flush_later(self, seconds: float) -> None:
        self.due = time.monotonic() + seconds


class _Worker(LocalWorker):
    """Shows the page which task is being done, and which round was last trained."""

    assignment: Assignment | None = None
    trained_round: int | None = None

    def perform(self, assignment: Assignment, content: bytes) -> TaskResult | None:
        self.assignment = assignment
        try:
            result = super().perform(assignment, content)
        finally:
            self.assignment = None
        if result is not None and assignment.task.kind == "train":
            self.trained_round = assignment.task.round
        return result


class _LogLines(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: collections.deque[str] = collections.deque(maxlen=_LOG_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())


class Phone:
    """`host` is the object from page/worker.js. All that is kept lies in `folder`."""

    def __init__(self, host: Any, folder: str, login: str) -> None:
        use_runtime(SimpleNamespace(Interpreter=functools.partial(BrowserInterpreter, host.litert)))
        self._host, self._access = host, Access(**json.loads(login))
        self._state, self._data = DeviceState(Path(folder) / "state"), OwnData(Path(folder) / "data")
        self._plans, self._writer = _Plans(self._state), _Writer(self._state)
        self._loop: BrowserLoop | None = None
        self._worker: _Worker | None = None
        self._model: TrainedModel | None = None
        self._predictor: Any = None
        self._is_stale, self._shown = True, ""
        self._facts: dict[str, Any] = {}
        self._log = _LogLines()
        log.setLevel(logging.INFO)
        log.addHandler(self._log)

    def serve(self) -> None:
        """Serves the connection, and tells the page of any change. It may interrupt any other method."""
        if self._loop is not None:
            self._loop.serve()
        if (view := json.dumps(self._view())) != self._shown:
            self._host.show(view)
            self._shown = view

    def work(self) -> bool:
        """Does the next piece of slow work, if there is one."""
        plan = self._plans.current
        with interrupted_by(self.serve, self._host):
            if self._is_stale:
                self._is_stale = False
                self._take_stock()
            elif self._writer.due is not None and time.monotonic() >= self._writer.due:
                self._writer.due, self._is_stale = None, not self._state.has_model(finished=True)
                self._writer.flush_or_warn()
            elif self._loop is None or not self._loop.run_job():
                return False
        if self._loop is not None:
            self._loop.finish_job()
        self._is_stale |= self._plans.current is not plan
        return True

    def request(self, name: str, values: str, *content: Any) -> str:
        """Does what the owner asks. Returns JSON with its `result`, or with the `fault` to show."""
        action: Callable[..., object] = getattr(self, f"_on_{name}")
        arguments = [*json.loads(values), *(each.to_bytes() for each in content)]
        try:
            with reporting_shortages():
                return json.dumps({"result": action(*arguments)})
        except PocketfedError as fault:
            return json.dumps({"fault": self._data.without_folder(str(fault))})

    def _on_join(self) -> None:
        self._on_leave()
        name = checked_name(self._access.id or "", "device id")
        self._worker = _Worker(
            device=name,
            data=self._data.examples,
            plans=self._plans,
            writer=self._writer,
            may_train=lambda: bool(self._host.mayTrain()),
            on_release=self._note_release,
        )
        device = Device(self._worker, topics=Topics(self._access.fleet), device=name, forever=True)
        self._loop = BrowserLoop(device, self._access, self._host)

    def _on_leave(self) -> None:
        if self._loop is not None:
            self._loop.close()
        self._loop = self._worker = self._plans.current = None
        self._is_stale = True

    def _on_reconnect(self) -> None:
        if self._loop is not None:
            self._loop.reconnect_soon()

    def _on_add(self, name: str, content: bytes) -> None:
        self._data.add(name, content)
        self._note_new_data()

    def _on_record(self, label: str, readings: Sequence[Reading]) -> None:
        self._data.add_recording(label, as_table(readings, label, self._needed_manifest().schema))
        self._note_new_data()

    def _on_remove(self, name: str) -> None:
        self._data.remove(name)
        self._note_new_data()

    def _on_sense(self, readings: Sequence[Reading]) -> dict[str, Any] | None:
        """Returns the newest prediction that these live readings complete."""
        predictor, rows = self._loaded_predictor(), as_rows(readings, self._needed_model().manifest.schema)
        predictions = [prediction for row in rows for prediction in predictor.feed(row)]
        return _described(predictions[-1]) if predictions else None

    def _on_predict(self, name: str, content: bytes) -> list[dict[str, Any]]:
        path = Path("/tmp") / Path(name).name  # In memory, and never saved.
        path.write_bytes(content)
        try:
            with interrupted_by(self.serve, self._host):
                predictions = itertools.islice(self._loaded_predictor().stream(path), _MOST_PREDICTIONS)
                return list(map(_described, predictions))
        except PocketfedError as fault:
            raise PocketfedError(str(fault).replace(str(path), name)) from fault
        finally:
            path.unlink()

    def _note_release(self, round_number: int) -> None:
        self._is_stale = True

    def _note_new_data(self) -> None:
        self._is_stale = True
        if self._worker is not None and self._plans.current is not None:
            with interrupted_by(self.serve, self._host):
                self._worker.check_data()  # The device itself would look only at its next heartbeat.

    def _needed_model(self) -> TrainedModel:
        if self._model is None:
            raise PocketfedError("there is no model on this phone yet")
        return self._model

    def _needed_manifest(self) -> Manifest:
        return (self._plans.current or self._needed_model()).manifest

    def _loaded_predictor(self) -> Any:
        if self._predictor is None:
            with interrupted_by(self.serve, self._host):
                self._predictor = self._host.predictor(str(self._state.folder))
        return self._predictor

    def _take_stock(self) -> None:
        """Describes the plan, the data and the model again, after a change to any of them."""
        earlier, self._model, plan = self._model, None, self._plans.current
        with contextlib.suppress(PocketfedError):  # There is none yet.
            self._model = read_trained(self._state.folder)
        model = self._model
        if not (earlier and model and earlier.weights.tobytes() == model.weights.tobytes()):
            self._predictor = None
        manifest = self._needed_manifest() if plan or model else None
        self._facts = {
            "plan": manifest and _plan_facts(manifest),
            "data": self._data.summary(manifest),
            "model": model
            and {
                "round": model.round,
                "isReleased": model.is_finished,
                "senses": why_not_sensed(model.manifest.schema) is None,
                "score": self._data.score(model, plan),
            },
        }

    def _view(self) -> dict[str, Any]:
        loop, worker, fault = self._loop, self._worker, self._loop and self._loop.fault
        doing = worker and worker.assignment
        return self._facts | {
            "isJoined": loop is not None and not loop.is_closed,
            "isConnected": loop is not None and loop.machine.is_connected,
            "hasPlan": self._plans.current is not None,
            "task": doing
            and {"kind": doing.task.kind, "round": doing.task.round, "progress": round(doing.progress, 2)},
            "trainedRound": worker and worker.trained_round,
            "fault": fault and {"isLogin": isinstance(fault, LoginError), "message": _message(fault)},
            "log": list(map(self._data.without_folder, self._log.lines)),
        }


def _plan_facts(manifest: Manifest) -> dict[str, Any]:
    schema = manifest.schema
    can_record = why_not_sensed(schema) is None and bool(schema.label_names or not schema.label)
    return {
        "isPrivate": manifest.uses_dp,
        "canRecord": can_record,
        "whyNotRecord": why_not_sensed(schema) if schema.kind == "signal" else None,
        "labels": schema.label_names if can_record else (),
    }


def _described(prediction: Any) -> dict[str, Any]:
    return {"row": prediction.row, "label": prediction.label, "confidence": prediction.confidence}


def _message(fault: Exception) -> str:
    return str(fault) if isinstance(fault, PocketfedError) else "".join(traceback.format_exception(fault))
