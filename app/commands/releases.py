"""List a run's recent releases: the models that went into use on its devices."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

from pocketfed.cli.options import Argument, Option
from pocketfed.cli.progress import print_table
from pocketfed.core.files import to_json
from pocketfed.federated.runs.folder import Run
from pocketfed.federated.runs.releases import ReleaseIndex, ReleaseStore


def releases(run: Annotated[str | Path, Argument("RUN", "the run folder of `serve`")]) -> ReleaseIndex:
    """Return the `releases` that `run` keeps, oldest first, and which of them is `current`."""
    return ReleaseStore(Run(run).path).index()


def main(run: Path, json: Annotated[bool, Option("--json", "print JSON instead of a table")] = False) -> None:
    index = releases(run)
    if json:
        print(to_json(index).decode(), end="")
    elif not index.releases:
        print(f"{run} has no releases yet")
    else:
        rows = [
            (
                str(release.number),
                str(release.round),
                f"{datetime.fromtimestamp(release.time):%Y-%m-%d %H:%M}",
                _score(release.accuracy, release.loss),
                _score(release.previous_accuracy, release.previous_loss),
                "in use" if release.number == index.in_use else "withheld" if release.withheld else "",
            )
            for release in index.releases
        ]
        print_table([("RELEASE", "ROUND", "MADE", "SCORE", "THE ONE THEN IN USE", ""), *rows], align="<")


def _score(accuracy: float | None, loss: float | None) -> str:
    return f"{accuracy:.2%}" if accuracy is not None else "-" if loss is None else f"loss {loss:.4g}"
