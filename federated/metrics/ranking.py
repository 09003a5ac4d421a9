"""ROC AUC and average precision, from histograms of the logit of each class's probability."""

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

MOST_CLASSES = 20
_LIMIT = 17  # The logit beyond which a float32 probability is 1.
_BINS_OF_ONE, _BINS_OF_SEVERAL = 2048, 512


class Ranking(Metric):
    """With two classes, the figures are the positive class's. With more, each is ranked against the rest.

    `ranking` has, for each ranked class, a histogram of the other classes' rows and one of its own.
    """

    shown: ClassVar = {
        "roc_auc": Figure("ROC AUC", steady_within=STEADY),
        "average_precision": Figure("average precision", steady_within=STEADY),
    }

    @property
    def _shape(self) -> tuple[int, int, int]:
        classes = self.spec.classes or 0
        return (1, 2, _BINS_OF_ONE) if classes == 2 else (classes, 2, _BINS_OF_SEVERAL)

    def sizes(self) -> Mapping[str, int]:
        suits = self.spec.task != "tokens" and 2 <= (self.spec.classes or 0) <= MOST_CLASSES
        return {"ranking": int(np.prod(self._shape))} if suits else {}

    def sums(self, outputs: Outputs) -> Mapping[str, ArrayLike]:
        ranked, _, bins = self._shape
        labels = outputs.examples.y.reshape(-1, 1)
        chances = outputs.predictions.reshape(len(labels), -1)[:, -ranked:]
        logits = np.fmin(np.fmax(np.log(chances / (1 - chances)), -_LIMIT), _LIMIT)  # These also drop NaN.
        places = np.minimum(((logits + _LIMIT) * (bins / 2 / _LIMIT)).astype(np.intp), bins - 1)
        places += bins * (2 * np.arange(ranked) + (labels == np.arange(self.spec.classes or 0)[-ranked:]))
        return {"ranking": np.bincount(places.ravel(), minlength=ranked * 2 * bins)}

    def figures(self, sums: Sums) -> Figures:
        histograms = self._counted(sums)
        return {name: each.mean() for name, each in areas(histograms).items()} if len(histograms) else {}

    def baselines(self, sums: Sums) -> Figures:
        """One answer for every row puts them all in one bin."""
        tied = self._counted(sums).sum(-1, keepdims=True)
        return {name: each.mean() for name, each in areas(tied).items()} if len(tied) else {}

    def noise(self, sums: Sums, baselines: Figures) -> Figures:
        """A binomial interval over the positive rows (Boyd, Eng and Page, 2013)."""
        positives = self._counted(sums)[:, 1].sum()
        return {name: share_noise(value, positives) for name, value in self.figures(sums).items()}

    def headline(self, sums: Sums) -> tuple[str, ...]:
        support = sums["ranking"].reshape(self._shape)[0].sum(-1)
        is_rare = self.spec.classes == 2 and is_imbalanced(support) and support.all()
        return ("accuracy", "f1", "average_precision") if is_rare else ()

    def is_possible(self, sums: Sums) -> bool:
        return are_counts(sums["ranking"].reshape(self._shape[0], -1), sums["count"])

    def rows(self, sums: Sums) -> Mapping[str, Figures]:
        columns = areas(self._histograms(sums))
        return {
            name: {figure: values[at] for figure, values in columns.items()}
            for at, name in enumerate(class_labels(self.schema, self.spec))
        }

    def _histograms(self, sums: Sums) -> Array:
        """A pair for every class. The first of two classes has the second's, mirrored."""
        sent = sums["ranking"].reshape(self._shape)
        return np.concatenate([sent[:, ::-1, ::-1], sent]) if len(sent) == 1 else sent

    def _counted(self, sums: Sums) -> Array:
        """Those of the classes that the figures cover."""
        histograms = self._histograms(sums)
        if len(histograms) == 2:
            histograms = histograms[[positive_class(histograms[1].sum(-1))]]
        counted: Array = histograms[histograms.sum(-1).all(-1)]
        return counted


def areas(histograms: Array) -> dict[str, Array]:
    """Both figures, from histograms of shape [classes, negative or positive, bins of rising score]."""
    negatives, positives = histograms[:, 0, ::-1], histograms[:, 1, ::-1]
    false, true = negatives.cumsum(-1), positives.cumsum(-1)
    precision = true / np.maximum(true + false, 1e-300)
    return {
        "roc_auc": (negatives * (true - positives / 2)).sum(-1) / (true[:, -1] * false[:, -1]),
        "average_precision": (positives * precision).sum(-1) / true[:, -1],
    }
