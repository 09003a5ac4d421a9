"""Everything that a report says about its runs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pocketfed.core.settings import Settings
from pocketfed.federated.runs.folder import ClientMix, Run
from pocketfed.pages.axes import BYTES, SECONDS, Unit
from pocketfed.pages.charts import Chart, Series, charts
from pocketfed.pages.history import History
from pocketfed.pages.label_mix import LabelMix, label_mix
from pocketfed.pages.naming import differing, flattened, run_names
from pocketfed.pages.palette import pens

Table = dict[str, list[str | None]]


@dataclass(frozen=True)
class Comparison:
    """A table has, under each heading, one cell for each run."""

    runs: list[Series]
    summary: Table
    charts: list[Chart]
    mixes: list[LabelMix]
    differences: Table
    shared: dict[str, str]


def compare(runs: Sequence[Run], names: Sequence[str] | None, floor: float | None) -> Comparison:
    manifests = [run.manifest() for run in runs]
    settings = [manifest.settings for manifest in manifests]
    flat = [flattened(each) for each in settings]
    names = names or run_names([run.path for run in runs], flat)
    series = [
        Series(name, pen, History(run.path))
        for run, name, pen in zip(runs, names, pens(len(runs)), strict=True)
    ]
    rows = []
    holders: dict[tuple[tuple[ClientMix, ...], tuple[str, ...]], list[str]] = {}
    for run, manifest, each in zip(runs, manifests, series, strict=True):
        record = run.record()
        rows.append({**figures(each.history, manifest.settings), "Kind": record.kind})
        if record.label_mix:
            holders.setdefault((record.label_mix, manifest.schema.label_names), []).append(each.name)
    targets = {each.training.target_accuracy for each in settings} - {None}
    varied = differing(flat)
    chosen = {key for each in settings for key in flattened(each, skip_defaults=True)}
    return Comparison(
        runs=series,
        summary={key: [row[key] for row in rows] for key in rows[0] if any(row[key] for row in rows)},
        charts=charts(series, target=targets.pop() if len(targets) == 1 else None, floor=floor),
        mixes=[label_mix(clients, labels, held_by) for (clients, labels), held_by in holders.items()],
        differences={key: [each.get(key) for each in flat] for key in varied},
        shared={
            key: value
            for key, value in flat[0].items()
            if key not in varied and (key in chosen or key.startswith("training."))
        },
    )


def figures(history: History, settings: Settings) -> dict[str, str | None]:
    """A run in a few words. What it did not measure is None."""

    def latest(name: str, form: str) -> str | None:
        return None if (value := history.latest(name)) is None else format(value, form)

    def total(name: str, unit: Unit) -> str | None:
        return None if not history or (value := history.total(name)) is None else unit.text(value)

    accuracy, target = history["test_accuracy"], settings.training.target_accuracy
    scored = history.has("test_accuracy")
    reached = None
    if target is not None and scored:
        rounds = history["round"][accuracy >= target]
        reached = f"{100 * target:g}% " + (f"in round {rounds[0]:,.0f}" if rounds.size else "not reached")
    return {
        "Accuracy": latest("test_accuracy", ".2%"),
        "Best": f"{np.nanmax(accuracy):.2%}" if scored else None,
        "Target": reached,
        "Test loss": latest("test_loss", ".4g"),
        "Training loss": None if history.has("test_loss") else latest("train_loss", ".4g"),
        "Epsilon": latest("epsilon", ".3g"),
        "Rounds": f"{len(history):,}",
        "Uploaded": total("bytes_up", BYTES),
        "Downloaded": total("bytes_down", BYTES),
        "Time": total("seconds", SECONDS),
    }
