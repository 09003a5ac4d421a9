"""What `safe` costs in accuracy and saves in upload, over pairs of runs that differ only in compression.

    python benchmarks/compression/safe_accuracy.py --data DIR --out RUNS mnist mnist-two-devices wisdm

A run's accuracy is the mean of its last three evaluations. Runs in RUNS are resumed.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import pocketfed

sys.path.append(str(Path(__file__).parents[1] / "fleet"))
from harness import mnist

SEEDS = range(10)


def experiment_for(case: str, arguments: argparse.Namespace) -> pocketfed.Experiment:
    if case == "wisdm":  # As `init` writes it.
        if not (folder := arguments.out / "wisdm").exists():
            pocketfed.init(folder, data=arguments.data / "wisdm" / "wisdm.csv", label="class", client="user")
        return pocketfed.read_experiment(folder).changed({"training.evaluate_every": 5})
    two = {"data__max_clients": 2, "training__fraction": 1.0} if case == "mnist-two-devices" else {}
    return mnist(arguments.data, training__rounds=40, training__evaluate_every=4, **two)


def measure(case: str, arguments: argparse.Namespace) -> None:
    experiment, accuracy, upload = experiment_for(case, arguments), {}, {}
    for level in "none", "safe":
        runs = [
            pocketfed.simulate(
                experiment.changed({"compression.level": level, "training.seed": seed}),
                arguments.out / f"{case}_{level}_{seed}",
                threads=arguments.threads,
            ).metrics()
            for seed in SEEDS
        ]
        accuracy[level] = 100 * np.mean(
            [[m.test_accuracy for m in run if m.test_accuracy][-3:] for run in runs], axis=1
        )
        upload[level] = sum(metrics.bytes_up for run in runs for metrics in run)
    loss = accuracy["none"] - accuracy["safe"]
    print(
        f"{case}: {accuracy['none'].mean():.2f}% with none, {accuracy['safe'].mean():.2f}% with safe; "
        f"loses {loss.mean():.2f} ± {loss.std(ddof=1) / len(loss) ** 0.5:.2f} points (standard error); "
        f"uploads {upload['none'] / upload['safe']:.1f} times less",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="+", choices=["mnist", "mnist-two-devices", "wisdm"])
    parser.add_argument("--data", type=Path, required=True, help="a folder that holds mnist/ and wisdm/")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--threads", type=int)
    parsed = parser.parse_args()
    for name in parsed.cases:
        measure(name, parsed)
