"""Anomaly detection without labels: the fleet's threshold, and a figure that a mere copier cannot win."""

import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from pocketfed.core.arrays import Array, Examples
from pocketfed.core.randomness import uniforms
from pocketfed.federated.metrics.base import Figure, Figures, Metric, Outputs, Sums, are_counts

FLAGGED_SHARE = 0.01  # Of the validation examples, at most so many score above the threshold.
_EDGES = np.geomspace(1e-8, 1e4, 12 * 32 + 1)  # Each bin is 7.5% wider than the last.
# An error below this, in units of an input's variance, counts as none, so a copier has a contrast of 1.
_NEGLIGIBLE = 1e-3


class AnomalyScores(Metric):
    """The `threshold` comes from a histogram of the scores.

    Reconstruction loss is lowest for a model that copies whatever it is given, which detects nothing. So a
    model is judged by its `contrast`: how many times higher an example scores once noise as strong as the
    inputs' own variation is added, as a geometric mean.
    """

    shown: ClassVar = {"contrast": Figure("contrast", ".3g"), "threshold": Figure("threshold", ".3g")}
    baseline_name = "a constant score"
    needs_predictions = False

    def sizes(self) -> Mapping[str, int]:
        return {"anomaly_scores": len(_EDGES), "contrast": 2} if self.schema.is_anomaly else {}

    def sums(self, outputs: Outputs) -> Mapping[str, ArrayLike]:
        x = np.asarray(outputs.examples.x)
        noise = (uniforms(x.size, "contrast").reshape(x.shape) - 0.5) * math.sqrt(12)
        noisy = (x + noise).astype(np.float32)
        scores, disturbed = outputs.loss / x[0].size, outputs.loss_of(Examples(noisy, noisy)) / x[0].size
        logs = np.log((disturbed.astype(np.float64) + _NEGLIGIBLE) / (scores + _NEGLIGIBLE))
        bins = np.searchsorted(_EDGES[:-1], scores)
        return {
            "anomaly_scores": np.bincount(bins, minlength=len(_EDGES)),
            "contrast": [logs.sum(), logs @ logs],
        }

    def figures(self, sums: Sums) -> Figures:
        counts = sums["anomaly_scores"]
        return {"contrast": np.exp(sums["contrast"][0] / counts.sum()), "threshold": _threshold(counts)}

    def baselines(self, sums: Sums) -> Figures:
        return {"contrast": 1.0}

    def noise(self, sums: Sums, baselines: Figures) -> Figures:
        count = sums["anomaly_scores"].sum()
        mean, mean_square = sums["contrast"] / count
        return {"contrast": np.exp(mean) * np.sqrt(max(mean_square - mean**2, 0) / count)}

    def headline(self, sums: Sums) -> tuple[str, ...]:
        return ("threshold", "contrast")

    def is_possible(self, sums: Sums) -> bool:
        count = sums["count"] / math.prod(self.spec.label_shape)
        return are_counts(sums["anomaly_scores"], count) and bool(abs(sums["contrast"][0]) <= 100 * count[0])


def _threshold(counts: Array) -> float:
    """The upper edge of the first bin that leaves at most FLAGGED_SHARE of the scores above it."""
    return float(_EDGES[np.searchsorted(np.cumsum(counts), (1 - FLAGGED_SHARE) * counts.sum())])
