"""A private plan remembers how many of its rounds have been released, so that no other run spends them.

The count is kept in the plan, in the run, and in the user's state folder, which a restored copy of the other
two does not put back.
"""

import contextlib
import hashlib
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import platformdirs
from filelock import FileLock, Timeout

from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.files import read_json, to_json, write_atomically
from pocketfed.core.records import Whole, matching, since
from pocketfed.federated.runs.folder import PLAN
from pocketfed.federated.runs.writer import RunWriter

_FILE = "budget-spent.json"
_FORMAT = 2


@dataclass(frozen=True, kw_only=True)
class _Spent:
    """`budget` tells one export from another, since two exports of an experiment are otherwise alike."""

    format: Literal[1, 2] = 1
    rounds: Whole = 0
    budget: Annotated[str, matching("[0-9a-f]{32}", "32 hexadecimal digits")] | None = since(2, None)


def start_ledger(plan: Path) -> None:
    """Give a private plan that was just exported a budget of its own."""
    _write(plan / _FILE, _Spent(budget=secrets.token_hex(16)))


@contextlib.contextmanager
def spending(plan: Path, run: RunWriter) -> Iterator[Callable[[int], None]]:
    """Yields the function that records how many rounds are released."""
    if not run.plan.manifest.uses_dp:
        yield lambda rounds: None
        return
    with contextlib.ExitStack() as stack:
        in_plan = _read(plan / _FILE)
        # A plan of format 1 has no name for its budget, so it is known by where it lies.
        identity = f"{plan.resolve()} {run.plan.manifest.origin}".encode(errors="replace")
        budget = in_plan.budget or hashlib.sha256(identity).hexdigest()[:32]
        outside = platformdirs.user_state_path("pocketfed") / "budgets" / f"{budget}.json"
        with explained(f"cannot use {plan}"):
            try:
                for lock in plan / ".lock", outside.with_suffix(".lock"):
                    stack.enter_context(FileLock(lock, timeout=0))
            except Timeout:
                raise PocketfedError("another run is spending its privacy budget") from None
        released = max(_read(plan / _FILE).rounds, _read(outside).rounds)
        if released > run.checkpoint.rounds_done:
            raise PocketfedError(
                f"{plan} has spent its privacy budget up to round {released:,}, but {run.path} has only "
                f"{run.checkpoint.rounds_done:,} rounds; resume the run that spent it. Exporting again "
                "starts a new budget, whose epsilon adds to this one's"
            )

        def record(rounds: int) -> None:
            for file in plan / _FILE, run.path / PLAN / _FILE, outside:
                _write(file, _Spent(rounds=rounds, budget=budget))

        record(run.checkpoint.rounds_done)
        yield record


def _read(file: Path) -> _Spent:
    return read_json(_Spent, file, newest_format=_FORMAT) if file.exists() else _Spent()


def _write(file: Path, spent: _Spent) -> None:
    with explained(f"cannot record the privacy budget in {file.parent}"):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, to_json(spent))
