"""The data on one machine: a file, or a folder that may grow."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pocketfed.models.data.examples import Examples
from pocketfed.models.errors import PocketfedError, explained
from pocketfed.models.inputs.encoding import encode, encode_for_training
from pocketfed.models.inputs.folders import require_present
from pocketfed.models.inputs.holdback import is_held_back, row_keys
from pocketfed.models.inputs.reading import files_for, joined, read_stored
from pocketfed.models.inputs.schema import Schema
from pocketfed.models.plan.model_spec import ModelSpec


@dataclass(frozen=True, eq=False)
class Holdings:
    train: Examples
    held_back: Examples | None


@dataclass(eq=False)
class _File:
    stamp: tuple[int, int, int]
    train: list[Examples]
    held_back: list[Examples]


class LocalData:
    """A device's examples. Only files that have changed are read again."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        require_present(self.path)
        self._encoding: tuple[Schema, ModelSpec] | None = None
        self._files: dict[Path, _File] = {}
        self._holdings: Holdings | None = None

    def holdings(self, schema: Schema, spec: ModelSpec) -> Holdings:
        """What there is to train on and to score on now. A fault names its file, row and column."""
        if self._encoding != (schema, spec):
            self._encoding, self._files, self._holdings = (schema, spec), {}, None
        files = {
            path: file
            for path in files_for(self.path, schema.kind)
            if (file := self._current(path, schema, spec)) is not None
        }
        if self._holdings is None or files != self._files:
            train = [file.train for file in files.values()]
            held_back = [file.held_back for file in files.values()]
            if any(held_back) and not any(train):
                raise PocketfedError(f"{self.path} has so few examples that all are held back for scoring")
            self._holdings = Holdings(
                self._pooled(train), self._pooled(held_back) if any(held_back) else None
            )
            self._files = files
        return self._holdings

    def _current(self, path: Path, schema: Schema, spec: ModelSpec) -> _File | None:
        try:
            status = path.stat()
        except FileNotFoundError:  # Logs are rotated at any moment.
            return None
        stamp, known = (status.st_ino, status.st_size, status.st_mtime_ns), self._files.get(path)
        if known is not None and known.stamp == stamp:
            return known
        return _File(stamp, *self._read(path, schema, spec))

    def _read(self, path: Path, schema: Schema, spec: ModelSpec) -> tuple[list[Examples], list[Examples]]:
        blocks, keys = [], [np.empty(0, np.uint64)]
        for stored in read_stored(path, self.path, schema):
            keys.append(row_keys(stored.x, schema))
            with explained(path):
                blocks.append(encode_for_training(stored, schema, spec))
        held = is_held_back(np.concatenate(keys), schema)
        train, held_back = [], []
        while blocks:
            block = blocks.pop(0)
            here, held = held[: len(block)], held[len(block) :]
            if not here.all():
                train.append(block.take(~here) if here.any() else block)
            if here.any():
                held_back.append(
                    encode(block.take(here), schema, spec) if schema.augments else block.take(here)
                )
        return train, held_back

    def _pooled(self, files: list[list[Examples]]) -> Examples:
        """Join the files' blocks, and leave each file a view of the result, so that no row is kept twice."""
        pool, start = joined([block for blocks in files for block in blocks], self.path), 0
        for blocks in filter(None, files):
            end = start + sum(map(len, blocks))
            blocks[:] = [pool.take(slice(start, end))]
            start = end
        return pool


def read_test(path: str | Path, schema: Schema, spec: ModelSpec) -> Examples:
    """Every example at `path`, encoded for scoring."""
    root, parts = Path(path), []
    for file in files_for(root, schema.kind):
        for stored in read_stored(file, root, schema):
            with explained(file):
                parts.append(encode(stored, schema, spec))
    return joined(parts, root)
