"""Is federating worth it? Score the federated model beside each client alone, personalised, and central.

All four are scored on the same validation rows. Run it again with the same --out to resume the simulation.
"""

import csv
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pocketfed.cli.options import Changes, ExperimentSource, Option, read_changed
from pocketfed.cli.progress import print_table, showing_progress
from pocketfed.cli.scores import caption, cell, title_of
from pocketfed.commands.simulate import simulate
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.experiment import as_experiment
from pocketfed.core.files import write_atomically
from pocketfed.federated.metrics.summary import Summary
from pocketfed.federated.round_metrics import Observer
from pocketfed.federated.runs.folder import Run
from pocketfed.inputs.federation import DEFAULT_HOLDOUT
from pocketfed.workstation import load_data


@dataclass(frozen=True)
class Alternatives:
    """The `scores` of "federated", "each client alone", "personalised" and "central", and the files."""

    scores: dict[str, Summary]
    run: Run
    table: Path
    figure: Path


def compare(
    experiment: ExperimentSource,
    out: Annotated[str | Path, Option("DIR", "the folder for the run, the table and the figure")],
    *,
    threads: Annotated[int | None, Option("N", "clients at once (default: one a core)")] = None,
    observer: Observer | None = None,
) -> Alternatives:
    """Simulate an experiment into `out`, and score it beside the alternatives to federating."""
    observer, experiment, out = observer or Observer(), as_experiment(experiment), Path(out)
    data = experiment.settings.data
    if data.holdout == 0:
        raise PocketfedError("a comparison needs each client's validation rows; set data.holdout above 0")
    if data.holdout is None:  # With a test set, clients would keep none.
        experiment = experiment.changed({"data.holdout": DEFAULT_HOLDOUT})
    run = simulate(experiment, out / "federated", follow_up=False, threads=threads, observer=observer)
    from pocketfed.pages.png import comparison_png
    from pocketfed.tff_pipeline.alternatives import alternatives

    scores = alternatives(run, load_data(experiment), observer, threads=threads)
    comparison, text = (
        Alternatives(scores, run, out / "comparison.csv", out / "comparison.png"),
        io.StringIO(),
    )
    writer = csv.DictWriter(text, ["model", *scores["federated"].figures], extrasaction="ignore")
    writer.writeheader()
    writer.writerows({"model": name, **figures} for name, figures in _rows(scores).items())
    with explained(f"cannot write to {out}"):
        write_atomically(comparison.table, text.getvalue().encode())
        write_atomically(comparison.figure, comparison_png(scores))
    return comparison


def _rows(scores: dict[str, Summary]) -> dict[str, dict[str, float]]:
    return {name: each.figures for name, each in scores.items()} | {"baseline": scores["federated"].baselines}


def main(experiment: Path, changes: Changes = (), **options: Any) -> None:
    with showing_progress() as progress:
        comparison = compare(read_changed(experiment, changes), **options, observer=progress)
    federated = comparison.scores["federated"]
    names = [name for name in federated.figures if name not in ("precision", "recall")]
    rows = (
        [row, *(cell(figures, name) for name in names)] for row, figures in _rows(comparison.scores).items()
    )
    print_table([["", *map(title_of, names)], *rows])
    print(caption(federated))
    print("; ".join([f"wrote {comparison.table} and {comparison.figure}", *federated.warnings]))
