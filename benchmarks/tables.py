"""Compares what unedited `init`, `simulate` and `predict` learn from tables with central boosted trees.

Usage: python benchmarks/tables.py DATA [NAME ...]

DATA holds the first five tables, laid out as in TABLES. The last three come with scikit-learn, and had no
part in choosing the defaults. The trees train on the clients' pooled training rows, and get the same columns.
Both are scored on the clients' validation rows.
"""

import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import average_precision_score

import pocketfed
from pocketfed.core.arrays import Array
from pocketfed.inputs.federation import Federation, load_federation
from pocketfed.inputs.formats.table import to_csv
from pocketfed.inputs.formats.table_columns import encode_columns
from pocketfed.inputs.formats.time_blocks import Role

# Columns are dropped only where they would not be known when predicting.
TABLES: dict[str, dict[str, Any]] = {
    "wisdm": {"data": "wisdm/wisdm.csv", "label": "class", "client": "user"},
    "penguins": {"data": "penguins/penguins.csv", "label": "species"},
    "machine-faults": {
        "data": "machine-faults/ai4i2020.csv",
        "label": "Machine_failure",
        "drop": ["TWF", "HDF", "PWF", "OSF", "RNF"],
    },
    "parkinsons": {
        "data": "parkinsons/parkinsons_updrs.data",
        "label": "total_UPDRS",
        "client": "subject#",
        "drop": ["motor_UPDRS"],
    },
    "air-quality": {"data": "air-quality/AirQualityUCI.csv", "label": "CO(GT)"},
}
UNSEEN = {
    "diabetes": lambda: datasets.load_diabetes(scaled=False),
    "breast-cancer": datasets.load_breast_cancer,
    "digits": datasets.load_digits,
}


def options_for(name: str, data: Path, folder: Path) -> dict[str, Any]:
    if name in TABLES:
        return TABLES[name] | {"data": data / TABLES[name]["data"]}
    table = UNSEEN[name]()
    rows, header = np.column_stack([table.data, table.target]), ",".join([*table.feature_names, "target"])
    np.savetxt(folder / "table.csv", rows, "%.10g", ",", header=header, comments="")
    return {"data": folder / "table.csv", "label": "target"}


def network_outputs(experiment: Path, federation: Federation, folder: Path) -> Array:
    run = pocketfed.simulate(experiment, folder / "run", threads=1)
    last = run.metrics()[-1]  # `predict` uses the best round, which these same rows chose.
    print(f"  last round: loss {last.test_loss}, accuracy {last.test_accuracy}", file=sys.stderr)
    held = federation.source.examples.take(federation.is_validation)
    (folder / "held.csv").write_bytes(to_csv(held, federation.schema, federation.source.spellings))
    answers = pocketfed.predict(folder / "held.csv", model=run.path)
    return np.array([each.outputs if federation.schema.label_names else each.label for each in answers])


def tree_and_baseline_outputs(federation: Federation) -> tuple[Array, Array]:
    examples, trains = federation.source.examples, federation.roles == Role.TRAINING
    x = np.column_stack(
        [
            values if column.scaling else encode_columns(values[:, None], [column])
            for column, values in zip(federation.schema.columns, examples.x.T, strict=False)
        ]
    )
    held, y = x[federation.is_validation], examples.y[trains]
    if federation.schema.label_names:
        classifier = HistGradientBoostingClassifier(random_state=0).fit(x[trains], y)
        return classifier.predict_proba(held), np.tile(np.bincount(y) / len(y), (len(held), 1))
    regressor = HistGradientBoostingRegressor(random_state=0).fit(x[trains], y)
    return regressor.predict(held), np.full(len(held), y.mean())


def score(name: str, outputs: Array, y: Array) -> tuple[str, float]:
    if outputs.ndim == 1:
        return "R²", float(1 - np.square(outputs - y).mean() / y.var())
    if name == "machine-faults":
        return "average precision", float(average_precision_score(y, outputs[:, 1]))
    return "accuracy", float((outputs.argmax(axis=1) == y).mean())


def main(data: str, *names: str) -> None:
    print(
        "| Table | Validation rows | Score | Baseline | Trees | pocketfed | Distance closed |\n"
        + "|---" * 7
        + "|"
    )
    shares = []
    for name in names or (*TABLES, *UNSEEN):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            experiment = pocketfed.init(folder, **options_for(name, Path(data), folder)).experiment
            federation = load_federation(pocketfed.read_experiment(experiment))
            y = federation.source.examples.y[federation.is_validation]
            outputs = (
                network_outputs(experiment, federation, folder),
                *tree_and_baseline_outputs(federation),
            )
        (metric, ours), (_, trees), (_, baseline) = (score(name, each, y) for each in outputs)
        shares.append((ours - baseline) / (trees - baseline))
        cells = (
            f"{name} | {len(y):,} | {metric} | {baseline:.3f} | {trees:.3f} | {ours:.3f} | {shares[-1]:.0%}"
        )
        print(f"| {cells} |", flush=True)
    print(f"Median: {statistics.median(shares):.0%}. Least: {min(shares):.0%}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
