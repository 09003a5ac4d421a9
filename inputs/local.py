"""The data on one machine: a file, or a folder that may grow."""

import contextlib
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pocketfed.core.arrays import Examples
from pocketfed.core.errors import PocketfedError, ResourceError, explained
from pocketfed.inputs.encoding import RowsError, encode, encode_for_training
from pocketfed.inputs.folders import PHOTO_SUFFIXES, has_suffix, require_present
from pocketfed.inputs.holdback import is_held_back, row_keys
from pocketfed.inputs.omissions import Omissions
from pocketfed.inputs.reading import files_for, joined, read_stored
from pocketfed.runtime.model_spec import ModelSpec
from pocketfed.runtime.schema import Schema

log = logging.getLogger(__name__)

_MOST_WARNINGS = 20  # For one look at the data.


@dataclass(frozen=True, eq=False)
class Holdings:
    """The sound examples, how many damaged rows lay among them, and how many files were left out whole."""

    train: Examples
    held_back: Examples | None
    omitted_rows: int = 0
    omitted_files: int = 0


@dataclass(eq=False)
class _File:
    stamp: tuple[int, ...] | None = None  # Without one, the file is tried again even if it has not changed.
    train: list[Examples] = field(default_factory=list)
    held_back: list[Examples] = field(default_factory=list)
    omissions: Omissions = field(default_factory=lambda: Omissions(tolerant=True))
    fault: str = ""  # Why all of it is left out.
    rows: int = 1  # In that case, about how many it has.

    def warnings(self, path: Path) -> dict[str, str]:
        """By topic. The count is a new topic each time that it doubles."""
        if self.fault:
            return {self.fault: f"{self.fault}; left out"}
        remarks, count = dict(self.omissions.remarks), self.omissions.damaged_rows
        if count > len(remarks):
            remarks[f"count {count.bit_length()}"] = f"damaged rows left out so far: {count:,}"
        return {topic: f"{path}: {remark}" for topic, remark in remarks.items()}


class LocalData:
    """A device's examples, less damaged rows and files. Only files that have changed are read again."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        require_present(self.path)
        self._encoding: tuple[Schema, ModelSpec] | None = None
        self._files: dict[Path, _File] = {}
        self._holdings: Holdings | None = None
        self._said: dict[Path, set[str]] = {}

    def holdings(self, schema: Schema, spec: ModelSpec) -> Holdings:
        """What there is to train on and to score on now. Where something is left out is logged once.

        It is an error if there is nothing, or if most of the data does not fit.
        """
        if self._encoding != (schema, spec):
            self._encoding, self._files, self._holdings = (schema, spec), {}, None
        files: dict[Path, _File] = {}

        def unsearchable(path: Path, fault: PocketfedError) -> None:
            files[path] = _File(fault=str(fault))

        for path in files_for(self.path, schema.kind, unsearchable):
            files[path] = self._current(path, schema, spec)
        # Logs are rotated at any moment, so one that has just gone is not damaged.
        files = {path: file for path, file in files.items() if file.stamp or os.path.lexists(path)}
        if self._holdings is None or files != self._files:
            self._files, self._holdings = files, None
            self._warn()
            self._holdings = self._gathered()
        return self._holdings

    def _current(self, path: Path, schema: Schema, spec: ModelSpec) -> _File:
        file = _File()
        try:
            with explained(path):
                status = path.stat()
            file.stamp, known = (status.st_ino, status.st_size, status.st_mtime_ns), self._files.get(path)
            if known is not None and known.stamp == file.stamp:
                return known
            self._read(path, file, schema, spec)
        except ResourceError:
            raise
        except PocketfedError as fault:
            file.fault, file.rows = str(fault), max(file.rows, _lines_in(path))
            if getattr(fault.__cause__, "errno", None):
                file.stamp = None
        return file

    def _read(self, path: Path, file: _File, schema: Schema, spec: ModelSpec) -> None:
        blocks, keys = [], [np.empty(0, np.uint64)]
        for stored in read_stored(path, self.path, schema, file.omissions):
            file.rows = len(stored)
            with explained(path):
                for sound, encoded in _encoded(stored, schema, spec, file.omissions):
                    keys.append(row_keys(sound.x, schema))
                    blocks.append(encoded)
        held = is_held_back(np.concatenate(keys), schema)
        while blocks:
            block = blocks.pop(0)
            here, held = held[: len(block)], held[len(block) :]
            if not here.all():
                file.train.append(block.take(~here) if here.any() else block)
            if here.any():
                file.held_back.append(
                    encode(block.take(here), schema, spec) if schema.augments else block.take(here)
                )

    def _warn(self) -> None:
        new: dict[str, None] = {}
        self._said = {path: topics for path, topics in self._said.items() if path in self._files}
        for path, file in self._files.items():
            for topic, warning in file.warnings(path).items():
                if topic not in self._said.setdefault(path, set()):
                    self._said[path].add(topic)
                    new[warning] = None
        for warning in list(new)[:_MOST_WARNINGS]:
            log.warning("%s", warning)
        if len(new) > _MOST_WARNINGS:
            log.warning("%s: %d more such warnings", self.path, len(new) - _MOST_WARNINGS)

    def _gathered(self) -> Holdings:
        files = self._files.values()
        train, held_back = [file.train for file in files], [file.held_back for file in files]
        sound = sum(len(block) for blocks in train + held_back for block in blocks)
        unfit = {
            path: file.rows if file.fault else file.omissions.damaged_rows
            for path, file in self._files.items()
        }
        if sum(unfit.values()) > sound:
            path = max(unfit, key=unfit.__getitem__)
            fault = self._files[path].fault or f"{path}: {self._files[path].omissions.first_fault}"
            raise PocketfedError(f"{fault}; most of the data is unfit (sound examples: {sound:,})")
        if any(held_back) and not any(train):
            raise PocketfedError(f"{self.path} has so few examples that all are held back for scoring")
        return Holdings(
            self._pooled(train),
            self._pooled(held_back) if any(held_back) else None,
            omitted_rows=sum(file.omissions.damaged_rows for file in files if not file.fault),
            omitted_files=sum(bool(file.fault) for file in files),
        )

    def _pooled(self, files: list[list[Examples]]) -> Examples:
        """Join the files' blocks, and leave each file a view of the result, so that no row is kept twice."""
        pool, start = joined([block for blocks in files for block in blocks], self.path), 0
        for blocks in filter(None, files):
            end = start + sum(map(len, blocks))
            blocks[:] = [pool.take(slice(start, end))]
            start = end
        return pool


def _encoded(
    stored: Examples, schema: Schema, spec: ModelSpec, omissions: Omissions
) -> Iterator[tuple[Examples, Examples]]:
    """The rows that can be encoded, if there are any: as stored, and encoded."""
    rows = np.arange(len(stored))
    while len(rows):
        try:
            yield stored, encode_for_training(stored, schema, spec)
            return
        except RowsError as fault:
            unfit = rows[~fault.valid]
            omissions.damage(f"{fault.name}[{unfit[0]}] {fault.complaint}", len(unfit))
            rows, stored = rows[fault.valid], stored.take(fault.valid)


def _lines_in(path: Path) -> int:
    """How much a table or a text that cannot be read weighs. Not its size: a file of NULs holds nothing."""
    if not has_suffix(path, ".npz", *PHOTO_SUFFIXES):
        with contextlib.suppress(OSError), path.open("rb") as file:
            return sum(chunk.count(b"\n") for chunk in iter(lambda: file.read(2**20), b""))
    return 0


def read_test(path: str | Path, schema: Schema, spec: ModelSpec) -> Examples:
    """Every example at `path`, encoded for scoring."""
    root, parts = Path(path), []
    for file in files_for(root, schema.kind):
        for stored in read_stored(file, root, schema):
            with explained(file):
                parts.append(encode(stored, schema, spec))
    return joined(parts, root)
