"""From an entry of the paper's tables to the cell of a sweep."""

from collections.abc import Sequence
from pathlib import Path

from pocketfed.core.errors import PocketfedError
from pocketfed.core.experiment import Experiment
from pocketfed.core.records import suggestion
from pocketfed.core.settings import ModelSettings, Settings
from pocketfed.paper_tables.presets import SHAKESPEARE, TABLES, Entry
from pocketfed.sweeps.grid import RATE, Cell, Values, cells_of

_PATIENCE = 3  # A rate is given up on after this many times the paper's rounds.
_MOST_ROUNDS = 10_000
_CENTRAL_EPOCHS = 300
_SHAKESPEARE_RATE = 1.47


def chosen_entries(table: str, only: Sequence[str]) -> list[Entry]:
    """Those that meet all the conditions of any one of `only`, such as "E=1,B=10,iid"."""
    if table not in TABLES:
        advice = suggestion(table, TABLES) or f"; the tables are {', '.join(TABLES)}"
        raise PocketfedError(f"there is no table {table!r:.40}{advice}")
    chosen: set[Entry] = set()
    for conditions in only:
        wanted = {_normal(word) for word in conditions.split(",")}
        found = [entry for entry in TABLES[table] if wanted <= _words(entry)]
        if not found:
            example = "C={C},E={E},B={B},{partition}".format(**TABLES[table][-1].keys)
            raise PocketfedError(f"no cell of {table} is {conditions!r:.60}; one of them is {example}")
        chosen.update(found)
    return [entry for entry in TABLES[table] if entry in chosen or not only]


def rates_for(entry: Entry, count: int) -> list[float]:
    """`count` rates in steps of 10^(1/3), the likeliest first."""
    middle = (_SHAKESPEARE_RATE if entry.problem is SHAKESPEARE else 1.0) * 10 ** (entry.rate_step / 3)
    steps = sorted(range(-count, count), key=abs)[:count]
    return [float(f"{middle * 10 ** (step / 3):.3g}") for step in steps]


def cell_for(entry: Entry, rates: Sequence[float], changes: Values, out: Path) -> Cell:
    problem, is_central = entry.problem, entry.fraction is None
    preset = {
        "model.name": problem.model,
        "data.name": problem.data,
        "data.partition": "iid" if entry.partition == "iid" else problem.non_iid,
        "data.clients": 1 if is_central else None,
        "training.fraction": entry.fraction or 0.0,
        "training.epochs": entry.epochs,
        "training.batch_size": entry.batch_size,
        "training.learning_rate_decay": 1.0 if entry.is_fedsgd else problem.decay,
        "training.target_accuracy": problem.targets[-1],
        "training.rounds": _CENTRAL_EPOCHS if is_central else _rounds_allowed(entry),
        "fleet.bounds": False,  # The paper averages every update, however large.
    }
    experiment = Experiment(Settings(model=ModelSettings(name="2nn"))).changed(preset).changed(changes)
    (cell,) = cells_of(experiment, {RATE: rates}, out / entry.name)
    return cell


def _rounds_allowed(entry: Entry) -> int:
    reported = entry.reported and entry.reported[-1]
    return _PATIENCE * reported if reported else _MOST_ROUNDS


def _words(entry: Entry) -> set[str]:
    return {entry.partition, *(_normal(f"{key}={value}") for key, value in entry.keys.items())}


def _normal(condition: str) -> str:
    return condition.replace(" ", "").lower().removesuffix(".0")
