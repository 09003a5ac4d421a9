"""A forecast's baseline: repeating the last value."""

from collections.abc import Mapping

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.federated.metrics.base import Outputs
from pocketfed.federated.metrics.errors import BaselineErrors


class LastValueBaseline(BaselineErrors):
    """A forecast's label is the change from the last value, scaled about 0, so this answers 0."""

    name, baseline_name = "last_value_errors", "the last value"

    def sizes(self) -> Mapping[str, int]:
        return super().sizes() if self.schema.is_forecast else {}

    def answers(self, outputs: Outputs) -> Array:
        return np.zeros(outputs.examples.y.shape)
