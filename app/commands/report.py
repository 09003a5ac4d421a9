"""Draw runs together on one self-contained HTML page, with a PNG of each figure beside it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, SupportsFloat

from pocketfed import extras
from pocketfed.cli.options import Argument, Option
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.federated.metrics import figure_of
from pocketfed.federated.runs.folder import RECORD, Run
from pocketfed.pages.history import FIGURES, in_numeric_order

MAX_RUNS = 500
_PAGE = "index.html"

RunLike = str | Path | Run


@dataclass(frozen=True)
class Report:
    """The files that `report` wrote."""

    page: Path
    images: tuple[Path, ...]


def report(
    runs: Annotated[
        RunLike | Iterable[RunLike], Argument("RUN", "a run folder, or a folder of them", nargs="+")
    ],
    out: Annotated[str | Path, Option("DIR", "the folder to write to (default: report)")] = "report",
    *,
    names: Annotated[
        Sequence[str] | None, Option("--name NAME", "what to call a run (give one for each, in order)")
    ] = None,
    title: Annotated[str | None, Option("TITLE", "the page's heading")] = None,
    accuracy_from: Annotated[float | None, Option("SHARE", "start the accuracy axis here, as in 0.9")] = None,
    target: Annotated[
        str | Mapping[str, float] | SupportsFloat | None,
        Option("SCORE", "a target in place of the runs' own, as in 0.9 (accuracy) or f1=0.8"),
    ] = None,
    images: Annotated[bool, Option("--no-images", "write only the page", const=False)] = True,
) -> Report:
    """Draw `runs` together on one self-contained page in the folder `out`, with a PNG of each figure.

    A folder of runs stands for all of them. `names` has one for each run. `accuracy_from` is where the
    accuracy axis starts. `target` is an accuracy, or scores by name, to mark in place of the runs' own.
    An earlier report in `out` is replaced; no other file is.
    """
    extras.require("server")
    from pocketfed.pages.markup import render
    from pocketfed.pages.report_page import compare, replace_report

    found = _find_runs([runs] if isinstance(runs, RunLike) else runs)
    if names is not None and len(names) != len(found):
        raise PocketfedError(f"give one name for each run: {len(found):,}, not {len(names):,}")
    if accuracy_from is not None and not 0 <= accuracy_from < 1:
        raise PocketfedError(f"the accuracy axis must start at 0 or more and below 1, not {accuracy_from:g}")
    comparison = compare(found, names, accuracy_from, None if target is None else _targets(target))
    title = title or (comparison.runs[0].name if len(found) == 1 else f"{len(found):,} runs compared")
    pictures = {}
    if images:
        from pocketfed.pages.png import chart_png, label_mix_png

        pictures = {f"{chart.slug}.png": chart_png(chart) for chart in comparison.charts}
        pictures |= {f"labels-{at}.png": label_mix_png(mix) for at, mix in enumerate(comparison.mixes, 1)}
    out = Path(out)
    replace_report(out, {_PAGE: render("report.html", title=title, report=comparison), **pictures})
    return Report(out / _PAGE, tuple(out / name for name in pictures))


def _targets(given: str | Mapping[str, float] | SupportsFloat) -> dict[str, float]:
    """Reads 0.9, "90%", "f1=0.8,recall=0.9" or a mapping."""
    parts = [f"{k}={v}" for k, v in given.items()] if isinstance(given, Mapping) else str(given).split(",")
    targets = {}
    for part in parts:
        name, _, text = (each.strip() for each in part.rpartition("="))
        name = name.lower() or "accuracy"
        if name not in FIGURES:
            raise PocketfedError(f"--target cannot be for {name!r:.40}; the scores are {', '.join(FIGURES)}")
        try:
            value = float(text.replace("%", "e-2"))
        except ValueError:
            value = math.nan
        figure = figure_of(name)
        is_impossible = (figure.is_error and value < 0) or (figure.steady_within and value > 1)
        if is_impossible or not math.isfinite(value) or name in targets:
            raise PocketfedError(f"--target takes a score, as in 0.9, 90% or f1=0.8, not {given!r:.60}")
        targets[name] = value
    return targets


def _find_runs(given: Iterable[RunLike]) -> list[Run]:
    runs: dict[Path, Run] = {}
    for each in given:
        path = each.path if isinstance(each, Run) else Path(each)
        with explained(path):
            path.stat()
            inner = (
                [] if (path / RECORD).exists() else [record.parent for record in path.glob(f"[!.]*/{RECORD}")]
            )
        for folder in sorted(inner, key=lambda run: in_numeric_order(run.name)) or [path]:
            runs.setdefault(folder.resolve(), Run(folder))
    if not 0 < len(runs) <= MAX_RUNS:
        raise PocketfedError(f"a report takes 1 to {MAX_RUNS} runs, not {len(runs):,}")
    return list(runs.values())


def main(**options: Any) -> None:
    written = report(**options)
    count = len(written.images)
    print(f"{written.page}" + (f", with {count} PNG{'s' * (count != 1)} beside it" if count else ""))
