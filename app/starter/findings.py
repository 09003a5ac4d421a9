"""Examines a sample of the user's data, to choose its [data] settings."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pocketfed.core.data_settings import DataSettings
from pocketfed.core.settings import Task
from pocketfed.inputs.federation import Federation, divide
from pocketfed.inputs.formats.base import Source
from pocketfed.inputs.formats.labels import guess_task
from pocketfed.inputs.parsing.categories import listed
from pocketfed.inputs.reading import FORMATS, kind_of, load_own_data
from pocketfed.starter.columns import (
    ColumnChoices,
    constant_columns,
    examine_table,
    without_columns,
)

_MOST_DEALT_CLIENTS = 10
_LEAST_DEALT_EXAMPLES = 20


@dataclass(frozen=True)
class Findings:
    """The settings that `init` chose for a sample, and its reasons."""

    data: DataSettings
    task: Task
    federation: Federation
    choices: ColumnChoices
    hints: Sequence[str]

    def sentences(self) -> Iterator[str]:
        schema, sizes = self.federation.schema, self.federation.sizes.values()
        examples = self.federation.source.examples
        whose = "dealt at random to" if self.federation.source.owners is None else "from"
        yield (
            f"{len(examples):,} examples {whose} {len(sizes):,} clients, "
            f"who train on {min(sizes):,} to {max(sizes):,} each."
        )
        if count := self.federation.is_validation.sum():
            yield f"Each client holds back about {schema.holdout:.0%} to score on ({count:,} in all)."
        yield self._task()
        yield from FORMATS[schema.kind].describe(self.federation.source)
        yield from (f"Left out {name!r}: it {why}." for name, why in self.choices.drop.items())
        yield from (
            f"Read {name!r} as categories: it {why}." for name, why in self.choices.categories.items()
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
        return f"Task: classification of {label} into {len(names):,} classes ({listed(names)})."


def examine(data: DataSettings, task: Task | None) -> Findings:
    """Completes `data`, whose paths are the user's own, and reads all of it as a run will."""
    path, choices, hints = Path(data.path or ""), ColumnChoices(), list[str]()
    kind = kind_of(path, has_label=data.label is not None)
    if kind == "table":
        data, choices, hints = examine_table(FORMATS[kind].files(path), data)
    source = _load(data, task)
    if source.schema.columns and (constant := constant_columns(source)):
        choices.drop |= constant
        data = dataclasses.replace(data, drop=(*data.drop, *constant))
        source = without_columns(source, constant)
    task = task or _task_of(source)
    data = FORMATS[kind].suggest(data, source)
    if data.scaling is not None:  # It changes the schema.
        source = _load(data, task)
    if source.owners is None:
        clients = min(max(len(source.examples) // _LEAST_DEALT_EXAMPLES, 2), _MOST_DEALT_CLIENTS)
        data = dataclasses.replace(data, partition="iid", clients=clients)
    return Findings(data, task, divide(source, data, seed=0), choices, hints)


def _load(data: DataSettings, task: Task | None) -> Source:
    return load_own_data(Path(data.path or ""), Path(data.test_path) if data.test_path else None, data, task)


def _task_of(source: Source) -> Task:
    """Returns the task that reading the sample has settled, or else the one that its labels suggest."""
    schema, y = source.schema, source.examples.y
    if schema.label_scalings:
        return "regression"
    if schema.label_names and y.size == len(y):
        return "classification"
    return guess_task(y, reads_tokens=FORMATS[schema.kind].predicts_tokens)
