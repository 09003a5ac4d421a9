"""Windows, forecasts and anomalies on real data: unedited `init`, `export`, devices on Mosquitto, `predict`.

Usage: python benchmarks/signals/quality.py DATA [CASE ...] [--simulate]

DATA holds watch/watch.csv.gz, occupancy/ and machine-faults/ai4i2020.csv. --simulate leaves the fleet out.
"""

import argparse
import csv
import gzip
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score

import pocketfed

sys.path.append(str(Path(__file__).parents[2]))
from tests.support.brokers import Mosquitto
from tests.support.fleets import POCKETFED, Commands


def train(folder: Path, simulate: bool, **options: object) -> pocketfed.Predictor:
    """Returns the model as one of the devices holds it."""
    print(*pocketfed.init(folder, **options).findings, sep="\n", file=sys.stderr)
    if simulate:
        return pocketfed.Predictor(pocketfed.simulate(folder, folder / "run", threads=1).path)
    pocketfed.export(folder, folder / "plan")
    files = pocketfed.split(folder, folder / "split").clients
    with Mosquitto.open_to_all(folder) as broker, Commands(folder) as commands:
        devices = [commands.device(name, path, "--broker", broker.url) for name, path in files.items()]
        serve = [*POCKETFED, "serve", folder / "plan", "--broker", broker.url, "--out", folder / "run"]
        subprocess.run(serve, check=True, capture_output=True)
        for device in devices:
            device.wait(120)
    return pocketfed.Predictor(folder / f"state-{next(iter(files.values())).stem}")


def write(path: Path, rows: list[list[str]]) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def watch(data: Path, folder: Path, simulate: bool, *, left_out: tuple[str, ...] = ()) -> str:
    with gzip.open(data / "watch" / "watch.csv.gz", "rt") as file:
        header, *rows = csv.reader(file)
    pauses = [at for at in range(1, len(rows)) if abs(int(rows[at][1]) - int(rows[at - 1][1])) > 1000]
    sample, test = [header], [header]
    for start, end in itertools.pairwise([0, *pauses, len(rows)]):
        cut = (start if rows[start][0] in left_out else end) if left_out else end - (end - start) // 5
        sample += rows[start:cut]
        test += rows[cut:end]
    model = train(
        folder, simulate, data=write(folder / "sample.csv", sample), label="activity", client="user"
    )
    answers = model(write(folder / "test.csv", [row[:-1] for row in test]))
    accuracy = np.mean([answer.label == test[answer.row - 1][-1] for answer in answers])
    return f"accuracy {accuracy:.1%} on {len(answers):,} windows"


def new_people(data: Path, folder: Path, simulate: bool) -> str:
    return watch(data, folder, simulate, left_out=("9", "10"))


def co2(data: Path, folder: Path, simulate: bool) -> str:
    logs = data / "occupancy"
    model = train(folder, simulate, data=logs / "datatraining.txt", label="CO2", task="forecast", horizon=60)
    results = []
    for name in "datatest2.txt", "datatest.txt":
        values = np.loadtxt(logs / name, delimiter=",", skiprows=1, usecols=5)
        answers = [answer for answer in model(logs / name) if answer.row - 2 + 60 < len(values)]
        now = np.array([answer.row - 2 for answer in answers])
        forecasts = {
            "predict": [answer.label for answer in answers],
            "last value": values[now],
            "undamped": [answer.outputs[0] for answer in answers],
        }
        errors = {key: np.sqrt(np.mean((each - values[now + 60]) ** 2)) for key, each in forecasts.items()}
        results.append(f"{name}: RMSE " + ", ".join(f"{key} {error:.1f}" for key, error in errors.items()))
    return "; ".join(results)


def machines(data: Path, folder: Path, simulate: bool) -> str:
    with (data / "machine-faults" / "ai4i2020.csv").open(encoding="utf-8-sig") as file:
        header, *rows = (row[:9] for row in csv.reader(file))
    failed = np.array([row[8] == "1" for row in rows])
    is_test = failed | (np.random.default_rng(0).random(len(rows)) < 0.2)
    sample, test = (
        write(folder / name, [row[:8] for row in (header, *itertools.compress(rows, chosen))])
        for name, chosen in (("sample.csv", ~is_test), ("test.csv", is_test))
    )
    answers = train(folder, simulate, data=sample, task="anomaly")(test)
    truth, flagged = failed[is_test], np.array([answer.label == "anomaly" for answer in answers])
    x = np.array([[*row[3:8], *(row[2] == kind for kind in "LMH")] for row in rows], float)
    forests = [
        np.mean(
            [roc_auc_score(truth, -forest.fit(z[~is_test]).score_samples(z[is_test])) for forest in seeds]
        )
        for z in (x, x[:, :5])
        for seeds in [[IsolationForest(random_state=seed) for seed in range(5)]]
    ]
    return (
        f"ROC AUC {roc_auc_score(truth, [answer.score for answer in answers]):.3f}; isolation forest "
        f"{forests[0]:.3f}, or {forests[1]:.3f} on the numbers alone; flags {flagged[truth].mean():.1%} of "
        f"failures and {flagged[~truth].mean():.1%} of healthy rows"
    )


CASES = {"watch": watch, "new-people": new_people, "co2": co2, "machines": machines}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--simulate", action="store_true")
    arguments = parser.parse_args()
    for case in arguments.cases or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"{case}: {CASES[case](arguments.data, Path(scratch), arguments.simulate)}", flush=True)
