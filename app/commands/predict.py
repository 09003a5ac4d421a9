"""Use a trained model on raw rows, images, arrays or text, with no network and no TensorFlow.

It prints CSV: the file, the row, the prediction and, for a class, its probability. With --follow, or with
--data - for standard input, it prints each answer as soon as its readings have come.
"""

import csv
import itertools
import logging
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from pocketfed.cli.options import Argument, Option
from pocketfed.cli.progress import showing_notices
from pocketfed.core.arrays import Array
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.edge_client.plans import TrainedModel, read_trained
from pocketfed.edge_client.state import find_state
from pocketfed.inputs.encoding import class_labels, encode_inputs
from pocketfed.inputs.following import STANDARD_INPUT, follow_log
from pocketfed.inputs.formats.base import UnlabelledBlock
from pocketfed.inputs.formats.cutting import Cutter
from pocketfed.inputs.formats.labels import in_label_units
from pocketfed.inputs.formats.named import describe_outputs, for_predicting, row_positions
from pocketfed.inputs.formats.signal import WindowBlock, cut_records, to_predict
from pocketfed.inputs.formats.text import token_text
from pocketfed.inputs.parsing.categories import as_cell
from pocketfed.inputs.reading import RawInputs, read_inputs
from pocketfed.runtime.model_spec import PADDING_TOKEN
from pocketfed.runtime.signatures import Runtime
from pocketfed.runtime.track_record import TrackRecord

_ROWS_AT_ONCE = 256
_Records = dict[tuple[Path | None, float], TrackRecord]  # By file and client.

log = logging.getLogger(__name__)

Threshold = Annotated[
    float | None, Option("SCORE", "call anything above this an anomaly, in place of the fleet's threshold")
]


@dataclass(frozen=True, eq=False)
class Prediction:
    """The answer for one example.

    `label` is a class's name, a quantity in the label's own units, or the character that follows a line of
    text; it is a list where each example has several labels. `confidence` is the probability of a single
    class. `outputs` holds all the probabilities, or all the quantities. `others` holds the label that
    each further output of the model gives, by that output's name. A window's `row` is its last.

    A forecast's `outputs` are the model's own. Its `label` lies between those and the last values, and
    `confidence` says how near the model. An anomaly detector gives a `score`, and as `label` "anomaly",
    "normal", or "unknown" if it has no threshold.
    """

    file: Path | None
    row: int
    label: str | float | list[str] | list[float]
    confidence: float | None
    outputs: Array = field(repr=False)
    others: Mapping[str, str | float | list[str] | list[float]] = field(default_factory=dict)
    score: float | None = None


class Predictor:
    """A trained model, loaded once. It needs no network and no TensorFlow. Use it from one thread at a time.

    `model` is a run folder or a device's state folder: by default, the one that `device` uses for `fleet`.
    `round` is the round that the model comes from, and `is_finished` whether its run has ended.
    An anomaly detector's `threshold` is the one that its fleet learned, unless another is given.
    """

    def __init__(
        self, model: str | Path | None = None, *, fleet: str | None = None, threshold: float | None = None
    ) -> None:
        trained = read_trained(find_state(fleet) if model is None else Path(model))
        self.round, self.is_finished = trained.round, trained.is_finished
        log.log(logging.INFO if trained.is_finished else logging.WARNING, "using %s", trained.description)
        self._schema, self._spec = trained.manifest.schema, trained.manifest.model
        self._runtime, self._weights = Runtime(trained.graph, self._spec), trained.weights
        self._others = describe_outputs(self._schema, self._spec)
        self._positions = row_positions(self._schema, self._spec)
        self._schema, self._spec = for_predicting(self._schema, self._spec)
        self._continues_text = self._schema.kind == "text" and self._spec.task == "tokens"
        self._names = class_labels(self._schema, self._spec)
        if self._continues_text:
            self._names = tuple(map(token_text, range(len(self._names))))
        self.is_detector = self._schema.is_anomaly
        self.threshold = checked_threshold(trained, threshold)
        self._cutter, self._fed = Cutter(self._schema, labelled=False), 0
        self._fed_records: _Records = {}

    def __call__(self, data: RawInputs) -> list[Prediction]:
        return list(self.stream(data))

    def stream(self, data: RawInputs) -> Iterator[Prediction]:
        """Yield one prediction at a time, so that a large table need not fit in memory."""
        return self._predictions(read_inputs(data, self._schema), {})

    def feed(self, reading: Mapping[str, object]) -> list[Prediction]:
        """Take the next reading of a live signal, as a dict from column name to value.

        Returns the predictions that it completes: for a model of windows, often none.
        """
        if self._schema.window is None:
            blocks = [replace(block, rows=[self._fed]) for block in read_inputs(reading, self._schema)]
        else:
            cut = cut_records([reading], self._cutter, self._fed)
            blocks = [to_predict(None, cut)] if cut else []
        self._fed += 1
        return list(self._predictions(blocks, self._fed_records))

    def follow(self, log: str | Path) -> Iterator[Prediction]:
        """Yield the predictions for a table's rows, and then for each row that is added to it, without end.

        "-" stands for standard input, which is read until it ends.
        """
        return self._predictions(follow_log(Path(log), self._schema), {})

    def _predictions(self, blocks: Iterable[UnlabelledBlock], records: _Records) -> Iterator[Prediction]:
        for block in blocks:
            with explained(block.file or "the examples"):
                x = encode_inputs(block.x, self._schema, self._spec)
            for start in range(0, len(x), _ROWS_AT_ONCE):
                part = slice(start, start + _ROWS_AT_ONCE)
                inputs, rows = np.asarray(x[part]), block.rows[part]
                outputs, others = self._outputs(inputs)
                if self._schema.is_anomaly:
                    yield from self._verdicts(block.file, rows, inputs, outputs)
                elif self._schema.is_forecast and isinstance(block, WindowBlock):
                    yield from self._forecasts(block, start, outputs, records)
                else:
                    for row, answer, scores, extra in zip(
                        rows, self._answers(outputs), outputs, others, strict=True
                    ):
                        yield Prediction(block.file, row, *answer, scores, extra)

    def _verdicts(
        self, file: Path | None, rows: Sequence[int], x: Array, outputs: Array
    ) -> Iterator[Prediction]:
        scores = np.square(outputs.reshape(len(x), -1) - x.reshape(len(x), -1)).mean(axis=1).tolist()
        for row, score, expected in zip(rows, scores, outputs, strict=True):
            verdict = (
                "unknown" if self.threshold is None else "normal" if score <= self.threshold else "anomaly"
            )
            yield Prediction(file, row, verdict, None, expected, score=score)

    def _forecasts(
        self, block: WindowBlock, start: int, changes: Array, records: _Records
    ) -> Iterator[Prediction]:
        cut = block.cut
        for at, change in enumerate(changes.reshape(len(changes), -1), start):
            last, source = cut.examples.y[at], (block.file, cut.clients[at])
            if source not in records:
                records[source] = TrackRecord(self._schema.windowing.horizon, len(last))
            weights = records[source].weigh(cut.times[at], last, change)
            values = (last + weights * change).tolist()
            label = values[0] if len(values) == 1 else values
            yield Prediction(block.file, block.rows[at], label, float(weights.mean()), last + change)

    def _outputs(self, x: Array) -> tuple[Array, list[dict[str, Any]]]:
        whole = x if self._positions is None else x[:, self._positions]
        outputs, *rest = self._runtime.infer_all(self._weights, whole)
        answers = {each.name: each.answers(values) for each, values in zip(self._others, rest, strict=True)}
        others = [{name: column[row] for name, column in answers.items()} for row in range(len(x))]
        if self._continues_text:
            outputs = outputs[np.arange(len(x)), np.count_nonzero(x != PADDING_TOKEN, axis=1) - 1]
        return in_label_units(outputs, self._schema), others

    def _answers(
        self, outputs: Array
    ) -> Iterator[tuple[str | float | list[str] | list[float], float | None]]:
        if self._spec.task == "regression":
            for values in outputs.reshape(len(outputs), -1).tolist():
                yield (values[0] if len(values) == 1 else values), None
            return
        chances = np.stack([1 - outputs, outputs], axis=-1) if self._spec.task == "binary" else outputs
        chances = chances.reshape(len(outputs), -1, chances.shape[-1])
        for classes, best in zip(chances.argmax(-1).tolist(), chances.max(-1).tolist(), strict=True):
            names = [self._names[number] for number in classes]
            yield (names[0], best[0]) if len(names) == 1 else (names, None)


def checked_threshold(trained: TrainedModel, given: float | None) -> float | None:
    """Returns the threshold to use, and warns if an anomaly detector has none."""
    if given is not None and not trained.manifest.schema.is_anomaly:
        raise PocketfedError("--threshold is for anomaly detection, which this model does not do")
    if given is not None and not 0 <= given < math.inf:
        raise PocketfedError(f"--threshold must be a score of 0 or more, not {given}")
    if given is None and trained.threshold is None and trained.manifest.schema.is_anomaly:
        log.warning(
            "this model has no threshold, so it gives scores without verdicts: its run has not finished, or "
            "shared no scores, as under [privacy]; give one with --threshold"
        )
    return trained.threshold if given is None else given


def predict(
    data: Annotated[RawInputs, Option("PATH", "a file, a folder, or - for standard input", type=Path)],
    *,
    model: Annotated[
        str | Path | None,
        Argument(
            "MODEL", "a run folder or a device's state folder (default: this device's last finished model)"
        ),
    ] = None,
    fleet: Annotated[
        str | None, Option("NAME", "without MODEL, whose model to use (default: default)")
    ] = None,
    threshold: Threshold = None,
) -> list[Prediction]:
    """Return a trained model's predictions for raw `data`, which is encoded as the training data was.

    `data` is a file or a folder; an array of examples; one row of a table, as a dict; or a list of such rows,
    of paths, or of lines. `model` and `fleet` are as for `Predictor`, which is quicker for many calls.
    """
    return Predictor(model, fleet=fleet, threshold=threshold)(data)


def main(
    data: Path,
    model: Path | None,
    fleet: str | None,
    threshold: float | None,
    follow: Annotated[bool, Option("--follow", "go on as rows are added to the file, until Ctrl-C")] = False,
) -> None:
    writer, is_live = csv.writer(sys.stdout, lineterminator="\n"), follow or data == STANDARD_INPUT
    with showing_notices():
        predictor = Predictor(model, fleet=fleet, threshold=threshold)
        predictions = predictor.follow(data) if is_live else predictor.stream(data)
        first = list(itertools.islice(predictions, 1))  # So that a file that does not fit prints no header.
        others = [as_cell(name) for each in first for name in each.others] + ["score"] * predictor.is_detector
        writer.writerow(["file", "row", "prediction", "confidence", *others])
        for prediction in itertools.chain(first, predictions):
            writer.writerow(_cells(prediction))
            if is_live:
                sys.stdout.flush()


def _cells(prediction: Prediction) -> list[str | int]:
    confidence = "" if prediction.confidence is None else f"{prediction.confidence:.4f}"
    answer, *others = map(_answer_cell, (prediction.label, *prediction.others.values()))
    others += [] if prediction.score is None else [f"{prediction.score:.6g}"]
    return [as_cell(str(prediction.file)), prediction.row, answer, confidence, *others]


def _answer_cell(answer: str | float | list[str] | list[float]) -> str:
    labels = answer if isinstance(answer, list) else [answer]
    return " ".join(as_cell(label) if isinstance(label, str) else f"{label:.8g}" for label in labels)
