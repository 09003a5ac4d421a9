"""The user's own data: a file, or a folder of files of one kind."""

import collections
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pocketfed.core.arrays import Array, Examples
from pocketfed.core.data_settings import DataSettings
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.settings import Task
from pocketfed.inputs.arrays import read_arrays
from pocketfed.inputs.encoding import targets
from pocketfed.inputs.folders import PHOTO_SUFFIXES, SUFFIXES, data_files
from pocketfed.inputs.images import class_folder
from pocketfed.inputs.own_table import class_names, load_table
from pocketfed.inputs.partitions import Partition, natural
from pocketfed.inputs.reading import files_for, joined, read_stored
from pocketfed.inputs.source import Source
from pocketfed.inputs.words import has_lookalikes
from pocketfed.runtime.schema import MAX_COLUMNS, Kind, Scaling, Schema

DEFAULT_IMAGE_SIZE = 64
_UNLIKE_DEVIATIONS = 10

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(PHOTO_SUFFIXES, "images"),
    **dict.fromkeys(SUFFIXES["table"], "table"),
    ".npz": "arrays",
    ".txt": "text",
}
_KEYS: dict[Kind, tuple[str, ...]] = {
    "table": ("label", "client", "drop", "categories", "decimal", "classes"),
    "arrays": ("scaling", "classes"),
    "images": ("image_size", "classes"),
    "text": ("sequence_length",),
}


def kind_of(path: Path, *, has_label: bool) -> Kind:
    """What most of the files at `path` are. Naming a label makes a table of any lone file of text."""
    kinds = collections.Counter(_KINDS.get(file.suffix.lower()) for file in data_files(path, _KINDS))
    if has_label and (kinds["table"] or (path.is_file() and not kinds["arrays"])):
        return "table"
    kind = max(kinds, key=lambda kind: (kinds[kind], kind != "text"), default=None)
    if kind is None:
        raise PocketfedError(f"{path} holds no .csv, .tsv, .npz or .txt file, and no images")
    return kind


def load_own_data(path: Path, test_path: Path | None, data: DataSettings, task: Task | None) -> Source:
    kind = kind_of(path, has_label=data.label is not None)
    unused = tuple(key for keys in _KEYS.values() for key in keys if key not in _KEYS[kind])
    data.refuse(unused, f"has no use with {'a table' if kind == 'table' else kind}, which {path} holds")
    files = files_for(path, kind)
    if not path.is_dir():
        data.refuse(
            ("per_client",), f"needs a folder with a file or folder for each client, and {path} is a file"
        )
    if kind == "table":
        source, counts = load_table(files, data, task)
    elif kind == "arrays":
        source, counts = _load_arrays(files, path, data, task)
    else:
        is_nested = data.per_client and kind == "images"
        roots = [path / class_folder(file, path) if is_nested else path for file in files]
        schema = _image_schema(files, roots, data) if kind == "images" else _text_schema(data)
        parts = [list(read_stored(file, root, schema)) for file, root in zip(files, roots, strict=True)]
        source = Source(schema, joined([part for blocks in parts for part in blocks], path))
        counts = [sum(map(len, blocks)) for blocks in parts]
    if data.per_client:
        source = dataclasses.replace(source, owners=_entries(files, counts, path))
    if test_path is not None:
        source = dataclasses.replace(source, test=_read_test(test_path, source.schema))
    return source


def _load_arrays(
    files: Sequence[Path], path: Path, data: DataSettings, task: Task | None
) -> tuple[Source, list[int]]:
    parts, owners = zip(*map(read_arrays, files), strict=True)
    examples = joined(parts, path)
    x, y = examples.x, examples.y
    with explained(path):
        found = np.unique(y).tolist() if y.dtype.kind == "U" else []
        exact = has_lookalikes(found) or has_lookalikes(data.classes)
        names = class_names(found, data, exact=exact) if found or data.classes else ()
        schema = Schema(label_names=names, exact_labels=exact)
        if found:
            examples = Examples(x, targets(y, schema))
        shape = (*x.shape[1:], 1) if x.ndim == 3 else x.shape[1:]
        is_picture = len(shape) == 3 and shape[2] in (1, 3) and 8 <= min(shape[:2]) <= max(shape[:2]) <= 2048
        if data.scaling == "pixels" or (data.scaling is None and x.dtype == np.uint8 and is_picture):
            schema = dataclasses.replace(schema, kind="images", image_shape=shape if is_picture else ())
        elif data.scaling == "standard":
            channels = x.shape[-1] if x.ndim > 1 else 1
            if channels > MAX_COLUMNS:
                raise PocketfedError(
                    f"can standardise {MAX_COLUMNS:,} values along the last axis, not {channels:,}"
                )
            target = Scaling() if task == "regression" and y.size == len(y) else None
            schema = dataclasses.replace(schema, channels=(Scaling(),) * channels, target=target)
        if y.size > len(y) and _scales_outputs(examples.y, data, task):
            count = next(count for count in (y[0].size, y.shape[-1], 1) if count <= MAX_COLUMNS)
            schema = dataclasses.replace(schema, targets=(Scaling(),) * count)
        named = [each for each in owners if each is not None]
        if 0 < len(named) < len(files):
            raise PocketfedError("only some of its files have a client array")
        source = Source(schema, examples, owners=natural(np.concatenate(named)) if named else None)
    return source, [len(part) for part in parts]


def _scales_outputs(y: Array, data: DataSettings, task: Task | None) -> bool:
    """Whether to scale each of several outputs: if asked to, or if some would drown the others' loss."""
    if data.scaling == "standard" and task == "regression":
        return True
    is_regression = task == "regression" or (task is None and y.dtype.kind == "f" and (y % 1).any())
    # Labels within 1 may be meant for a last layer, such as a sigmoid, that could not reach scaled ones.
    if data.scaling == "none" or not is_regression or np.abs(y).max() <= 1:
        return False
    deviations = y.std(axis=0)[y.min(axis=0) < y.max(axis=0)]
    return bool((deviations * _UNLIKE_DEVIATIONS < deviations.max(initial=0)).any())


def _image_schema(files: Sequence[Path], roots: Sequence[Path], data: DataSettings) -> Schema:
    found = list(map(class_folder, files, roots))
    # Folders A and a are two classes if they lie side by side, and one if two people each made one.
    siblings = collections.defaultdict(set)
    for root, name in zip(roots, found, strict=True):
        siblings[root].add(name)
    exact = any(map(has_lookalikes, (*siblings.values(), data.classes)))
    names = class_names(list(dict.fromkeys(found)), data, exact=exact)
    side = data.image_size or DEFAULT_IMAGE_SIZE
    return Schema(kind="images", label_names=names, exact_labels=exact, image_shape=(side, side, 3))


def _text_schema(data: DataSettings) -> Schema:
    return Schema(kind="text", sequence_length=data.sequence_length or Schema.sequence_length)


def _entries(files: Sequence[Path], counts: Sequence[int], root: Path) -> Partition:
    """One client for each file or folder directly inside `root`."""
    names = [file.stem if file.parent == root else file.relative_to(root).parts[0] for file in files]
    return natural(np.repeat(names, counts))


def _read_test(path: Path, schema: Schema) -> Examples:
    files = files_for(path, schema.kind)
    test = joined([part for file in files for part in read_stored(file, path, schema)], path)
    with explained(path):
        return Examples(test.x, targets(test.y, schema)) if test.y.dtype.kind == "U" else test
