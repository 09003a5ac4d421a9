"""The files beside a packaged model that tell an app how to feed it and how to name its answers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pocketfed.core.files import to_json, write_atomically
from pocketfed.core.records import since
from pocketfed.core.settings import Task
from pocketfed.runtime.model_spec import ModelSpec
from pocketfed.runtime.schema import MAX_DEVIATIONS, Column, Kind, Scaling, Schema


@dataclass(frozen=True, kw_only=True)
class Description:
    """schema.json. docs/data.md explains each key; those that do not apply are empty."""

    format: Literal[1, 2] = 1
    task: Task
    kind: Kind
    input_shape: tuple[int, ...]
    input_dtype: str
    columns: tuple[Column, ...]
    channels: tuple[Scaling, ...]
    clip: float
    image_shape: tuple[int, ...]
    crop: int | None
    label_names: tuple[str, ...]
    target: Scaling | None
    targets: tuple[Scaling, ...] = since(2, ())


def write_description(schema: Schema, spec: ModelSpec, folder: Path) -> None:
    """schema.json, and labels.txt with a line for each class if there are classes."""
    names = () if spec.task == "regression" or schema.kind == "text" else class_labels(schema, spec)
    description = Description(
        task=spec.task,
        kind=schema.kind,
        input_shape=spec.input_shape,
        input_dtype=spec.input_dtype,
        columns=schema.columns,
        channels=schema.channels,
        clip=MAX_DEVIATIONS,
        image_shape=schema.image_shape,
        crop=schema.crop,
        label_names=names,
        target=schema.target,
        targets=schema.targets,
    )
    write_atomically(folder / "schema.json", to_json(description))
    if names:
        write_atomically(folder / "labels.txt", "".join(f"{name}\n" for name in names).encode())


def class_labels(schema: Schema, spec: ModelSpec) -> tuple[str, ...]:
    """A name for each class that the model tells apart: its number, where the data gave it none."""
    return (*schema.label_names, *map(str, range(len(schema.label_names), spec.classes or 0)))
