"""Use a trained model on raw rows, images, arrays or text, with no network and no TensorFlow.

It prints CSV: the file, the row, the prediction and, for a class, its probability.
"""

import csv
import itertools
import logging
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from pocketfed.cli.options import Argument, Option
from pocketfed.cli.progress import showing_notices
from pocketfed.core.arrays import Array
from pocketfed.core.errors import explained
from pocketfed.edge_client.plans import read_trained
from pocketfed.edge_client.state import find_state
from pocketfed.inputs.encoding import class_labels, encode_inputs
from pocketfed.inputs.formats.labels import in_label_units
from pocketfed.inputs.formats.named import describe_outputs, for_predicting, row_positions
from pocketfed.inputs.formats.text import token_text
from pocketfed.inputs.parsing.categories import as_cell
from pocketfed.inputs.reading import RawInputs, read_inputs
from pocketfed.runtime.model_spec import PADDING_TOKEN
from pocketfed.runtime.signatures import Runtime

_ROWS_AT_ONCE = 256

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Prediction:
    """The answer for one example.

    `label` is a class's name, a quantity in the label's own units, or the character that follows a line of
    text; it is a list where each example has several labels. `confidence` is the probability of a single
    class. `outputs` holds all the probabilities, or all the quantities. `others` holds the label that
    each further output of the model gives, by that output's name.
    """

    file: Path | None
    row: int
    label: str | float | list[str] | list[float]
    confidence: float | None
    outputs: Array = field(repr=False)
    others: Mapping[str, str | float | list[str] | list[float]] = field(default_factory=dict)


class Predictor:
    """A trained model, loaded once. It needs no network and no TensorFlow. Use it from one thread at a time.

    `model` is a run folder or a device's state folder: by default, the one that `device` uses for `fleet`.
    `round` is the round that the model comes from, and `is_finished` whether its run has ended.
    """

    def __init__(self, model: str | Path | None = None, *, fleet: str | None = None) -> None:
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

    def __call__(self, data: RawInputs) -> list[Prediction]:
        return list(self.stream(data))

    def stream(self, data: RawInputs) -> Iterator[Prediction]:
        """Yield one prediction at a time, so that a large table need not fit in memory."""
        for inputs in read_inputs(data, self._schema):
            with explained(inputs.file or "the examples"):
                x = encode_inputs(inputs.x, self._schema, self._spec)
            for start in range(0, len(x), _ROWS_AT_ONCE):
                part = slice(start, start + _ROWS_AT_ONCE)
                outputs, others = self._outputs(x[part])
                for row, answer, scores, extra in zip(
                    inputs.rows[part], self._answers(outputs), outputs, others, strict=True
                ):
                    yield Prediction(inputs.file, row, *answer, scores, extra)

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


def predict(
    data: Annotated[RawInputs, Option("PATH", "a file or a folder", type=Path)],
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
) -> list[Prediction]:
    """Return a trained model's predictions for raw `data`, which is encoded as the training data was.

    `data` is a file or a folder; an array of examples; one row of a table, as a dict; or a list of such rows,
    of paths, or of lines. `model` and `fleet` are as for `Predictor`, which is quicker for many calls.
    """
    return Predictor(model, fleet=fleet)(data)


def main(data: Path, model: Path | None, fleet: str | None) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    with showing_notices():
        predictions = Predictor(model, fleet=fleet).stream(data)
        first = list(itertools.islice(predictions, 1))  # So that a file that does not fit prints no header.
        writer.writerow(
            [
                "file",
                "row",
                "prediction",
                "confidence",
                *(as_cell(name) for each in first for name in each.others),
            ]
        )
        writer.writerows(map(_cells, itertools.chain(first, predictions)))


def _cells(prediction: Prediction) -> list[str | int]:
    confidence = "" if prediction.confidence is None else f"{prediction.confidence:.4f}"
    answer, *others = map(_answer_cell, (prediction.label, *prediction.others.values()))
    return [as_cell(str(prediction.file)), prediction.row, answer, confidence, *others]


def _answer_cell(answer: str | float | list[str] | list[float]) -> str:
    labels = answer if isinstance(answer, list) else [answer]
    return " ".join(as_cell(label) if isinstance(label, str) else f"{label:.8g}" for label in labels)
