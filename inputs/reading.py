"""Reading any data file that suits a schema, as stored examples."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from pocketfed.core.arrays import Examples
from pocketfed.core.errors import PocketfedError
from pocketfed.inputs.arrays import read_arrays
from pocketfed.inputs.folders import SUFFIXES, OnFault, data_files, has_suffix
from pocketfed.inputs.images import class_folder, read_image
from pocketfed.inputs.omissions import Omissions
from pocketfed.inputs.table import read_table
from pocketfed.inputs.text import read_text
from pocketfed.inputs.words import exact_position, positions, word_code
from pocketfed.runtime.schema import Kind, Schema

_EXPECTED: dict[Kind, str] = {
    "table": "a CSV or TSV file",
    "arrays": "an .npz file",
    "images": "an .npz file, or a folder of images for each class",
    "text": "a .txt or .npz file",
}


def files_for(path: Path, kind: Kind, on_fault: OnFault | None = None) -> list[Path]:
    files = data_files(path, SUFFIXES[kind], on_fault)
    # A table or a text that is named by itself may have any suffix.
    suits = not has_suffix(path, ".npz") if kind == "table" else kind == "text" or has_suffix(path, ".npz")
    if not files or (files == [path] and not suits):
        raise PocketfedError(f"{path} holds no data of the kind that is needed: {_EXPECTED[kind]}")
    return files


def read_stored(
    file: Path, root: Path, schema: Schema, omissions: Omissions | None = None
) -> Iterator[Examples]:
    """The examples of one of `files_for(root)`, in blocks that are never empty."""
    if schema.kind == "table":
        yield from read_table(file, schema, omissions)
    elif schema.kind == "arrays" or has_suffix(file, ".npz"):
        yield read_arrays(file)[0]
    elif schema.kind == "images":
        name = class_folder(file, root)
        label = positions(np.array([word_code(name)]), schema.label_names)
        if schema.exact_labels:
            label[0] = exact_position(name, schema.label_names)
        if label[0] < 0:
            raise PocketfedError(f"{root / name} is not among the classes {list(schema.label_names)!r:.200}")
        yield Examples(read_image(file, schema.image_shape)[np.newaxis], label)
    elif len(examples := read_text(file, schema.sequence_length, omissions)):
        yield examples


def joined(parts: Sequence[Examples], source: object) -> Examples:
    """All of `parts` in order. One part alone is not copied."""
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
