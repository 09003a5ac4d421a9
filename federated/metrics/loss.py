"""Loss and accuracy, which every device reports, and the label counts that give their baselines."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from pocketfed.federated.metrics.base import (
    STEADY,
    Figure,
    Figures,
    Metric,
    Outputs,
    Sums,
    are_counts,
    share_noise,
)
from pocketfed.runtime.model_spec import PADDING_TOKEN

MOST_COUNTED_CLASSES = 20_000


class Loss(Metric):
    """The mean loss of a label. An example may have several labels, and padding is not counted."""

    shown: ClassVar = {"loss": Figure("test loss", ".4g", is_error=True)}
    needs_predictions = False

    def sizes(self) -> Mapping[str, int]:
        return {"count": 1, "loss": 1}

    def sums(self, outputs: Outputs) -> Mapping[str, ArrayLike]:
        count = self.spec.labels_per_example(outputs.examples.y).sum()
        return {"count": count, "loss": outputs.loss.sum(dtype=np.float64)}

    def figures(self, sums: Sums) -> Figures:
        return {"loss": sums["loss"][0] / sums["count"][0]}

    def headline(self, sums: Sums) -> tuple[str, ...]:
        return ("loss",)

    def is_possible(self, sums: Sums) -> bool:
        return are_counts(sums["count"], sums["count"])


class Accuracy(Metric):
    shown: ClassVar = {"accuracy": Figure("accuracy", ".2%", steady_within=STEADY)}
    needs_predictions = False

    def sizes(self) -> Mapping[str, int]:
        return {} if self.spec.task == "regression" else {"correct": 1}

    def sums(self, outputs: Outputs) -> Mapping[str, ArrayLike]:
        return {"correct": outputs.correct.sum(dtype=np.float64)}

    def figures(self, sums: Sums) -> Figures:
        return {"accuracy": np.minimum(1.0, sums["correct"][0] / sums["count"][0])}

    def noise(self, sums: Sums, baselines: Figures) -> Figures:
        return {"accuracy": share_noise(self.figures(sums)["accuracy"], sums["count"][0])}

    def headline(self, sums: Sums) -> tuple[str, ...]:
        return ("accuracy",)

    def is_possible(self, sums: Sums) -> bool:
        return bool(0 <= sums["correct"][0] <= sums["count"][0])


class LabelCounts(Metric):
    """How often each class or token is the label."""

    baseline_name = "the commonest class"
    needs_predictions = False

    def sizes(self) -> Mapping[str, int]:
        classes = self.spec.classes
        return {"labels": classes} if classes and classes <= MOST_COUNTED_CLASSES else {}

    def sums(self, outputs: Outputs) -> Mapping[str, ArrayLike]:
        counts = np.bincount(outputs.examples.y.ravel().astype(np.intp), minlength=self.spec.classes or 0)
        if self.spec.task == "tokens":
            counts[PADDING_TOKEN] = 0
        return {"labels": counts}

    def figures(self, sums: Sums) -> Figures:
        return {}

    def baselines(self, sums: Sums) -> Figures:
        """The loss is that of answering each class's share as its probability."""
        shares = sums["labels"][sums["labels"] > 0] / sums["labels"].sum()
        return {"accuracy": shares.max(initial=0), "loss": abs((shares * np.log(shares)).sum())}

    def is_possible(self, sums: Sums) -> bool:
        return are_counts(sums["labels"], sums["count"])
