"""Reads the user's files in any format: as the sample, by a plan's schema, or without labels to predict."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pocketfed.core.arrays import Array, Examples
from pocketfed.core.data_settings import DataSettings
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.settings import Task
from pocketfed.inputs.formats.arrays import ArraysFormat, reader_for
from pocketfed.inputs.formats.audio import AudioFormat
from pocketfed.inputs.formats.base import Format, Source, UnlabelledBlock, joined, natural
from pocketfed.inputs.formats.cutting import Cutter, too_short
from pocketfed.inputs.formats.images import ImagesFormat
from pocketfed.inputs.formats.labels import targets
from pocketfed.inputs.formats.signal import SignalFormat, cut_records, to_predict
from pocketfed.inputs.formats.table import TableFormat
from pocketfed.inputs.formats.text import TextFormat
from pocketfed.inputs.parsing.csv_layout import Cursor
from pocketfed.inputs.parsing.file_names import content_stem, name_part
from pocketfed.inputs.parsing.files import Omissions
from pocketfed.inputs.recognition import recognised, warn_of_unread, with_names
from pocketfed.inputs.warm_start import with_encoding_of
from pocketfed.runtime.manifest import Manifest
from pocketfed.runtime.schema import Kind, Schema

FORMATS: dict[Kind, Format] = {
    "signal": SignalFormat(),  # Before the table, whose suffixes it shares.
    "table": TableFormat(),
    "arrays": ArraysFormat(),
    "images": ImagesFormat(),
    "audio": AudioFormat(),
    "text": TextFormat(),
}

RawInputs = str | os.PathLike[str] | Array | Mapping[str, object] | Sequence[Any]


def kind_of(path: Path, *, has_label: bool, data: DataSettings | None = None) -> Kind:
    """Returns the kind of most files at `path`. Naming a label makes a table of any file of text."""
    known = {suffix: kind for kind, each in FORMATS.items() for suffix in each.suffixes}
    return recognised(path, known, data or DataSettings(), needs_table=has_label)


def load_own_data(
    path: Path, test_path: Path | None, data: DataSettings, task: Task | None, earlier: Manifest | None = None
) -> Source:
    """Reads the sample at `path`, which decides the schema, and then the test set by that schema."""
    needs_table = task in ("forecast", "anomaly") or data.window is not None
    kind = kind_of(path, has_label=data.label is not None or needs_table, data=data)
    if kind == "table" and (data.window is not None or task == "forecast"):
        kind = "signal"
    elif needs_table and kind != "table":
        raise PocketfedError(
            f"windows, forecasts and anomaly detection need a table, and {path} holds {kind}"
        )
    keys = {name: (*each.settings, *each.file_settings) for name, each in FORMATS.items()}
    unused = tuple(key for each in keys.values() for key in each if key not in keys[kind])
    data.refuse(
        unused, f"has no use with {f'a {kind}' if kind in ('table', 'signal') else kind}, which {path} holds"
    )
    files = FORMATS[kind].files(path)
    if not path.is_dir():
        data.refuse(
            ("per_client",), f"needs a folder with a file or folder for each client, and {path} is a file"
        )
    warn_of_unread(path)
    source = FORMATS[kind].load(files, path, with_names(data, kind, files, path), task)
    if data.per_client or "{client}" in (data.name_pattern or ""):
        names = [_owner(file, path, data) for file in files]
        source = dataclasses.replace(source, owners=natural(np.repeat(names, source.file_sizes)))
    if earlier is not None:
        source = with_encoding_of(earlier, dataclasses.replace(source, settings=data))
    if test_path is not None:
        source = dataclasses.replace(source, test=_read_test(test_path, source.schema))
    return source


def read_stored(
    file: Path, root: Path, schema: Schema, omissions: Omissions | None = None, cursor: Cursor | None = None
) -> Iterator[Examples]:
    """Reads one of the files at `root` by a schema, in blocks that are never empty.

    With a `cursor`, a format that can resume gives only what is new.
    """
    reader = reader_for(file, FORMATS[schema.kind])
    if cursor is not None:
        return reader.resume(file, root, schema, cursor)
    return reader.read(file, root, schema, omissions)


def read_inputs(raw: RawInputs, schema: Schema) -> Iterator[UnlabelledBlock]:
    """Reads inputs to predict from: a path, an array, a row of a table, or a list of rows, paths or lines."""
    data_format = FORMATS[schema.kind]
    if isinstance(raw, str | os.PathLike):
        files = data_format.find(Path(raw))
        blocks = (
            block for file in files for block in reader_for(file, data_format).read_unlabelled(file, schema)
        )
        if (first := next(blocks, None)) is None:
            why = f": {too_short(schema.window.length)}" if schema.window else ""
            raise PocketfedError(f"{raw} holds nothing to predict from{why}")
        yield first
        yield from blocks
        return
    items: Any = [raw] if isinstance(raw, Mapping) else raw
    if len(items) == 0:
        return
    if schema.window is not None and all(isinstance(item, Mapping) for item in items):
        if cut := cut_records(items, Cutter(schema, labelled=False)):
            yield to_predict(None, cut)
        return
    x = data_format.from_python(items, schema)
    if x is None and all(isinstance(item, str | os.PathLike) for item in items):
        for path in items:
            yield from read_inputs(path, schema)
    else:
        yield UnlabelledBlock(None, range(len(items)), _numbers(items) if x is None else x)


def _owner(file: Path, root: Path, data: DataSettings) -> str:
    if data.per_client:
        return content_stem(file.name) if file.parent == root else file.relative_to(root).parts[0]
    with explained(file):
        return name_part(file, data.name_pattern or "", "client")


def _read_test(path: Path, schema: Schema) -> Examples:
    files = FORMATS[schema.kind].files(path)
    test = joined([part for file in files for part in read_stored(file, path, schema)], path)
    with explained(path):
        return Examples(test.x, targets(test.y, schema)) if test.y.dtype.kind == "U" else test


def _numbers(items: Array | Sequence[Any]) -> Array:
    try:
        x = np.asarray(items)
    except ValueError as fault:
        raise PocketfedError("the examples differ in shape") from fault
    if x.dtype.kind not in "biuf":
        raise PocketfedError("this model takes an array of numbers, with one example along the first axis")
    return x
