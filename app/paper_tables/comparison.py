"""Sets our rounds beside the paper's, and estimates how long the remaining runs will take."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pocketfed.core.experiment import Experiment
from pocketfed.federated.aggregator import quota_for
from pocketfed.federated.round_metrics import Observer
from pocketfed.federated.runs.folder import Run
from pocketfed.paper_tables.presets import Entry
from pocketfed.runtime.local_update import local_update
from pocketfed.runtime.pool import usable_cores
from pocketfed.runtime.signatures import Runtime
from pocketfed.sweeps.results import CellResult
from pocketfed.sweeps.summary import best_rate
from pocketfed.workstation import prepare

_PROBE_EXAMPLES = 300


@dataclass(frozen=True, eq=False)
class Comparison:
    """One of the paper's experiments, and our result for it."""

    entry: Entry
    result: CellResult

    @property
    def reported(self) -> dict[float, int | None]:
        """The paper's rounds to each target accuracy, where they are at hand."""
        return dict(zip(self.entry.problem.targets, self.entry.reported or (), strict=False))

    @property
    def measured(self) -> dict[float, float | None]:
        """Our rounds to each target. For central SGD, each minibatch counts as a round."""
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


def comparison_table(comparisons: Sequence[Comparison]) -> list[list[str]]:
    """Returns a heading, then a row for each cell and target."""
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
    if all(trial_result.diverged for trial_result in result.trial_results):
        return "diverged"
    furthest = max(trial_result.rounds for trial_result in result.trial_results)
    if not furthest:
        return "not run"
    return "unfinished" if result.unfinished else f">{furthest * comparison.steps_per_round:,}"


def _speed_up(comparison: Comparison, comparisons: Sequence[Comparison], target: float) -> str:
    """Returns the speed-up over FedSGD with the same share of clients and the same partition."""
    entry, rounds = comparison.entry, comparison.measured[target]
    for other in comparisons:
        is_alike = (other.entry.fraction, other.entry.partition) == (entry.fraction, entry.partition)
        if is_alike and other.entry.is_fedsgd and other is not comparison:
            baseline = other.measured[target]
            return f"{baseline / rounds:.1f}x" if baseline and rounds else ""
    return ""


@dataclass(frozen=True)
class _Speed:
    """The seconds that one core takes for a client's epoch and for an evaluation."""

    client_epoch: float
    evaluation: float
    clients: int


def estimate(comparisons: Sequence[Comparison], *, threads: int | None) -> str:
    """Says how long the unfinished runs will take, from a moment's training on this machine."""
    cores = min(threads or usable_cores(), usable_cores())
    speeds: dict[object, _Speed] = {}
    seconds, runs = 0.0, 0
    for each in comparisons:
        for trial_result in each.result.unfinished:
            experiment, training = trial_result.trial.experiment, trial_result.trial.training
            kind = training.batch_size, experiment.settings.data.clients
            if kind not in speeds:
                speeds[kind] = _measure(experiment.changed({"training.epochs": 1}))
            speed = speeds[kind]
            cohort = quota_for(experiment.settings, eligible=speed.clients).goal
            work = training.epochs * speed.client_epoch * cohort / min(cores, cohort)
            expected = min(each.result.last_round, each.reported.get(each.targets[-1]) or training.rounds)
            scoring = speed.evaluation / cores / training.evaluate_every
            seconds += max(0, expected - trial_result.rounds) * (work + scoring)
            runs += 1
    if not runs:
        return "every run is done"
    return (
        f"{runs:,} runs to do: about {_duration(seconds)} on {cores} core{'s' * (cores > 1)}, if each takes "
        "the paper's rounds; Ctrl-C stops them, and the same command resumes"
    )


def _duration(seconds: float) -> str:
    for unit, length in ("days", 86_400), ("hours", 3600), ("minutes", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return "a minute"


def _measure(experiment: Experiment) -> _Speed:
    setup = prepare(experiment, Observer())
    from pocketfed.models.compiler.compile import compile_model

    federation, spec, training = setup.federation, setup.learner.spec, setup.settings.training
    runtime = Runtime(compile_model(setup.learner), spec)
    weights, sizes = spec.flatten(setup.learner.initial_weights), federation.sizes
    largest = max(sizes, key=sizes.__getitem__)
    examples, test = federation.client(largest, spec).take(slice(_PROBE_EXAMPLES)), federation.test(spec)
    assert test is not None, "the paper's datasets all have one"
    scored = test.take(slice(_PROBE_EXAMPLES))
    training_time = _seconds(
        lambda: local_update(
            runtime, weights, examples, training, federation.schema, client="", round_number=1
        )
    )
    scoring_time = _seconds(lambda: runtime.evaluate(weights, scored))
    return _Speed(
        training_time / len(examples) * float(np.mean(list(sizes.values()))),
        scoring_time / len(scored) * len(test),
        len(sizes),
    )


def _seconds(work: Callable[[], object]) -> float:
    work()  # The first call also allocates.
    started = time.thread_time()
    work()
    return time.thread_time() - started
