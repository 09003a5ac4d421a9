"""Judging devices' answers as they arrive. Each `judge` says why an answer is rejected, or takes it."""

import math

from pocketfed.broker.protocol.messages import Answer
from pocketfed.core.errors import PocketfedError
from pocketfed.federated.aggregators.mean import Tally, is_float32
from pocketfed.federated.backend import RunningMean
from pocketfed.federated.compression.payload import decode_vector
from pocketfed.federated.privacy.mechanism import Mechanism
from pocketfed.runtime.model_spec import ModelSpec
from pocketfed.runtime.signatures import Score


class Updates:
    def __init__(self, tally: Tally, spec: ModelSpec, mechanism: Mechanism | None) -> None:
        self.mean = RunningMean(spec.size if mechanism is None else mechanism.size)
        self._tally, self._spec, self._mechanism = tally, spec, mechanism

    def judge(self, device: str, answer: Answer, content: bytes) -> str | None:
        try:
            update = decode_vector(content, self._spec)
        except PocketfedError as fault:
            return str(fault)
        if self._mechanism is not None:  # Clipped here, so that the bound holds whatever a device sends.
            self.mean.add(self._mechanism.contribution(update), loss=0.0, weight=1.0)
            return None
        if answer.examples == 0:
            return "malformed: it was trained on no examples"
        loss = math.nan if answer.loss is None else answer.loss
        if (admitted := self._tally.admit(device, update, examples=answer.examples, loss=loss)) is None:
            return self._tally.rejected[device]
        self.mean.add(admitted, loss=loss, weight=self._tally.weights[device])
        return None


class Scores:
    def __init__(self, spec: ModelSpec) -> None:
        self._has_accuracy = spec.task != "regression"
        self.by_device: dict[str, Score] = {}

    def judge(self, device: str, answer: Answer, content: bytes) -> str | None:
        if answer.examples == 0:  # It has no rows to hold back.
            return None
        if answer.loss is None or not is_float32(answer.loss):
            return "not finite: its loss is NaN or infinity"
        if (answer.accuracy is not None) != self._has_accuracy:
            return "malformed: its accuracy does not suit the task"
        self.by_device[device] = Score(answer.loss, answer.accuracy, answer.examples)
        return None
