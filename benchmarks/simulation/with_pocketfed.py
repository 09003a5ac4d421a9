"""Time `pocketfed.simulate`, and write down the work that it did for the peers to repeat."""

import argparse
import contextlib
from pathlib import Path

from work import MODELS, Case, Stopwatch, parts, times_evaluation

import pocketfed
from pocketfed.core.settings import ModelSettings, Settings
from pocketfed.federated.metrics import MetricSet
from pocketfed.federated.metrics.score import score_on_all_cores
from pocketfed.inputs.federation import load_federation
from pocketfed.runtime.local_update import epochs_of
from pocketfed.runtime.pool import RuntimePool

# The clients in a round, the examples to score, and how many times as many rounds as asked for.
SIZES = {"2nn": (10, 10_000, 4), "cnn": (10, 2000, 1), "char-lstm": (16, 200, 1)}


class Enough(Exception):
    pass


class Timing(pocketfed.Observer):
    """Stops before the experiment's last round, which is the only one that would be evaluated."""

    def __init__(self, rounds: int) -> None:
        self.stopwatch, self._rounds = Stopwatch(), rounds

    def round_done(self, metrics: pocketfed.RoundMetrics) -> None:
        self.stopwatch.round_done()
        if metrics.round == self._rounds:
            raise Enough


def experiment_for(name: str, arguments: argparse.Namespace) -> pocketfed.Experiment:
    model, batch_size, sizes = parts(name)
    clients, test_examples, repeats = SIZES[model]
    if model == "char-lstm":
        data = {"name": "shakespeare", "partition": "iid" if sizes == "equal" else "natural"}
    else:
        data = {"name": "mnist", "imbalance": 0.0 if sizes == "equal" else 1.0}
    data["dir"] = str(arguments.data / data["name"])
    data["max_clients"] = max(2, round(clients * arguments.scale))
    data["max_test_examples"] = round(test_examples * arguments.scale)
    rounds = 2 + arguments.rounds * repeats
    training = {"rounds": rounds, "evaluate_every": rounds, "fraction": 1.0}
    training |= {"batch_size": batch_size, "learning_rate": MODELS[model]}
    experiment = pocketfed.Experiment(Settings(model=ModelSettings(name=model)))
    return experiment.changed({"data": data, "training": training})


def measure(name: str, arguments: argparse.Namespace) -> None:
    experiment, out = experiment_for(name, arguments), arguments.folder / f"{name}.run"
    training = experiment.settings.training
    timing = Timing(training.rounds - 1)
    with contextlib.suppress(Enough):
        pocketfed.simulate(experiment, out, observer=timing)

    run, federation = pocketfed.Run(out), load_federation(experiment)
    plan, weights = run.plan(), run.checkpoint().weights
    spec = plan.manifest.model
    test = federation.test(spec)
    with RuntimePool(plan.model_graph, spec) as pool:
        timing.stopwatch.finish(
            lambda: score_on_all_cores(pool, weights, test, MetricSet.of(plan.manifest)).loss,
            arguments.folder / f"{name}.pocketfed.json",
            times_evaluation=times_evaluation(name),
        )
    clients = [federation.client(client, spec) for client in federation.sizes]
    orders = [
        [
            next(epochs_of(size, training, client=client, round_number=number)).order
            for client, size in federation.sizes.items()
        ]
        for number in range(1, training.rounds)
    ]
    pairs = [(examples.x, examples.y) for examples in clients]
    Case(name, *parts(name)[:2], plan.initial_weights, pairs, orders, (test.x, test.y)).write(
        arguments.folder
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rounds", type=int, required=True)
    parser.add_argument("--scale", type=float, required=True)
    arguments = parser.parse_args()
    for name in arguments.cases:
        measure(name, arguments)
