"""A private plan remembers how many of its rounds have been released, so that no other run spends them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from pocketfed.models.errors import PocketfedError, explained
from pocketfed.models.files import read_json, to_json, write_atomically
from pocketfed.models.records import Whole
from pocketfed.models.runs.folder import PLAN
from pocketfed.models.runs.writer import RunWriter

_FILE = "budget-spent.json"
_FORMAT: Literal[1] = 1


@dataclass(frozen=True, kw_only=True)
class _Spent:
    format: Literal[1] = _FORMAT
    rounds: Whole


@contextlib.contextmanager
def spending(plan: Path, run: RunWriter) -> Iterator[Callable[[int], None]]:
    """Yields the function that records how many rounds are released, in the plan and in the run's copy."""

    def record(rounds: int) -> None:
        for folder in (plan, run.path / PLAN) if run.plan.manifest.budget is not None else ():
            with explained(f"cannot record the privacy budget in {folder}"):
                write_atomically(folder / _FILE, to_json(_Spent(rounds=rounds)))

    with contextlib.ExitStack() as stack:
        if run.plan.manifest.budget is not None:
            with explained(f"cannot use {plan}"):
                try:
                    stack.enter_context(FileLock(plan / ".lock", timeout=0))
                except Timeout:
                    raise PocketfedError("another run is spending its privacy budget") from None
            known = (plan / _FILE).exists()
            released = read_json(_Spent, plan / _FILE, newest_format=_FORMAT).rounds if known else 0
            if released > run.checkpoint.rounds_done:
                raise PocketfedError(
                    f"{plan} has spent its privacy budget up to round {released:,}, but {run.path} has only "
                    f"{run.checkpoint.rounds_done:,} rounds; resume the run that spent it. Exporting again "
                    "starts a new budget, whose epsilon adds to this one's"
                )
            record(run.checkpoint.rounds_done)
        yield record
