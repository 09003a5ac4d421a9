"""Precision, recall, F1 and balanced accuracy, and the confusion matrix."""

import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from pocketfed.core.arrays import Array
from pocketfed.federated.metrics.base import (
    STEADY,
    Figure,
    Figures,
    Metric,
    Outputs,
    Sums,
    are_counts,
    is_imbalanced,
    positive_class,
    share_noise,
)
from pocketfed.inputs.encoding import class_labels

MOST_MATRIX_CLASSES = 50
MOST_CLASSES = 1000


class Confusion(Metric):
    """With two classes, the figures are the positive class's. With more, they are means over the classes.

    `confusion` has a row for each true class. A model with too many classes for that sends `classes`, which
    is the matrix's row totals, column totals and diagonal.
    """

    shown: ClassVar = {
        "balanced_accuracy": Figure("balanced accuracy", ".2%", steady_within=STEADY),
        "precision": Figure("precision", steady_within=STEADY),
        "recall": Figure("recall", steady_within=STEADY),
        "f1": Figure("F1", steady_within=2 * STEADY),  # It rests on the rows of one class.
    }

    def sizes(self) -> Mapping[str, int]:
        classes = self.spec.classes
        if self.spec.task == "tokens" or not classes or classes > MOST_CLASSES:
            return {}
        return {"confusion": classes**2} if classes <= MOST_MATRIX_CLASSES else {"classes": 3 * classes}

    def sums(self, outputs: Outputs) -> Mapping[str, ArrayLike]:
        classes, chances = self.spec.classes or 0, outputs.predictions
        labels = outputs.examples.y.ravel().astype(np.intp)
        answers = (chances > 0.5 if self.spec.task == "binary" else chances.argmax(-1)).ravel()
        if classes <= MOST_MATRIX_CLASSES:
            return {"confusion": np.bincount(labels * classes + answers, minlength=classes**2)}
        kinds = labels, answers, labels[labels == answers]
        return {"classes": np.concatenate([np.bincount(kind, minlength=classes) for kind in kinds])}

    def figures(self, sums: Sums) -> Figures:
        return _figures(*_margins(sums))

    def baselines(self, sums: Sums) -> Figures:
        support, _, _ = _margins(sums)
        is_commonest = np.arange(len(support)) == support.argmax()
        return _figures(support, is_commonest * support.sum(), is_commonest * support)

    def noise(self, sums: Sums, baselines: Figures) -> Figures:
        support, answered, hits = _margins(sums)
        errors = [share_noise(hit / count, count) for hit, count in zip(hits, support, strict=True) if count]
        f1 = share_noise(
            self.figures(sums)["f1"], (support + answered)[_counted(support, answered)].sum() / 2
        )
        return {"balanced_accuracy": math.hypot(*errors) / len(errors), "f1": f1}

    def headline(self, sums: Sums) -> tuple[str, ...]:
        return ("accuracy", "balanced_accuracy") if is_imbalanced(_margins(sums)[0]) else ()

    def is_possible(self, sums: Sums) -> bool:
        if "confusion" in sums:
            return are_counts(sums["confusion"], sums["count"])
        support, answered, hits = _margins(sums)
        totals_agree = are_counts(np.stack([support, answered]), sums["count"])
        return totals_agree and bool(((hits >= 0) & (hits <= np.minimum(support, answered))).all())

    def rows(self, sums: Sums) -> Mapping[str, Figures]:
        support, answered, hits = _margins(sums)
        columns = {"labels": support, "predicted": answered, **_per_class(support, answered, hits)}
        return {
            name: {figure: values[at] for figure, values in columns.items()}
            for at, name in enumerate(class_labels(self.schema, self.spec))
        }


def matrix(sums: Sums) -> Array | None:
    """The confusion matrix, where there is one."""
    counts = sums.get("confusion")
    return None if counts is None else counts.reshape(math.isqrt(len(counts)), -1)


def class_recalls(sums: Sums) -> Array | None:
    """The accuracy on each class's rows, unless there are too many classes."""
    return _per_class(*_margins(sums))["recall"] if sums.keys() & {"confusion", "classes"} else None


def _margins(sums: Sums) -> tuple[Array, Array, Array]:
    """How often each class is the label, the answer, and both."""
    if (counts := matrix(sums)) is not None:
        return counts.sum(1), counts.sum(0), counts.diagonal()
    support, answered, hits = sums["classes"].reshape(3, -1)
    return support, answered, hits


def _per_class(support: Array, answered: Array, hits: Array) -> dict[str, Array]:
    totals = {"precision": answered, "recall": support, "f1": (support + answered) / 2}
    return {name: hits / np.where(total > 0, total, 1) for name, total in totals.items()}


def _counted(support: Array, answered: Array) -> Array:
    """The classes that precision, recall and F1 cover."""
    return np.array([positive_class(support)]) if len(support) == 2 else np.flatnonzero(support + answered)


def _figures(support: Array, answered: Array, hits: Array) -> Figures:
    columns, counted = _per_class(support, answered, hits), _counted(support, answered)
    means = {name: values[counted].sum() / len(counted) for name, values in columns.items()}
    return {"balanced_accuracy": columns["recall"].sum() / np.count_nonzero(support), **means}
