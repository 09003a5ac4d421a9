"""Looking at a sample of the user's data to choose its [data] settings."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pocketfed.core.arrays import Array, Examples
from pocketfed.core.data_settings import MAX_CLASSES, DataSettings
from pocketfed.core.errors import PocketfedError
from pocketfed.core.settings import Task
from pocketfed.inputs.federation import Federation, divide
from pocketfed.inputs.own_data import DEFAULT_IMAGE_SIZE, kind_of, load_own_data
from pocketfed.inputs.reading import files_for
from pocketfed.inputs.sheet import find_columns
from pocketfed.inputs.source import Source
from pocketfed.inputs.survey import MOST_NUMBERED_CLASSES, survey
from pocketfed.starter.columns import Verdicts, judge, likely_client, merged_spellings

_MOST_DEALT_CLIENTS = 10
_LEAST_DEALT_EXAMPLES = 20


@dataclass(frozen=True)
class Findings:
    data: DataSettings
    task: Task
    federation: Federation
    verdicts: Verdicts
    hints: Sequence[str]

    def sentences(self) -> Iterator[str]:
        schema, sizes = self.federation.schema, self.federation.sizes.values()
        examples = self.federation.source.examples
        whose = "dealt at random to" if self.federation.source.owners is None else "from"
        yield (
            f"{len(examples):,} examples {whose} {len(sizes):,} clients, "
            f"who train on {min(sizes):,} to {max(sizes):,} each."
        )
        if held := self.federation.held.sum():
            yield f"Each client holds back about {schema.holdout:.0%} to score on ({held:,} in all)."
        yield self._task()
        if schema.kind == "table":
            worded = [column.name for column in schema.columns if column.scaling is None]
            numbers, listed = len(schema.columns) - len(worded), f" ({_listed(worded)})" if worded else ""
            yield f"Input columns: {numbers:,} of numbers, {len(worded):,} of categories{listed}."
            if gaps := np.isnan(examples.x).any(axis=1).sum():
                yield f"Rows with missing cells: {gaps:,}. A missing number counts as its column's mean."
        elif schema.kind != "text":
            yield f"Inputs: {schema.kind} of shape {examples.x.shape[1:]}."
        yield from (f"Left out {name!r}: it {why}." for name, why in self.verdicts.drop.items())
        yield from (
            f"Read {name!r} as categories: it {why}." for name, why in self.verdicts.categories.items()
        )
        yield from self.hints

    def _task(self) -> str:
        schema = self.federation.schema
        label = repr(schema.label) if schema.label else "the label"
        if self.task == "tokens":
            return "Task: predict the next character of each line."
        if self.task == "regression":
            return (
                f"Task: regression, with {label} as a quantity (--task classification if it numbers classes)."
            )
        if not (names := schema.label_names):
            return f"Task: {self.task}, with numbered classes (--task regression if they are quantities)."
        return f"Task: classification of {label} into {len(names):,} classes ({_listed(names)})."


def examine(data: DataSettings, task: Task | None) -> Findings:
    """Complete `data`, whose paths are the user's own, and read all of it as a run will."""
    path, verdicts, hints = Path(data.path or ""), Verdicts(), list[str]()
    kind = kind_of(path, has_label=data.label is not None)
    if kind == "table":
        data, verdicts, hints = _examine_table(files_for(path, kind), data)
    elif kind == "images":
        data = dataclasses.replace(data, image_size=DEFAULT_IMAGE_SIZE)
    source = _load(data, task)
    if kind == "table" and (constant := _constant_columns(source)):
        verdicts.drop |= constant
        data = dataclasses.replace(data, drop=(*data.drop, *constant))
        source = _without_columns(source, constant)
    if kind == "images" and {"train", "test"} <= {name.lower() for name in source.schema.label_names}:
        raise PocketfedError(f"{path} has train and test folders: give them as --data and --test-data")
    task = task or _task_of(source)
    if kind == "arrays":
        data = dataclasses.replace(data, scaling="pixels" if source.schema.kind == "images" else "standard")
        source = _load(data, task)
    if source.owners is None:
        clients = min(max(len(source.examples) // _LEAST_DEALT_EXAMPLES, 2), _MOST_DEALT_CLIENTS)
        data = dataclasses.replace(data, partition="iid", clients=clients)
    return Findings(data, task, divide(source, data, seed=0), verdicts, hints)


def _load(data: DataSettings, task: Task | None) -> Source:
    return load_own_data(Path(data.path or ""), Path(data.test_path) if data.test_path else None, data, task)


def _examine_table(files: Sequence[Path], data: DataSettings) -> tuple[DataSettings, Verdicts, list[str]]:
    roles = [name for name in (data.label, data.client) if name is not None]
    profiles = survey(files, roles, data.drop)
    header = [profile.name for profile in profiles]
    if data.label is None:
        raise PocketfedError(f"say with --label which column to predict: {_listed(header, most=60)}")
    settled = find_columns(header, roles)
    inputs = [profile for at, profile in enumerate(profiles) if at not in settled]
    verdicts, hints = judge(inputs), []
    if data.client is None and not data.per_client and (client := likely_client(inputs)):
        hints.append(f"If {client!r} says whose row it is, start again with it as --client.")
    for profile in (profiles[settled[0]], *inputs):
        if (
            not profile.is_numeric
            and profile.name not in verdicts.drop
            and (ways := merged_spellings(profile))
        ):
            hints.append(f"In {profile.name!r}, spellings such as {_listed(ways)} count as one.")
    data = dataclasses.replace(data, drop=(*data.drop, *verdicts.drop), categories=tuple(verdicts.categories))
    return data, verdicts, hints


def _constant_columns(source: Source) -> dict[str, str]:
    """Judged on every row, since a rare value can be the one that matters."""
    found = {}
    for column, values in zip(source.schema.columns, source.examples.x.T, strict=True):
        known = values[~np.isnan(values)]
        if not len(known):
            found[column.name] = "is empty"
        elif known.min() == known.max() and (column.scaling is not None or len(known) == len(values)):
            found[column.name] = "never changes"
    return found


def _without_columns(source: Source, names: Collection[str]) -> Source:
    kept = [at for at, column in enumerate(source.schema.columns) if column.name not in names]
    if not kept:
        raise PocketfedError("no column that is left to learn from ever changes")
    schema = dataclasses.replace(source.schema, columns=tuple(source.schema.columns[at] for at in kept))
    test = source.test and Examples(source.test.x[:, kept], source.test.y)
    examples = Examples(source.examples.x[:, kept], source.examples.y)
    return dataclasses.replace(source, schema=schema, examples=examples, test=test)


def _task_of(source: Source) -> Task:
    schema, y = source.schema, source.examples.y
    if schema.kind == "text":
        return "tokens"
    if schema.label_scalings:
        return "regression"
    if y.size > len(y):
        return "binary" if np.isin(y, (0, 1)).all() else "regression"
    return "classification" if schema.label_names or _numbers_classes(y) else "regression"


def _numbers_classes(y: Array) -> bool:
    values = np.unique(y)
    if not 0 <= values[0] <= values[-1] < MAX_CLASSES or (values % 1).any():
        return False
    return len(values) <= MOST_NUMBERED_CLASSES or (y.dtype.kind != "f" and len(values) == values[-1] + 1)


def _listed(names: Sequence[str], most: int = 10) -> str:
    return ", ".join(f"{name!r:.40}" for name in names[:most]) + (", ..." if len(names) > most else "")
