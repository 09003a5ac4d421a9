"""Reads a device's own data: a file, or a folder that may grow and may have damaged parts."""

import contextlib
import copy
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pocketfed.core.arrays import Array, Examples
from pocketfed.core.errors import PocketfedError, ResourceError, explained
from pocketfed.inputs.encoding import encode, encode_for_training
from pocketfed.inputs.formats.base import RowsError, joined
from pocketfed.inputs.formats.cutting import Cut, Cutter, too_short
from pocketfed.inputs.formats.signal import cut_file
from pocketfed.inputs.formats.time_blocks import Role
from pocketfed.inputs.growing import ExampleBuffer, KeyCounts
from pocketfed.inputs.parsing.csv_layout import Cursor
from pocketfed.inputs.parsing.files import Omissions, has_suffix, require_present
from pocketfed.inputs.reading import FORMATS, read_stored
from pocketfed.inputs.validation import row_keys, row_roles
from pocketfed.runtime.features import read_only
from pocketfed.runtime.model_spec import ModelSpec
from pocketfed.runtime.schema import Schema

log = logging.getLogger(__name__)

_MOST_WARNINGS = 20  # For one look at the data.
_BATCH_BYTES = 2**23  # Of encoded rows. Memory that comes in such pieces goes back to the system when freed.


@dataclass(frozen=True, eq=False)
class LocalSplit:
    """A device's training and validation examples, and how many damaged rows and files it left out."""

    train: Examples
    validation: Examples | None
    omitted_rows: int = 0
    omitted_files: int = 0


@dataclass(eq=False)
class _Rows:
    train: list[Examples] = field(default_factory=list)
    validation: list[Examples] = field(default_factory=list)


@dataclass(eq=False)
class _File:
    stamp: tuple[int, ...] | None = None  # Without one, the file is tried again even if it has not changed.
    complete: _Rows = field(default_factory=_Rows)
    unended: _Rows = field(default_factory=_Rows)  # What follows the cursor, and is read again next time.
    cursor: Cursor | None = None  # For a file that can be read on from where it ended.
    cutter: Cutter | None = None  # For a signal, it holds the readings that the next window begins with.
    keys: KeyCounts = field(default_factory=KeyCounts)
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
    """A device's examples, less damaged rows and files. Only what has changed is read again."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        require_present(self.path)
        self._encoding: tuple[Schema, ModelSpec] | None = None
        self._files: dict[Path, _File] = {}
        self._split: LocalSplit | None = None
        self._train, self._validation = ExampleBuffer(), ExampleBuffer()
        self._said: dict[Path, set[str]] = {}

    def load(self, schema: Schema, spec: ModelSpec) -> LocalSplit:
        """Returns the examples that the files hold now, and logs each damaged place once.

        It is an error if there is nothing, or if most of the data does not fit.
        """
        if self._encoding != (schema, spec):
            self._encoding, self._files, self._split = (schema, spec), {}, None
            self._train, self._validation = ExampleBuffer(), ExampleBuffer()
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
            self._split = self._combined(schema)
        return self._split

    def stamp(self, schema: Schema) -> list[tuple[int, int]]:
        """Something that changes when the data does, but not when a log is renamed. It reads no file."""
        with explained(self.path):
            files = FORMATS[schema.kind].files(self.path, lambda path, fault: None)
            return sorted((s.st_size, s.st_mtime_ns) for s in (f.stat() for f in files if f.exists()))

    def _current(self, path: Path, schema: Schema, spec: ModelSpec) -> _File:
        file = _File()
        try:
            with explained(path):
                status = path.stat()
            file.stamp, known = (status.st_ino, status.st_size, status.st_mtime_ns), self._files.get(path)
            if known is not None and known.stamp == file.stamp:
                return known
            if known is not None:
                cursor, known.cursor = known.cursor, None  # If this read fails, the next starts afresh.
                if cursor is not None and cursor.can_resume(path):
                    file.cursor, file.complete, file.keys = cursor, known.complete, known.keys
                    file.cutter = known.cutter
                known.stamp, self._split = None, None
            self._read(path, file, schema, spec)
        except ResourceError:
            raise
        except PocketfedError as fault:
            file = _File(file.stamp, fault=str(fault), rows=max(file.rows, _lines_in(path, schema)))
            if getattr(fault.__cause__, "errno", None):
                file.stamp = None
        return file

    def _read(self, path: Path, file: _File, schema: Schema, spec: ModelSpec) -> None:
        cursor = file.cursor or Cursor(file.omissions)
        file.omissions = cursor.omissions
        file.cutter = cutter = file.cutter or (Cutter(schema) if schema.window else None)
        if cutter:
            _add_windows(cut_file(path, cutter, None, cursor), file.complete, schema, spec)
        else:
            _add(read_stored(path, self.path, schema, None, cursor), file.complete, path, file, schema, spec)
        if cursor.text.offset:
            file.cursor, ending = cursor, cursor.finished()
            file.omissions = ending.omissions
            if cutter:
                _add_windows(cut_file(path, copy.deepcopy(cutter), None, ending), file.unended, schema, spec)
            else:
                rest = FORMATS[schema.kind].resume(path, self.path, schema, ending)
                _add(rest, file.unended, path, file, schema, spec)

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

    def _combined(self, schema: Schema) -> LocalSplit:
        files = self._files.values()
        parts = [rows for file in files for rows in (file.complete, file.unended)]
        train, validation = [rows.train for rows in parts], [rows.validation for rows in parts]
        valid = sum(len(block) for blocks in train + validation for block in blocks)
        unfit = {
            path: file.rows if file.fault else file.omissions.damaged_rows
            for path, file in self._files.items()
        }
        if schema.window and not valid and not any(unfit.values()):
            raise PocketfedError(f"{self.path}: {too_short(schema.window.span)}")
        if sum(unfit.values()) > valid * (schema.window.stride if schema.window else 1):
            path = max(unfit, key=unfit.__getitem__)
            fault = self._files[path].fault or f"{path}: {self._files[path].omissions.first_fault}"
            raise PocketfedError(f"{fault}; most of the data is unfit (sound examples: {valid:,})")
        if any(validation) and not any(train):
            raise PocketfedError(f"{self.path} has so few examples that all are held back for scoring")
        return LocalSplit(
            self._train.join(train, self.path),
            self._validation.join(validation, self.path) if any(validation) else None,
            omitted_rows=sum(file.omissions.damaged_rows for file in files if not file.fault),
            omitted_files=sum(bool(file.fault) for file in files),
        )


def _add(
    blocks: Iterable[Examples], rows: _Rows, path: Path, file: _File, schema: Schema, spec: ModelSpec
) -> None:
    """Encodes stored examples, and adds each to the training or the validation rows."""
    for batch, keys in _batches(blocks, path, file, schema, spec):
        is_hashed = schema.has_validation and schema.block is None
        roles = row_roles(keys, schema, file.keys.of(keys) if is_hashed else 0)
        if is_hashed and rows is file.complete:
            file.keys.add(keys)
        if (trains := roles == Role.TRAINING).any():
            rows.train.append(batch if trains.all() else batch.take(trains))
        if (here := roles == Role.VALIDATION).any():
            held = batch.take(here)
            rows.validation.append(encode(held, schema, spec) if schema.augments else held)


def _add_windows(cuts: Iterable[Cut], rows: _Rows, schema: Schema, spec: ModelSpec) -> None:
    for cut in cuts:
        encoded = encode(cut.examples, schema, spec)
        for side, chosen in (rows.train, ~cut.is_validation), (rows.validation, cut.is_validation):
            if chosen.any():
                side.append(encoded.take(chosen))


def _batches(
    blocks: Iterable[Examples], path: Path, file: _File, schema: Schema, spec: ModelSpec
) -> Iterator[tuple[Examples, Array]]:
    """Yields encoded examples with their `row_keys`."""
    parts, keys, size = list[Examples](), list[Array](), 0
    for stored in blocks:
        file.rows = len(stored)
        with explained(path):
            for valid, encoded in _encoded(stored, schema, spec, file.omissions):
                keys.append(row_keys(valid.x, schema))
                parts.append(encoded)
                size += encoded.x.nbytes
        if size >= _BATCH_BYTES:
            yield joined(parts, path), np.concatenate(keys)
            parts, keys, size = [], [], 0
    if parts:
        yield joined(parts, path), np.concatenate(keys)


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
    if FORMATS[schema.kind].is_text and not has_suffix(path, ".npz", ".gz"):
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
