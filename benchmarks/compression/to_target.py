"""Bytes to a target accuracy on MNIST: `max` against plain float32 FedAvg at its best learning rate.

    python benchmarks/compression/to_target.py --data DIR --out RUNS 2nn-iid 2nn-shards cnn-iid

Each figure is the mean of three seeds, with 100 clients, C=0.1, E=1 and B=10. Runs in RUNS are resumed.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import pocketfed
from pocketfed.cli.progress import print_table

sys.path.append(str(Path(__file__).parents[1] / "fleet"))
from harness import mnist

SEEDS = 0, 1, 2
MOMENTUM = {"server.optimizer": "momentum", "server.momentum": 0.5}
# The target, the most rounds, the rates tried for plain FedAvg, and the rate that goes with momentum.
CASES = {
    "2nn-iid": (0.97, 100, (0.147, 0.215, 0.316, 0.464), 0.215),
    "2nn-shards": (0.97, 400, (0.1, 0.147, 0.215, 0.316), 0.1),
    "cnn-iid": (0.99, 90, (0.1, 0.215), None),
}


def measure(case: str, arguments: argparse.Namespace, changes: dict) -> np.ndarray:
    """Mean rounds, MB up and MB down, or infinity as soon as a seed misses the target."""
    (model, partition), (target, rounds, _, _) = case.split("-"), CASES[case]
    experiment = mnist(
        arguments.data,
        model__name=model,
        data__partition=partition,
        training__target_accuracy=target,
        training__rounds=rounds,
    )
    figures = []
    for seed in SEEDS:
        out = arguments.out / "_".join(map(str, [case, *changes.values(), seed]))
        try:
            run = pocketfed.simulate(
                experiment.changed(changes | {"training.seed": seed}), out, threads=arguments.threads
            )
        except pocketfed.DivergedError:
            return np.full(3, np.inf)
        metrics = run.metrics()
        if metrics[-1].test_accuracy < target:
            return np.full(3, np.inf)
        figures.append(
            [len(metrics), sum(m.bytes_up for m in metrics) / 1e6, sum(m.bytes_down for m in metrics) / 1e6]
        )
    return np.mean(figures, axis=0)


def compare(case: str, arguments: argparse.Namespace) -> None:
    _, _, rates, with_momentum = CASES[case]
    rows = {
        f"none, rate {rate}": measure(case, arguments, {"training.learning_rate": rate}) for rate in rates
    }
    best_rate, plain = min(zip(rates, rows.values(), strict=True), key=lambda pair: pair[1][1])
    most = {"compression.level": "max"}
    rows[f"max, rate {best_rate}"] = measure(case, arguments, {"training.learning_rate": best_rate} | most)
    if with_momentum:
        changes = {"training.learning_rate": with_momentum} | MOMENTUM
        rows[f"none, momentum, rate {with_momentum}"] = measure(case, arguments, changes)
        rows[f"max, momentum, rate {with_momentum}"] = measure(case, arguments, changes | most)
    table = [[case, "rounds", "MB up", "MB down", "times less up", "times less in all"]]
    for title, found in rows.items():
        savings = plain[1] / found[1], plain[1:].sum() / found[1:].sum()
        table.append([title, *(f"{figure:.4g}" for figure in (*found, *savings))])
    print_table(table)
    print(flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--data", type=Path, required=True, help="a folder that holds mnist/")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--threads", type=int)
    parsed = parser.parse_args()
    for name in parsed.cases:
        compare(name, parsed)
