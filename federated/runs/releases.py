"""A run's releases: the models that were put into use on devices, kept so that one can be rolled back to.

The coordinator and `pocketfed rollback` both change the index, so each does that under a lock.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock

from pocketfed.core.arrays import Vector
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.files import read_json, read_npz, remove_drafts, to_json, to_npz, write_atomically
from pocketfed.core.records import Count, Share, Whole

MAX_RELEASES, MAX_BYTES = 20, 256 * 2**20
_FOLDER, _INDEX, _FORMAT = "releases", "index.json", 2


@dataclass(frozen=True, kw_only=True)
class Release:
    """A model, with its scores and those of the model then in use, on the same validation data.

    One that was worse is `withheld`: it goes into use only if the operator asks for it.
    """

    number: Count
    round: Count
    time: Whole  # Unix seconds.
    loss: float | None = None
    accuracy: Share | None = None
    previous_loss: float | None = None
    previous_accuracy: Share | None = None
    withheld: bool = False
    threshold: float | None = None  # Of an anomaly detector's scores.


@dataclass(frozen=True, kw_only=True)
class ReleaseIndex:
    """The releases that are kept, oldest first, and the number of the one that is `in_use`."""

    format: Literal[2] = 2
    releases: tuple[Release, ...] = ()
    in_use: Count | None = None
    rollbacks: Whole = 0  # How many there have been.
    considered: Whole = 0  # The latest round after which a release was considered.
    improved: Whole = 0  # The latest round that gave a release.
    new_data: Whole = 0  # The latest round that was started for new data.
    is_settled: bool = False  # Whether training has made what it can of the data, so that it may rest.

    @property
    def current(self) -> Release | None:
        return next((release for release in self.releases if release.number == self.in_use), None)


class ReleaseStore:
    def __init__(self, run: Path) -> None:
        self._run, self._folder = run, run / _FOLDER

    def index(self) -> ReleaseIndex:
        if not (self._folder / _INDEX).exists():
            return ReleaseIndex()
        return read_json(ReleaseIndex, self._folder / _INDEX, newest_format=_FORMAT)

    def weights(self, release: Release) -> Vector:
        with explained(f"release {release.number} is damaged", KeyError):
            return read_npz(self._file(release.number))["weights"]

    def add(self, release: Release, weights: Vector, *, rollbacks: int) -> ReleaseIndex:
        """Numbers and keeps a model, and puts it into use unless it is withheld.

        It is dropped if there has been a rollback since the count `rollbacks`, because it would undo that.
        """
        with self._locked() as index:
            if index.rollbacks != rollbacks:
                return index
            kept = [each for each in index.releases if not each.withheld]
            release = replace(release, number=1 + max((each.number for each in kept), default=0))
            in_use = index.in_use if release.withheld else release.number
            while len(kept) >= min(MAX_RELEASES, max(2, MAX_BYTES // weights.nbytes)):
                kept.remove(next(each for each in kept if each.number != in_use))
            # The index never names a file with another model in it, wherever a crash comes.
            self._write(replace(index, releases=tuple(e for e in index.releases if not e.withheld)))
            write_atomically(self._file(release.number), to_npz(named={"weights": weights}))
            index = self._write(replace(index, releases=(*kept, release), in_use=in_use))
            for file in set(self._folder.glob("*.npz")) - {
                self._file(each.number) for each in index.releases
            }:
                file.unlink()
            return index

    def note(self, *, rollbacks: int, **values: Any) -> ReleaseIndex:
        """Changes the index's record of training, unless there has been a rollback since."""
        with self._locked() as index:
            return self._write(replace(index, **values)) if index.rollbacks == rollbacks else index

    def roll_back(self, number: int | None) -> Release:
        """Puts the release `number` into use: by default the one before the current one."""
        if not self.index().releases:
            raise PocketfedError(f"{self._run} has no releases; `pocketfed serve` makes them")
        with self._locked() as index:
            by_number = {release.number: release for release in index.releases}
            if number is None:
                number = max((each for each in by_number if each < (index.in_use or 0)), default=None)
            if number not in by_number:
                wanted = "no earlier release" if number is None else f"no release {number}"
                raise PocketfedError(f"it has {wanted}; those that it keeps are {list(by_number)}")
            self.weights(by_number[number])  # A damaged one must not replace a sound one.
            by_number[number] = replace(by_number[number], withheld=False)
            index = replace(index, releases=tuple(by_number.values()), in_use=number, is_settled=True)
            self._write(replace(index, rollbacks=index.rollbacks + 1))
            return by_number[number]

    @contextlib.contextmanager
    def _locked(self) -> Iterator[ReleaseIndex]:
        with explained(self._folder):
            self._folder.mkdir(exist_ok=True)
            with FileLock(self._folder / ".lock"):
                remove_drafts(self._folder)
                yield self.index()

    def _write(self, index: ReleaseIndex) -> ReleaseIndex:
        write_atomically(self._folder / _INDEX, to_json(index))
        return index

    def _file(self, number: int) -> Path:
        return self._folder / f"{number}.npz"
