"""Reads a device's own data: a file, or a folder that may grow and may have damaged parts."""

import contextlib
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pocketfed.core.arrays import Examples
from pocketfed.core.errors import PocketfedError, ResourceError, explained
from pocketfed.inputs.encoding import encode, encode_for_training
from pocketfed.inputs.formats.base import RowsError, joined
from pocketfed.inputs.parsing.files import Omissions, has_suffix, require_present
from pocketfed.inputs.reading import FORMATS, read_stored
from pocketfed.inputs.validation import row_keys, validation_mask
from pocketfed.runtime.features import read_only
from pocketfed.runtime.model_spec import ModelSpec
from pocketfed.runtime.schema import Schema

log = logging.getLogger(__name__)

_MOST_WARNINGS = 20  # For one look at the data.


@dataclass(frozen=True, eq=False)
class LocalSplit:
    """A device's training and validation examples, and how many damaged rows and files it left out."""

    train: Examples
    validation: Examples | None
    omitted_rows: int = 0
    omitted_files: int = 0


@dataclass(eq=False)
class _File:
    stamp: tuple[int, ...] | None = None  # Without one, the file is tried again even if it has not changed.
    train: list[Examples] = field(default_factory=list)
    validation: list[Examples] = field(default_factory=list)
    omissions: Omissions = field(default_factory=lambda: Omissions(tolerant=True))
    fault: str = ""  # Why all of it is left out.
    rows: int = 1  # In that case, about how many it has.

    def warnings(self, path: Path) -> dict[str, str]:
        """Returns the warnings by topic. The count is a new topic each time that it doubles."""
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
        self._split: LocalSplit | None = None
        self._said: dict[Path, set[str]] = {}

    def load(self, schema: Schema, spec: ModelSpec) -> LocalSplit:
        """Returns the examples that the files hold now, and logs each damaged place once.

        It is an error if there is nothing, or if most of the data does not fit.
        """
        if self._encoding != (schema, spec):
            self._encoding, self._files, self._split = (schema, spec), {}, None
        files: dict[Path, _File] = {}

        def unsearchable(path: Path, fault: PocketfedError) -> None:
            files[path] = _File(fault=str(fault))

        for path in FORMATS[schema.kind].files(self.path, unsearchable):
            files[path] = self._current(path, schema, spec)
        # Logs are rotated at any moment, so one that has just gone is not damaged.
        files = {path: file for path, file in files.items() if file.stamp or os.path.lexists(path)}
        if self._split is None or files != self._files:
            self._files, self._split = files, None
            self._warn()
            self._split = self._combined()
        return self._split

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
            file.fault, file.rows = str(fault), max(file.rows, _lines_in(path, schema))
            if getattr(fault.__cause__, "errno", None):
                file.stamp = None
        return file

    def _read(self, path: Path, file: _File, schema: Schema, spec: ModelSpec) -> None:
        blocks, keys = [], [np.empty(0, np.uint64)]
        for stored in read_stored(path, self.path, schema, file.omissions):
            file.rows = len(stored)
            with explained(path):
                for valid, encoded in _encoded(stored, schema, spec, file.omissions):
                    keys.append(row_keys(valid.x, schema))
                    blocks.append(encoded)
        marks = validation_mask(np.concatenate(keys), schema)
        while blocks:
            block = blocks.pop(0)
            here, marks = marks[: len(block)], marks[len(block) :]
            if not here.all():
                file.train.append(block.take(~here) if here.any() else block)
            if here.any():
                file.validation.append(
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

    def _combined(self) -> LocalSplit:
        files = self._files.values()
        train, validation = [file.train for file in files], [file.validation for file in files]
        valid = sum(len(block) for blocks in train + validation for block in blocks)
        unfit = {
            path: file.rows if file.fault else file.omissions.damaged_rows
            for path, file in self._files.items()
        }
        if sum(unfit.values()) > valid:
            path = max(unfit, key=unfit.__getitem__)
            fault = self._files[path].fault or f"{path}: {self._files[path].omissions.first_fault}"
            raise PocketfedError(f"{fault}; most of the data is unfit (sound examples: {valid:,})")
        if any(validation) and not any(train):
            raise PocketfedError(f"{self.path} has so few examples that all are held back for scoring")
        return LocalSplit(
            self._pooled(train),
            self._pooled(validation) if any(validation) else None,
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
        return read_only(pool)


def _encoded(
    stored: Examples, schema: Schema, spec: ModelSpec, omissions: Omissions
) -> Iterator[tuple[Examples, Examples]]:
    """Yields the rows that can be encoded, if any: as stored, and encoded."""
    rows = np.arange(len(stored))
    while len(rows):
        try:
            yield stored, encode_for_training(stored, schema, spec)
            return
        except RowsError as fault:
            unfit = rows[~fault.valid]
            omissions.damage(f"{fault.name}[{unfit[0]}] {fault.complaint}", len(unfit))
            rows, stored = rows[fault.valid], stored.take(fault.valid)


def _lines_in(path: Path, schema: Schema) -> int:
    """Counts the rows of an unreadable table or text. Its size would mislead: NULs hold nothing."""
    if FORMATS[schema.kind].is_text and not has_suffix(path, ".npz"):
        with contextlib.suppress(OSError), path.open("rb") as file:
            return sum(chunk.count(b"\n") for chunk in iter(lambda: file.read(2**20), b""))
    return 0


def read_test(path: str | Path, schema: Schema, spec: ModelSpec) -> Examples:
    """Reads every example at `path`, encoded for evaluation."""
    root, parts = Path(path), []
    for file in FORMATS[schema.kind].files(root):
        for stored in read_stored(file, root, schema):
            with explained(file):
                parts.append(encode(stored, schema, spec))
    return read_only(joined(parts, root))
