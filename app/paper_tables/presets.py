"""Holds the tables of McMahan et al. (2017), arXiv:1602.05629, and turns an entry into a sweep's cell."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pocketfed.core.errors import PocketfedError
from pocketfed.core.experiment import Experiment
from pocketfed.core.records import suggestion
from pocketfed.core.settings import BatchSize, ModelSettings, Settings
from pocketfed.sweeps.grid import RATE, Cell, Values, cells_of

Partition = Literal["iid", "non-iid"]
Rounds = int | None  # None where the paper did not reach the target.
_ROUNDS_FACTOR = 3  # A rate is given up on after this many times the paper's rounds.
_MOST_ROUNDS = 10_000
_CENTRAL_EPOCHS = 300
_SHAKESPEARE_RATE = 1.47


@dataclass(frozen=True)
class Problem:
    """A model and its dataset, with the paper's target accuracies and its non-IID partition."""

    model: str
    data: str
    targets: tuple[float, ...]
    non_iid: str | None
    decay: float = 1.0


TWO_NN = Problem("2nn", "mnist", (0.97,), "shards")
CNN = Problem("cnn", "mnist", (0.99,), "shards")
SHAKESPEARE = Problem("char-lstm", "shakespeare", (0.54,), "natural")
CIFAR = Problem("cifar-cnn", "cifar10", (0.80, 0.82, 0.85), None, decay=0.99)


@dataclass(frozen=True)
class Entry:
    """One experiment, with the paper's rounds to each of its problem's targets.

    With no `fraction` it is the baseline: SGD on all the data in one place, where a round is an epoch.
    """

    problem: Problem
    partition: Partition
    fraction: float | None
    epochs: int
    batch_size: BatchSize
    reported: tuple[Rounds, ...] | None

    @property
    def is_fedsgd(self) -> bool:
        return (self.epochs, self.batch_size) == (1, "full")

    @property
    def keys(self) -> dict[str, str]:
        """What `--only` can pick it by."""
        share = "central" if self.fraction is None else f"{self.fraction:g}"
        return {"C": share, "E": str(self.epochs), "B": str(self.batch_size), "partition": self.partition}

    @property
    def name(self) -> str:
        return "{model}-{partition}-C{C}-E{E}-B{B}".format(model=self.problem.model, **self.keys)

    @property
    def rate_step(self) -> int:
        """The middle of its rates, as a power of 10^(1/3). Larger batches take larger rates."""
        if self.problem is SHAKESPEARE:
            return 0
        if self.problem is CIFAR:
            return -3 if self.is_fedsgd else -4
        if self.problem is CNN:
            step = -3 if self.batch_size == 10 else -2
        else:
            step = -1 if self.is_fedsgd or (self.batch_size, self.partition) == (50, "iid") else -2
        # One client's update is too noisy for the rates that a mean of ten allows.
        return step - (self.fraction == 0 and (self.batch_size, self.partition) != ("full", "iid"))


def _pair(
    problem: Problem, fraction: float, epochs: int, batch_size: BatchSize, iid: Rounds, non_iid: Rounds
) -> list[Entry]:
    return [
        Entry(problem, "iid", fraction, epochs, batch_size, (iid,)),
        Entry(problem, "non-iid", fraction, epochs, batch_size, (non_iid,)),
    ]


def _by_computation(problem: Problem, *rows: tuple[int, BatchSize, Rounds, Rounds]) -> list[Entry]:
    """Rows of E, B, and the rounds on IID and non-IID data, at C = 0.1."""
    return [entry for row in rows for entry in _pair(problem, 0.1, *row)]


def _by_fraction(
    problem: Problem, epochs: int, *rows: tuple[float, Rounds, Rounds, Rounds, Rounds]
) -> list[Entry]:
    """Rows of C, the rounds on IID and non-IID data with full batches, and the same at B = 10."""
    full = [entry for row in rows for entry in _pair(problem, row[0], epochs, "full", row[1], row[2])]
    return full + [entry for row in rows for entry in _pair(problem, row[0], epochs, 10, row[3], row[4])]


TABLES: dict[str, list[Entry]] = {
    "2nn": _by_computation(
        TWO_NN,
        (1, "full", 1468, 1817),
        (10, "full", 156, 1100),
        (1, 50, 144, 1183),
        (20, "full", 92, 957),
        (1, 10, 92, 831),
        (10, 50, 45, 881),
        (20, 50, 39, 835),
        (10, 10, 34, 497),
        (20, 10, 32, 738),
    ),
    "2nn-clients": _by_fraction(
        TWO_NN,
        1,
        (0.0, 1455, 4278, 316, 3275),
        (0.1, 1474, 1796, 87, 664),
        (0.2, 1658, 1528, 77, 619),
        (0.5, None, None, 75, 443),
        (1.0, None, None, 70, 380),
    ),
    "cnn": _by_computation(
        CNN,
        (1, "full", 626, 483),
        (5, "full", 179, 1000),
        (1, 50, 65, 600),
        (20, "full", 234, 672),
        (1, 10, 34, 350),
        (5, 50, 29, 334),
        (20, 50, 32, 426),
        (5, 10, 20, 229),
        (20, 10, 18, 173),
    ),
    "cnn-clients": _by_fraction(
        CNN,
        5,
        (0.0, 387, 1181, 50, 956),
        (0.1, 339, 1100, 18, 206),
        (0.2, 337, 978, 18, 200),
        (0.5, 164, 1067, 18, 261),
        (1.0, 246, None, 16, 97),
    ),
    "shakespeare": _by_computation(
        SHAKESPEARE,
        (1, "full", 2488, 3906),
        (1, 50, 1635, 549),
        (5, "full", 613, 597),
        (1, 10, 460, 164),
        (5, 50, 401, 152),
        (5, 10, 192, 41),
    ),
    "cifar10": [
        Entry(CIFAR, "iid", None, 1, 100, None),
        Entry(CIFAR, "iid", 0.1, 1, "full", (3750, 6600, None)),
        Entry(CIFAR, "iid", 0.1, 5, 50, (280, 630, 2000)),
    ],
}


def chosen_entries(table: str, only: Sequence[str]) -> list[Entry]:
    """Returns the entries that meet all the conditions of any one of `only`, such as "E=1,B=10,iid"."""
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
    """Returns `count` learning rates in steps of 10^(1/3), the likeliest first."""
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
    return _ROUNDS_FACTOR * reported if reported else _MOST_ROUNDS


def _words(entry: Entry) -> set[str]:
    return {entry.partition, *(_normal(f"{key}={value}") for key, value in entry.keys.items())}


def _normal(condition: str) -> str:
    return condition.replace(" ", "").lower().removesuffix(".0")
