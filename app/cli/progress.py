"""Shows a run's progress: a bar on a terminal, and a line for each round in a log."""

import contextlib
import logging
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from tqdm import tqdm

from pocketfed.federated.metrics.summary import beside_baselines
from pocketfed.federated.round_metrics import Observer, RoundMetrics, meets
from pocketfed.federated.runs.folder import Run
from pocketfed.federated.runs.follow_up import read_follow_up
from pocketfed.runtime.manifest import Manifest

_IDLE = "{desc} [{elapsed}]"
_RUNNING = "round {n_fmt}/{total_fmt} |{bar:20}| {elapsed}<{remaining}{postfix} {desc}"


class Progress(Observer):
    def __init__(self, *, logs_rounds: bool = True) -> None:
        self._bar = tqdm(bar_format=_IDLE, disable=None, leave=False, dynamic_ncols=True)
        self._logs_rounds = logs_rounds and self._bar.disable
        self._logged_activity = ""
        self._targets: Iterable[str] = ()

    def close(self) -> None:
        self._bar.close()

    def begin(self, manifest: Manifest, rounds_done: int) -> None:
        if rounds_done:
            say(f"resuming after round {rounds_done:,}")
        self._bar.close()
        rounds, self._targets = manifest.settings.training.rounds, manifest.settings.training.targets
        self._bar = tqdm(
            total=rounds,
            initial=rounds_done,
            bar_format=_RUNNING,
            disable=None,
            leave=False,
            dynamic_ncols=True,
        )

    def activity(self, text: str) -> None:
        if not self._bar.disable:
            self._bar.set_description_str(text)

    def waiting(self, text: str) -> None:
        self.activity(text)
        if self._bar.disable and text != self._logged_activity:
            self._logged_activity = text
            say(text)

    def round_done(self, metrics: RoundMetrics) -> None:
        if self._logs_rounds:
            took = [] if metrics.seconds is None else [f"{metrics.seconds:.2f} s"]
            say(
                ", ".join(
                    [f"round {metrics.round}: {quality(metrics, self._targets)}", _cost([metrics]), *took]
                )
            )
        elif not self._bar.disable:
            self._bar.set_postfix_str(quality(metrics, self._targets), refresh=False)
            self._bar.update()


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


@contextlib.contextmanager
def showing_notices() -> Iterator[None]:
    log, handler = logging.getLogger("pocketfed"), _NoticeHandler()
    log.setLevel(logging.INFO)
    log.propagate = False
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.propagate = True


@contextlib.contextmanager
def showing_progress(*, logs_rounds: bool = True) -> Iterator[Progress]:
    with showing_notices(), contextlib.closing(Progress(logs_rounds=logs_rounds)) as progress:
        yield progress


def say(text: str) -> None:
    tqdm.write(text, file=sys.stderr)


def size(count: float) -> str:
    return f"{tqdm.format_sizeof(count, 'B')}"


def quality(metrics: RoundMetrics, also: Iterable[str] = ()) -> str:
    """A round's headline figures, and `also` some others, each beside its baseline."""
    if metrics.test_loss is None and metrics.test_accuracy is None:
        return "not scored" if metrics.train_loss is None else f"training loss {metrics.train_loss:.4g}"
    headline = metrics.headline or ["loss" if metrics.test_accuracy is None else "accuracy"]
    return beside_baselines([*headline, *also], metrics.figures, metrics.baselines or {})


def print_outcome(run: Run) -> None:
    rounds, summary, targets = run.metrics(), run.scores(), run.manifest().settings.training.targets
    best, last = rounds[run.best_round() - 1], rounds[-1]
    outcome = quality(best, targets) if summary is None else summary.text(targets)
    if best is last:
        outcome += f" after round {last.round:,}"
    else:
        outcome += f" in round {best.round:,}, the best of {last.round:,} and the one delivered"
    remarks = [] if summary is None else summary.warnings
    if meets(last.baselines or {}, targets):
        remarks.append("the baseline meets the target too, so the run did not stop for it")
    if (follow_up := read_follow_up(run)) is not None:
        remarks += follow_up.remarks()
    print("; ".join([f"{run.path}: {outcome}", *remarks, _cost(rounds)]))


def _cost(rounds: Sequence[RoundMetrics]) -> str:
    if rounds[-1].epsilon is not None:
        return f"epsilon {rounds[-1].epsilon:.3g}"
    up, down = sum(each.bytes_up or 0 for each in rounds), sum(each.bytes_down or 0 for each in rounds)
    return f"{size(up)} up, {size(down)} down"


def print_table(rows: Sequence[Sequence[str]], *, align: str = ">") -> None:
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, widths, strict=True)
        print(
            "  ".join(f"{cell:{align}{width - _width(cell) + len(cell)}}" for cell, width in cells).rstrip()
        )


def _width(text: str) -> int:
    """In a terminal, a Chinese, Japanese or Korean character takes two columns."""
    return len(text) + sum(unicodedata.east_asian_width(character) in "WF" for character in text)
