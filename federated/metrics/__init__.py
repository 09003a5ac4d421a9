"""Evaluation metrics, as named sums that add up across clients.

A client sends its sums, the server adds them, and each metric turns the totals into figures.
"""

from collections.abc import Mapping

from pocketfed.core.errors import PocketfedError
from pocketfed.core.records import suggestion
from pocketfed.federated.metrics.anomaly import AnomalyScores
from pocketfed.federated.metrics.base import Figure, Figures, Metric, Sums
from pocketfed.federated.metrics.confusion import Confusion
from pocketfed.federated.metrics.errors import Errors, MeanBaseline
from pocketfed.federated.metrics.forecast import LastValueBaseline
from pocketfed.federated.metrics.loss import Accuracy, LabelCounts, Loss
from pocketfed.federated.metrics.ranking import Ranking
from pocketfed.runtime.manifest import Manifest
from pocketfed.runtime.model_spec import ModelSpec
from pocketfed.runtime.schema import Schema

METRICS: list[type[Metric]] = [Loss, Accuracy, LabelCounts, Confusion, Ranking, Errors, MeanBaseline]
METRICS += [LastValueBaseline, AnomalyScores]

PERIODS = 6


def figure_of(name: str) -> Figure:
    return next((kind.shown[name] for kind in METRICS if name in kind.shown), None) or Figure(name, ".4g")


def merit(name: str, value: float) -> float:
    """A figure with the sign that makes higher better."""
    return -value if figure_of(name).is_error else value


class MetricSet:
    """The metrics that suit one model. `targets` are the figures that its run aims at.

    Sums are kept apart for some `parts` of the rows: consecutive periods if they are in time order, and
    otherwise alternate rows. Either way, the first half of the parts is independent of the second.
    """

    def __init__(self, spec: ModelSpec, schema: Schema, targets: Figures | None = None) -> None:
        self.spec, self.schema, self.targets = spec, schema, targets or {}
        self._sizes = {metric: sizes for kind in METRICS if (sizes := (metric := kind(spec, schema)).sizes())}
        self.all = tuple(self._sizes)
        self.sizes: Mapping[str, int] = {k: size for each in self._sizes.values() for k, size in each.items()}
        self.parts = PERIODS if schema.is_time_ordered else 2

    @classmethod
    def of(cls, manifest: Manifest) -> "MetricSet":
        return cls(manifest.model, manifest.schema, manifest.settings.training.targets)

    def having(self, sums: Sums) -> list[Metric]:
        """Those whose sums are among `sums`."""
        return [metric for metric, sizes in self._sizes.items() if sizes.keys() <= sums.keys()]

    def check_targets(self) -> None:
        known = [name for metric in self.all for name in metric.shown]
        for name, value in self.targets.items():
            if name not in known:
                advice = suggestion(name, known) or f"; choose from {', '.join(known)}"
                raise PocketfedError(f"training.target names {name!r:.60}, which this model lacks{advice}")
            figure = figure_of(name)
            if (figure.is_error and value < 0) or (figure.steady_within and value > 1):
                bound = "0 or more" if figure.is_error else "at most 1, as in 0.8"
                raise PocketfedError(f"training.target.{name} must be {bound}, not {value:g}")
