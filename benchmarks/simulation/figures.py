"""Draw the figures of docs/paper.md from the runs that its commands make.

python benchmarks/simulation/figures.py runs docs/images
"""

import argparse
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, ScalarFormatter
from PIL import Image

import pocketfed
from pocketfed.commands.paper import paper
from pocketfed.pages.charts import COLOURS
from pocketfed.sweeps.results import best_so_far

EPOCHS = (1, 5, 20, 100)
PARTITIONS = {"iid": "IID", "non-iid": "Shards"}


def panels(titles: Sequence[str]) -> tuple[Figure, list[Axes]]:
    figure = Figure((10, 3.6), dpi=110, layout="constrained")
    row = list(figure.subplots(1, len(titles), squeeze=False)[0])
    for axes, title in zip(row, titles, strict=True):
        axes.set_title(title, loc="left", weight="bold", size=10)
        axes.set_xlabel("Rounds")
        axes.grid(color="#e2e6ec")
        axes.spines[:].set_visible(False)
        axes.tick_params(which="both", length=0)
    return figure, row


def as_percent(axes: Axes) -> None:
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def table_figure(runs: Path, table: str, only: list[str], label: str, partitions: list[str]) -> Figure:
    figure, row = panels([f"{PARTITIONS[partition]}: best accuracy so far" for partition in partitions])
    for axes, partition in zip(row, partitions, strict=True):
        chosen = [f"{each},{partition}" for each in only]
        # A wide grid takes in whichever rates were run.
        cells = paper(table, runs / "paper", only=chosen, rates=11, action="show")
        for cell, colour in zip(cells, COLOURS, strict=False):
            if curve := best_so_far(trial_result.curve for trial_result in cell.result.trial_results):
                curve = curve[: cell.result.last_round]
                axes.plot(*zip(*curve, strict=True), color=colour, label=label.format(**cell.entry.keys))
                axes.plot(cell.reported[0.97], 0.97, "x", color=colour)
        axes.axhline(0.97, color="#566173", linewidth=0.8, dashes=(4, 4))
        axes.set(xscale="log", xlim=(1, 5000), ylim=(0.8, 0.98), yticks=[0.8, 0.85, 0.9, 0.95, 0.97])
        axes.xaxis.set_major_formatter(ScalarFormatter())
        as_percent(axes)
    row[0].plot([], [], "x", color="#566173", label="the paper's rounds")
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    return figure


def drift_figure(runs: Path) -> Figure:
    figure, row = panels(["Test accuracy", "Client drift", "Spread across clients (s.d.)"])
    for epochs, colour in zip(EPOCHS, COLOURS, strict=False):
        for path in sorted((runs / "drift").glob(f"epochs={epochs},*")):
            run = pocketfed.Run(path)
            proximal = run.manifest().settings.training.proximal
            points = [(each.test_accuracy, each.drift, each.spread.deviation) for each in run.metrics()]
            name = f"E={epochs}, FedProx {proximal:g}" if proximal else f"E={epochs}"
            for axes, values in zip(row, zip(*points, strict=True), strict=True):
                style = {"color": colour, "linestyle": "--" if proximal else "-", "linewidth": 1.2}
                axes.plot(range(1, len(values) + 1), values, label=name, **style)
    as_percent(row[0])
    as_percent(row[2])
    row[0].set_ylim(0.6, 0.95)
    row[1].set_ylim(bottom=0)
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def curves_figure(runs: Path) -> Figure:
    figure, row = panels(["CIFAR-10 sample: test accuracy", "Shakespeare by role: test accuracy"])
    for axes, name in zip(row, ("cifar10", "shakespeare"), strict=True):
        for (label, run, is_fedsgd), colour in zip(named_runs(runs, name), COLOURS, strict=False):
            points = [(each.round, each.test_accuracy) for each in run.metrics() if each.test_accuracy]
            axes.plot(*zip(*points, strict=True), "--" if is_fedsgd else "-", color=colour, label=label)
        as_percent(axes)
        axes.set_ylim(bottom=0)
        axes.legend(loc="lower center", ncols=2, frameon=False, fontsize=8)
    return figure


def named_runs(runs: Path, dataset: str) -> Iterator[tuple[str, pocketfed.Run, bool]]:
    for record in sorted(runs.glob(f"{dataset}-*/**/run.json")):
        run = pocketfed.Run(record.parent)
        training = run.manifest().settings.training
        is_fedsgd = training.batch_size == "full"
        method = "FedSGD" if is_fedsgd else f"FedAvg, E={training.epochs}, B={training.batch_size}"
        yield f"{method}, rate {training.learning_rate:g}", run, is_fedsgd


def save(figure: Figure, path: Path) -> None:
    """With a palette, which makes the file a third of the size."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    Image.open(buffer).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("runs", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    runs, out = arguments.runs, arguments.out
    save(
        table_figure(runs, "2nn", ["E=1", "E=10,B=10"], "E={E}, B={B}", list(PARTITIONS)),
        out / "paper-2nn.png",
    )
    shares = [f"B=10,C={share}" for share in (0, 0.1, 0.2, 1)]
    save(
        table_figure(runs, "2nn-clients", ["C=0,B=full", *shares], "C={C}, B={B}", ["iid"]),
        out / "paper-clients.png",
    )
    save(drift_figure(runs), out / "paper-drift.png")
    save(curves_figure(runs), out / "paper-curves.png")


if __name__ == "__main__":
    main()
