"""Raw inputs that have no labels, as stored inputs to predict from."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.core.errors import PocketfedError
from pocketfed.inputs.arrays import read_unlabelled
from pocketfed.inputs.folders import SUFFIXES, data_files, has_suffix
from pocketfed.inputs.images import read_image
from pocketfed.inputs.table import read_records, read_table
from pocketfed.inputs.text import open_text, prompt
from pocketfed.runtime.schema import Schema

Record = Mapping[str, object]
RawInputs = str | os.PathLike[str] | Array | Record | Sequence[Any]


@dataclass(frozen=True, eq=False)
class Inputs:
    file: Path | None
    rows: Sequence[int]  # As a spreadsheet or an editor numbers them; from 0 in arrays and lists.
    x: Array


def read_inputs(raw: RawInputs, schema: Schema) -> Iterator[Inputs]:
    """`raw` is a path, an array of examples, one row of a table, or a list of rows, paths or lines."""
    if isinstance(raw, str | os.PathLike):
        files = data_files(Path(raw), SUFFIXES[schema.kind])
        blocks = (inputs for file in files for inputs in _read_file(file, schema))
        if (first := next(blocks, None)) is None:
            raise PocketfedError(f"{raw} holds nothing to predict from")
        yield first
        yield from blocks
        return
    items: Any = [raw] if isinstance(raw, Mapping) else raw
    if len(items) == 0:
        return
    if schema.kind == "table" and all(isinstance(item, Mapping) for item in items):
        yield Inputs(None, range(len(items)), read_records(list(items), schema))
    elif schema.kind == "text" and all(isinstance(item, str) for item in items):
        yield _prompts(None, dict(enumerate(items)), schema)
    elif all(isinstance(item, str | os.PathLike) for item in items):
        for path in items:
            yield from read_inputs(path, schema)
    elif schema.kind == "table":
        raise PocketfedError(
            "this model takes rows of a table: give each as a dict from column name to value"
        )
    else:
        yield Inputs(None, range(len(items)), _numbers(items))


def _read_file(file: Path, schema: Schema) -> Iterator[Inputs]:
    if schema.kind == "table":
        for block in read_table(file, schema, labelled=False):
            yield Inputs(file, block.y.tolist(), block.x)
    elif schema.kind == "arrays" or has_suffix(file, ".npz"):
        x = read_unlabelled(file)
        yield Inputs(file, range(len(x)), x)
    elif schema.kind == "images":
        yield Inputs(file, [0], read_image(file, schema.image_shape)[np.newaxis])
    else:
        with open_text(file) as lines:
            filled = {number: line.rstrip("\n") for number, line in enumerate(lines, 1) if not line.isspace()}
        if filled:
            yield _prompts(file, filled, schema)


def _prompts(file: Path | None, lines: Mapping[int, str], schema: Schema) -> Inputs:
    return Inputs(
        file, list(lines), np.stack([prompt(line, schema.sequence_length) for line in lines.values()])
    )


def _numbers(items: Array | Sequence[Any]) -> Array:
    try:
        x = np.asarray(items)
    except ValueError as fault:
        raise PocketfedError("the examples differ in shape") from fault
    if x.dtype.kind not in "biuf":
        raise PocketfedError("this model takes an array of numbers, with one example along the first axis")
    return x
