"""The interface of a data format, and the pieces that formats are built from.

Examples take two forms. A format reads them as *stored* examples, which are compact and depend on no scaling:
bytes for images, and raw numbers and category codes for a table. `Format.features` then encodes them.
"""

import abc
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pocketfed.core.arrays import Array, Examples
from pocketfed.core.data_settings import DataSettings
from pocketfed.core.errors import PocketfedError
from pocketfed.core.files import to_npz
from pocketfed.core.names import checked_name
from pocketfed.core.settings import Task
from pocketfed.inputs.parsing.categories import in_order
from pocketfed.inputs.parsing.csv_layout import Cursor
from pocketfed.inputs.parsing.files import Omissions, OnFault, data_files, has_suffix
from pocketfed.runtime.schema import MAX_DEVIATIONS, Scaling, Schema

Partition = dict[str, Array]  # The row numbers that each client holds.


class RowsError(PocketfedError):
    """Some rows of the array `name` cannot be encoded. The others, marked in `valid`, may still be used."""

    def __init__(self, name: str, complaint: str, valid: Array) -> None:
        super().__init__(f"{name}[{valid.argmin()}] {complaint}")
        self.name, self.complaint, self.valid = name, complaint, valid


@dataclass(frozen=True, eq=False)
class Source:
    """A dataset as it was read. Its schema has no scalings or categories until `Format.fit` sets them."""

    schema: Schema
    examples: Examples
    test: Examples | None = None
    owners: Partition | None = None
    spellings: Mapping[float, str] = field(default_factory=dict)  # The text behind each code in a table.
    file_sizes: Sequence[int] = ()  # How many of the examples each file gave.
    settings: DataSettings = field(default_factory=DataSettings)  # Those that it was read with, for `fit`.
    # Where the examples are windows: the readings that each client has in each file.
    logs: Mapping[str, Sequence[Examples]] = field(default_factory=dict)
    is_fitted: bool = False  # Whether the schema has an earlier run's scalings and categories already.


@dataclass(frozen=True, eq=False)
class UnlabelledBlock:
    """Stored inputs to predict from, and where they came from."""

    file: Path | None
    rows: Sequence[int]  # As a spreadsheet or an editor numbers them; from 0 in arrays and lists.
    x: Array


class Format(abc.ABC):
    """Reads, describes, encodes and writes one kind of data, alike in the simulator and on devices."""

    suffixes: tuple[str, ...]  # Of its own files.
    expected: str  # What a path must hold, for an error message.
    settings: tuple[str, ...] = ()  # The keys of [data] that it uses, other than those of every format.
    file_settings: tuple[str, ...] = ()  # Likewise, those that say how to open its files.
    split_suffix = ".npz"  # Of the files that `to_file` makes. The arrays format reads .npz files for all.
    is_text = False  # If so, a file that is named by itself may have any suffix.
    predicts_tokens = False
    keeps_copies_together = False  # Whether equal examples stay on one side of the validation split.

    @abc.abstractmethod
    def load(self, files: Sequence[Path], root: Path, data: DataSettings, task: Task | None) -> Source:
        """Reads the sample, before there is a schema, and makes one. It must set `file_sizes`."""

    @abc.abstractmethod
    def read(self, file: Path, root: Path, schema: Schema, omissions: Omissions | None) -> Iterator[Examples]:
        """Reads a file by a schema, in blocks that are never empty. Without `omissions`, damage raises."""

    @abc.abstractmethod
    def read_unlabelled(self, file: Path, schema: Schema) -> Iterator[UnlabelledBlock]:
        """Reads a file to predict from."""

    def resume(self, file: Path, root: Path, schema: Schema, cursor: Cursor) -> Iterator[Examples]:
        """Reads what follows `cursor`, and moves it. A format that leaves it unmoved reads the whole file."""
        return self.read(file, root, schema, cursor.omissions)

    def from_python(self, items: Sequence[Any], schema: Schema) -> Array | None:
        """Converts examples that a program passes to `predict`. None leaves them to be paths or numbers."""
        return None

    def fit(self, schema: Schema, source: Source, rows: Array) -> Schema:
        """Fills in the schema's input scalings and categories from the training `rows`, and no others."""
        return schema

    def features(self, x: Array, schema: Schema) -> Array:
        """Encodes stored inputs, as far as that does not depend on the model."""
        return x

    def identity(self, x: Array, schema: Schema) -> Array:
        """Returns the part of each stored input whose hash decides whether it is a validation row."""
        return x

    def times(self, x: Array, schema: Schema) -> Array:
        """Returns when each stored input was recorded, in the unit of `schema.block`."""
        raise PocketfedError(f"{schema.kind} cannot be split by blocks of time")

    def to_file(self, stored: Examples, schema: Schema, source: Source) -> bytes:
        """Returns the content of a client's file for `pocketfed split`."""
        return to_npz(named=vars(stored))

    def suggest(self, data: DataSettings, source: Source) -> DataSettings:
        """Adds the settings that `init` should write for this sample."""
        return data

    def describe(self, source: Source) -> Iterator[str]:
        """Yields the sentences that `init` prints about the inputs."""
        yield f"Inputs: {source.schema.kind} of shape {source.examples.x.shape[1:]}."

    def find(self, path: Path, on_fault: OnFault | None = None) -> list[Path]:
        """Lists the files at `path` that seem to be of this format, if any."""
        return data_files(path, (*self.suffixes, self.split_suffix), on_fault)

    def files(self, path: Path, on_fault: OnFault | None = None) -> list[Path]:
        """Lists the labelled files at `path`, of which there must be some."""
        files = self.find(path, on_fault)
        may_stand_alone = self.split_suffix == ".npz" if has_suffix(path, ".npz") else self.is_text
        if not files or (files == [path] and not may_stand_alone):
            raise PocketfedError(f"{path} holds no data of the kind that is needed: {self.expected}")
        return files


def joined(parts: Sequence[Examples], source: object) -> Examples:
    """Concatenates `parts`. One part alone is not copied."""
    if not parts:
        raise PocketfedError(f"{source} holds no labelled examples")
    if len(parts) == 1:
        return parts[0]
    forms = {
        (part.x.shape[1:], part.y.shape[1:], part.x.dtype.kind == "f", part.y.dtype.kind == "U")
        for part in parts
    }
    if len(forms) > 1:
        raise PocketfedError(f"the examples in {source} differ in shape or type")
    return Examples(np.concatenate([part.x for part in parts]), np.concatenate([part.y for part in parts]))


def natural(owners: Array) -> Partition:
    """Makes a client of each distinct owner."""
    if owners.dtype.kind == "f":
        if not np.all((np.abs(owners) < 2**53) & (owners == np.round(owners))):
            raise PocketfedError("client must hold whole numbers or text, with none missing")
        owners = owners.astype(np.int64)
    names, index = np.unique(
        np.char.strip(owners) if owners.dtype.kind == "U" else owners, return_inverse=True
    )
    return grouped([str(name) for name in names], index)


def grouped(names: Sequence[str], index: Array) -> Partition:
    """Makes the clients `names`, where row r belongs to `names[index[r]]`."""
    ends = np.cumsum(np.bincount(index, minlength=len(names)))
    rows = dict(zip(names, np.split(np.argsort(index, kind="stable"), ends[:-1]), strict=True))
    return {checked_name(name, "client id"): rows[name] for name in in_order(names)}


def recordings_of(source: Source) -> list[Array]:
    """Returns the rows that each client has in each file."""
    files = np.repeat(np.arange(len(source.file_sizes)), source.file_sizes)
    return [
        part
        for rows in rows_by_client(source)
        for part in np.split(rows, np.flatnonzero(np.diff(files[rows])) + 1)
    ]


def rows_by_client(source: Source) -> list[Array]:
    return list(source.owners.values()) if source.owners else [np.arange(len(source.examples))]


def require_rows(valid: Array, array: Array, name: str, expected: str) -> None:
    """Raises a RowsError for the rows of `array` in which some value is not `valid`."""
    if not valid.all():
        position = np.unravel_index(np.argmin(valid), valid.shape)
        complaint = f"holds {array[position]!s:.60}, but must be {expected}"
        raise RowsError(name, complaint, np.asarray(valid.reshape(len(valid), -1).all(axis=1)))


def shaped(array: Array, shape: tuple[int, ...], name: str) -> Array:
    """Gives each row `shape`, if only axes of length 1, or flattening, stand in the way."""
    found, wanted = ([length for length in each if length != 1] for each in (array.shape[1:], shape))
    flattened = min(len(found), len(wanted)) == 1 and np.prod(found) == np.prod(wanted)
    if found != wanted and not flattened:
        raise PocketfedError(f"each row of {name} has shape {array.shape[1:]}, but the model needs {shape}")
    return array.reshape(len(array), *shape)


def standardised(values: Array, scalings: Sequence[Scaling]) -> Array:
    scaled: Array = values - np.array([scaling.mean for scaling in scalings])
    with np.errstate(over="ignore"):
        scaled /= np.array([scaling.scale for scaling in scalings])
    return scaled.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS, out=scaled).astype(np.float32)


def fit_scaling(values: Array) -> Scaling:
    known = values[np.isfinite(values)].astype(np.float64)
    if not known.size:
        return Scaling()
    # Rounding leaves equal values a tiny deviation, which would magnify any other value enormously.
    deviation = float(known.std()) if known.min() < known.max() else 0.0
    return Scaling(float(known.mean()), deviation or 1.0)
