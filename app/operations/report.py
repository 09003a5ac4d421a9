"""`pocketfed.report`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pocketfed import extras
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.federated.runs.folder import RECORD, Run
from pocketfed.pages.naming import in_numeric_order

MAX_RUNS = 500
_PAGE = "index.html"

RunLike = str | Path | Run


@dataclass(frozen=True)
class Report:
    page: Path
    images: tuple[Path, ...]


def report(
    runs: RunLike | Iterable[RunLike],
    out: str | Path = "report",
    *,
    names: Sequence[str] | None = None,
    title: str | None = None,
    accuracy_from: float | None = None,
    images: bool = True,
) -> Report:
    """Draw `runs` together on one self-contained page in the folder `out`, with a PNG of each figure.

    A folder of runs stands for all of them. `names` has one for each run. `accuracy_from` is where the
    accuracy axis starts. An earlier report in `out` is replaced; no other file is.
    """
    extras.require("server")
    from pocketfed.pages.comparison import compare
    from pocketfed.pages.markup import render
    from pocketfed.pages.output import replace_report

    found = _found([runs] if isinstance(runs, RunLike) else runs)
    if names is not None and len(names) != len(found):
        raise PocketfedError(f"give one name for each run: {len(found):,}, not {len(names):,}")
    if accuracy_from is not None and not 0 <= accuracy_from < 1:
        raise PocketfedError(f"the accuracy axis must start at 0 or more and below 1, not {accuracy_from:g}")
    comparison = compare(found, names, accuracy_from)
    title = title or (comparison.runs[0].name if len(found) == 1 else f"{len(found):,} runs compared")
    pictures = {}
    if images:
        from pocketfed.pages.png import chart_png, label_mix_png

        pictures = {f"{chart.slug}.png": chart_png(chart) for chart in comparison.charts}
        pictures |= {f"labels-{at}.png": label_mix_png(mix) for at, mix in enumerate(comparison.mixes, 1)}
    out = Path(out)
    replace_report(out, {_PAGE: render("report.html", title=title, report=comparison), **pictures})
    return Report(out / _PAGE, tuple(out / name for name in pictures))


def _found(given: Iterable[RunLike]) -> list[Run]:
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
