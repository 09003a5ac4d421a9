"""Our rounds beside the paper's."""

from collections.abc import Sequence
from dataclasses import dataclass

from pocketfed.federated.runs.folder import Run
from pocketfed.paper_tables.presets import Entry
from pocketfed.sweeps.results import CellResult
from pocketfed.sweeps.summary import best_rate


@dataclass(frozen=True, eq=False)
class Comparison:
    entry: Entry
    result: CellResult

    @property
    def reported(self) -> dict[float, int | None]:
        """The paper's rounds to each target accuracy, where they are at hand."""
        return dict(zip(self.entry.problem.targets, self.entry.reported or (), strict=False))

    @property
    def measured(self) -> dict[float, float | None]:
        """Ours. For central SGD each minibatch counts as a round, as it would if it were sent."""
        crossings = {target: self.result.rounds_to(target) for target in self.targets}
        return {target: rounds and rounds * self.steps_per_round for target, rounds in crossings.items()}

    @property
    def targets(self) -> list[float]:
        last = self.result.cell.training.target_accuracy
        if last is None:
            return list(self.entry.problem.targets)
        return [*(target for target in self.entry.problem.targets if target < last), last]

    @property
    def steps_per_round(self) -> int:
        if self.entry.fraction is not None:
            return 1
        examples = Run(self.result.best.trial.path).manifest().scale.largest_client
        return self.result.cell.training.steps_for(int(examples))


def table(comparisons: Sequence[Comparison]) -> list[list[str]]:
    """A heading, then a row for each cell and target."""
    rows = [["C", "E", "B", "data", "target", "paper", "ours", "speed-up", "best rate", "best accuracy"]]
    for each in comparisons:
        accuracy = each.result.best.best_accuracy
        for target in each.targets:
            reported = each.reported.get(target)
            rows.append(
                [
                    *each.entry.keys.values(),
                    f"{100 * target:g}%",
                    f"{reported:,}" if reported else "not reached" if target in each.reported else "",
                    _ours(each, target),
                    _speed_up(each, comparisons, target),
                    best_rate(each.result),
                    "-" if accuracy is None else f"{accuracy:.2%}",
                ]
            )
    return rows


def _ours(comparison: Comparison, target: float) -> str:
    result, rounds = comparison.result, comparison.measured[target]
    if rounds is not None:
        return f"{rounds:,.0f}" + " so far" * bool(result.unfinished)
    if all(standing.diverged for standing in result.standings):
        return "diverged"
    furthest = max(standing.rounds for standing in result.standings)
    if not furthest:
        return "not run"
    return "unfinished" if result.unfinished else f">{furthest * comparison.steps_per_round:,}"


def _speed_up(comparison: Comparison, comparisons: Sequence[Comparison], target: float) -> str:
    """Over FedSGD with the same share of clients and the same partition."""
    entry, rounds = comparison.entry, comparison.measured[target]
    for other in comparisons:
        is_alike = (other.entry.fraction, other.entry.partition) == (entry.fraction, entry.partition)
        if is_alike and other.entry.is_fedsgd and other is not comparison:
            baseline = other.measured[target]
            return f"{baseline / rounds:.1f}x" if baseline and rounds else ""
    return ""
