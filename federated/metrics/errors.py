"""RMSE, MAE and R² of quantities in the label's own units, and their baselines."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from pocketfed.core.arrays import Array
from pocketfed.federated.metrics.base import Figure, Figures, Metric, Outputs, Sums
from pocketfed.inputs.formats.labels import in_label_units

MOST_OUTPUTS = 1000
_TERMS = 6  # Count, squared error, absolute error, label, squared label, and scaled squared error.


class _ErrorSums(Metric):
    """The sums for each output of some `answers`. A figure is the mean over the outputs."""

    name: ClassVar[str]

    @abstractmethod
    def answers(self, outputs: Outputs) -> Array:
        """Scaled as the labels are, and in their shape."""

    @property
    def _columns(self) -> int:
        """More outputs than this, such as an image's pixels, count as one."""
        outputs = math.prod(self.spec.label_shape)
        return outputs if outputs <= MOST_OUTPUTS else 1

    def sizes(self) -> Mapping[str, int]:
        return (
            {self.name: _TERMS * self._columns}
            if self.spec.task == "regression" and not self.schema.is_anomaly
            else {}
        )

    def sums(self, outputs: Outputs) -> Mapping[str, ArrayLike]:
        scaled = outputs.examples.y.astype(np.float64)
        answers = self.answers(outputs).reshape(scaled.shape)
        labels = in_label_units(scaled, self.schema)
        errors = in_label_units(answers, self.schema) - labels
        centred = labels - in_label_units(np.zeros_like(scaled[:1]), self.schema)  # Or squares lose digits.
        terms = np.ones_like(errors), errors**2, abs(errors), centred, centred**2, (answers - scaled) ** 2
        return {self.name: [term.reshape(-1, self._columns).sum(0) for term in terms]}

    def is_possible(self, sums: Sums) -> bool:
        count, squared, absolute, label, label_squared, loss = sums[self.name].reshape(_TERMS, -1)
        room = count * 1.000001  # No mean's square is above the mean of the squares.
        return bool(
            (count * len(count) == sums["count"]).all()
            and min(squared.min(), absolute.min(), label_squared.min(), loss.min()) >= 0
            and (absolute**2 <= room * squared).all()
            and (squared <= 1.000001 * absolute**2).all()
            and (label**2 <= room * label_squared).all()
        )

    def _per_output(self, sums: Sums) -> dict[str, Array]:
        count, squared, absolute, *_ = sums[self.name].reshape(_TERMS, -1)
        variance = self._variance(sums)
        # A label that never varies has no R² as such. Like scikit-learn, give 1 if it is met, and else 0.
        r2 = np.where(variance > 0, 1 - squared / count / variance, squared == 0)
        return {"rmse": np.sqrt(squared / count), "mae": absolute / count, "r2": r2}

    def _variance(self, sums: Sums) -> Array:
        count, _, _, label, label_squared, _ = sums[self.name].reshape(_TERMS, -1)
        variance = label_squared / count - (label / count) ** 2
        return np.where(variance > 1e-10 * label_squared / count, variance, 0)


class Errors(_ErrorSums):
    name = "errors"
    shown: ClassVar = {
        "rmse": Figure("RMSE", ".4g", is_error=True),
        "mae": Figure("MAE", ".4g", is_error=True),
        "r2": Figure("R²", steady_within=0.1),
    }

    def answers(self, outputs: Outputs) -> Array:
        return outputs.predictions

    def figures(self, sums: Sums) -> Figures:
        return {name: values.mean() for name, values in self._per_output(sums).items()}

    def noise(self, sums: Sums, baselines: Figures) -> Figures:
        """That of the paired difference of squared errors, if the model's errors have no pattern."""
        r2, count = self.figures(sums)["r2"], sums[self.name][0]
        return {"r2": 2 * np.sqrt((1 - r2) * abs(r2 - baselines.get("r2", 0.0)) / count)}

    def headline(self, sums: Sums) -> tuple[str, ...]:
        return ("rmse", "r2")

    def rows(self, sums: Sums) -> Mapping[str, Figures]:
        columns = self._per_output(sums)
        return {
            f"output {at + 1}": {figure: values[at] for figure, values in columns.items()}
            for at in range(self._columns if self._columns > 1 else 0)
        }


class BaselineErrors(_ErrorSums):
    """The errors of a rule with no model. A subclass gives its `name`, `baseline_name` and `answers`."""

    needs_predictions = False

    def figures(self, sums: Sums) -> Figures:
        return {}

    def baselines(self, sums: Sums) -> Figures:
        count, *_, loss = sums[self.name].reshape(_TERMS, -1)
        means = {name: values.mean() for name, values in self._per_output(sums).items()}
        return {"loss": loss.sum() / count.sum(), **means}


class MeanBaseline(BaselineErrors):
    """Always answering the mean.

    For RMSE and R² it is the mean of the scored rows, which no other constant beats. MAE cannot be summed
    about a mean that is not known yet, so it and the loss are those of the training rows' mean.
    """

    name, baseline_name = "mean_errors", "the mean"

    def answers(self, outputs: Outputs) -> Array:
        return np.zeros(outputs.examples.y.shape)

    def baselines(self, sums: Sums) -> Figures:
        variance = self._variance(sums)
        of_training_mean = super().baselines(sums) if self.schema.label_scalings else {}
        return {**of_training_mean, "rmse": np.sqrt(variance).mean(), "r2": np.mean(variance == 0)}
