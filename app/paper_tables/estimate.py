"""How long a table will take, from a moment's training on this machine."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pocketfed.core.experiment import Experiment
from pocketfed.federated.aggregator import quota_for
from pocketfed.federated.round_metrics import Observer
from pocketfed.paper_tables.comparison import Comparison
from pocketfed.runtime.local_update import local_update
from pocketfed.runtime.pool import usable_cores
from pocketfed.runtime.signatures import Runtime
from pocketfed.workstation import prepare

_PROBE_EXAMPLES = 300


@dataclass(frozen=True)
class Pace:
    """Seconds of one core."""

    client_epoch: float
    evaluation: float
    clients: int


def estimate(comparisons: Sequence[Comparison], *, threads: int | None) -> str:
    cores = min(threads or usable_cores(), usable_cores())
    paces: dict[object, Pace] = {}
    seconds, runs = 0.0, 0
    for each in comparisons:
        for standing in each.result.unfinished:
            experiment, training = standing.trial.experiment, standing.trial.training
            kind = training.batch_size, experiment.settings.data.clients
            if kind not in paces:
                paces[kind] = _measure(experiment.changed({"training.epochs": 1}))
            pace = paces[kind]
            cohort = quota_for(experiment.settings, eligible=pace.clients).goal
            work = training.epochs * pace.client_epoch * cohort / min(cores, cohort)
            expected = min(each.result.last_round, each.reported.get(each.targets[-1]) or training.rounds)
            scoring = pace.evaluation / cores / training.evaluate_every
            seconds += max(0, expected - standing.rounds) * (work + scoring)
            runs += 1
    if not runs:
        return "every run is done"
    return (
        f"{runs:,} runs to do: about {duration(seconds)} on {cores} core{'s' * (cores > 1)}, if each takes "
        "the paper's rounds; Ctrl-C stops them, and the same command resumes"
    )


def duration(seconds: float) -> str:
    for unit, length in ("days", 86_400), ("hours", 3600), ("minutes", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return "a minute"


def _measure(experiment: Experiment) -> Pace:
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
    return Pace(
        training_time / len(examples) * float(np.mean(list(sizes.values()))),
        scoring_time / len(scored) * len(test),
        len(sizes),
    )


def _seconds(work: Callable[[], object]) -> float:
    work()  # The first call also allocates.
    started = time.thread_time()
    work()
    return time.thread_time() - started
