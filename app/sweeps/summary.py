"""Writes a sweep's results as results.csv, and as the table that the command prints."""

import csv
import io
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from pocketfed.core.errors import explained
from pocketfed.core.files import write_atomically
from pocketfed.inputs.parsing.categories import as_cell
from pocketfed.sweeps.grid import SEED, Values, spelled
from pocketfed.sweeps.results import CellResult

RESULTS = "results.csv"
# Runs that differ in one of these are not scored on the same problem.
PROBLEM_KEYS = (
    *("data.name", "data.path", "data.test_path", "data.max_test_examples"),
    *("data.label", "data.classes", "data.horizon", "model.task"),
)


def write_results(results: Sequence[CellResult], folder: Path) -> None:
    """Writes results.csv, with one line for each run."""
    rows = [
        {
            **{
                key: as_cell(spelled(value))
                for key, value in {**result.cell.values, **each.trial.rates}.items()
            },
            "run": each.trial.path.name,
            "rounds": each.rounds,
            "best_accuracy": each.best_accuracy,
            "best_loss": each.best_loss,
            "bytes_up": _total([metrics.bytes_up for metrics in each.metrics]),
            "diverged": spelled(each.diverged is not None),
            "best_in_cell": spelled(each is result.best),
            "cell_rounds_to_target": result.rounds_to_target,
        }
        for result in results
        for each in result.trial_results
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    with explained(f"cannot write to {folder}"):
        write_atomically(folder / RESULTS, text.getvalue().encode())


def table(results: Sequence[CellResult]) -> list[list[str]]:
    """Returns a heading and a row for each cell. Cells that differ only in seed share a row: their median."""
    groups = _by_row(results)
    has_target = any(result.cell.training.targets for result in results)
    has_accuracy = any(result.best.best_accuracy is not None for result in results)
    criterion = results[0].best.criterion
    columns = {
        "rounds to target": has_target and _rounds,
        "best accuracy" if has_accuracy else "best loss": _accuracy if has_accuracy else _loss,
        f"best {criterion}": criterion is not None and _score,
        "best rate": bool(results[0].best.trial.rates) and _rates,
        "diverged": _diverged,
    }
    shown = {name: column for name, column in columns.items() if column}
    heading = [*(key.removeprefix("training.") for key in _without_seed(results[0].cell.values)), *shown]
    return [
        heading,
        *([*key, *(column(group) for column in shown.values())] for key, group in groups.items()),
    ]


def winner(results: Sequence[CellResult]) -> str | None:
    """Names the table's best row and its best run. There is none if rows differ in data or target."""
    trained = [group for group in _by_row(results).values() if all(each.best.rounds for each in group)]
    varied = _without_seed(results[0].cell.values)
    if not trained or any(key in PROBLEM_KEYS or key.startswith("training.target") for key in varied):
        return None

    def rank(result: CellResult) -> tuple[float, ...]:
        return result.rounds_to_target or math.inf, *result.best.rank[1:]

    group = min(trained, key=lambda row: [*map(statistics.median, zip(*map(rank, row), strict=True))])
    best = min(group, key=rank)
    values = {**_without_seed(best.cell.values), **best.best.trial.rates}
    named = ", ".join(f"{key}={spelled(value)}" for key, value in values.items())
    return f"Best: {named}, in {best.best.trial.path}" if named else f"Best: {best.best.trial.path}"


def best_rate(result: CellResult) -> str:
    """Returns the best learning rate, with a star if it is the lowest or highest that was tried."""
    if not result.best.rounds:
        return "-"
    return "/".join(map(spelled, result.best.trial.rates.values())) + "*" * result.best_rate_is_at_edge


def _by_row(results: Sequence[CellResult]) -> dict[tuple[str, ...], list[CellResult]]:
    groups: dict[tuple[str, ...], list[CellResult]] = {}
    for result in results:
        groups.setdefault(tuple(map(spelled, _without_seed(result.cell.values).values())), []).append(result)
    return groups


def _total(counts: Sequence[int | None]) -> int | None:
    """Returns the sum, or None for a private run, which withholds its bytes."""
    return None if None in counts else sum(filter(None, counts))


def _without_seed(values: Values) -> Values:
    return {key: value for key, value in values.items() if key != SEED}


def _rounds(group: list[CellResult]) -> str:
    never = f">{group[0].cell.training.rounds:,}"
    return _middle([result.rounds_to_target or math.inf for result in group], ",.1f", never)


def _accuracy(group: list[CellResult]) -> str:
    scores = [result.best.best_accuracy for result in group]
    return _middle([-math.inf if score is None else score for score in scores], ".2%", "-")


def _score(group: list[CellResult]) -> str:
    scores = [result.best.best_score for result in group]
    return _middle([math.nan if score is None else score for score in scores], ".4g", "-")


def _loss(group: list[CellResult]) -> str:
    losses = [result.best.best_loss for result in group]
    return _middle([math.inf if loss is None else loss for loss in losses], ".4g", "-")


def _rates(group: list[CellResult]) -> str:
    return ", ".join(dict.fromkeys(map(best_rate, group)))


def _diverged(group: list[CellResult]) -> str:
    trial_results = [trial_result for result in group for trial_result in result.trial_results]
    return f"{sum(each.diverged is not None for each in trial_results)} of {len(trial_results)}"


def _middle(numbers: list[float], style: str, missing: str) -> str:
    low, middle, high = (
        format(number, style) if math.isfinite(number) else missing
        for number in (min(numbers), statistics.median(numbers), max(numbers))
    )
    return middle if low == high else f"{middle} ({low} to {high})"
