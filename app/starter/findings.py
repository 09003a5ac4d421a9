"""Examines a sample of the user's data, to choose its [data] settings."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.core.data_settings import DataSettings
from pocketfed.core.errors import PocketfedError
from pocketfed.core.settings import Task
from pocketfed.inputs.federation import Federation, divide
from pocketfed.inputs.formats.base import Source
from pocketfed.inputs.formats.labels import guess_task
from pocketfed.inputs.formats.signal import as_table, forecast_names
from pocketfed.inputs.parsing.categories import listed
from pocketfed.inputs.reading import FORMATS, kind_of, load_own_data
from pocketfed.inputs.recognition import with_names
from pocketfed.inputs.signal_clients import usual_clients
from pocketfed.starter.association import giveaways
from pocketfed.starter.columns import ColumnChoices, examine_table
from pocketfed.starter.signals import with_windows
from pocketfed.starter.values import find_markers, useless_columns

_MOST_DEALT_CLIENTS = 10
_LEAST_DEALT_EXAMPLES = 20
_BINS = 24
_MOST_BINNED_INPUTS = 2048  # A device keeps four bytes for each, in every row.
_POOL_BELOW = 5
_RARE = 0.1  # Of the commonest class's examples.
_MOST_LISTED = 10
_CYCLE_NAMES = {"day": "hour", "week": "weekday", "year": "season"}


@dataclass(frozen=True)
class Findings:
    """The settings that `init` chose for a sample, and its reasons."""

    data: DataSettings
    task: Task
    federation: Federation
    choices: ColumnChoices
    hints: Sequence[str]

    @property
    def class_counts(self) -> Array:
        """How many examples each named class has."""
        names, y = self.federation.schema.label_names, self.federation.source.examples.y
        is_named = bool(names) and self.task == "classification"
        return np.bincount(y.ravel().astype(np.int64), minlength=len(names)) if is_named else np.zeros(0)

    @property
    def has_rare_class(self) -> bool:
        counts = self.class_counts[self.class_counts > 0]
        return len(counts) > 1 and bool(counts.min() < _RARE * counts.max())

    @property
    def class_weights(self) -> dict[str, float]:
        """The square roots of balanced weights, with a mean of 1 over the examples, if a class is rare.

        Fully balanced weights rank the examples no better, and raise so many false alarms that accuracy falls
        below that of always answering the commonest class.
        """
        if not self.has_rare_class:
            return {}
        counts, names = self.class_counts, self.federation.schema.label_names
        scale = counts.sum() / np.sqrt(counts).sum()
        pairs = zip(names, counts, strict=True)
        return {name: float(f"{scale / count**0.5:.3g}") for name, count in pairs if count}

    def sentences(self) -> Iterator[str]:
        schema, sizes = self.federation.schema, self.federation.sizes.values()
        examples = self.federation.source.examples
        whose = (
            f"dealt {'in stretches' if schema.window else 'at random'} to"
            if self.federation.source.owners is None
            else "from"
        )
        yield (
            f"{len(examples):,} examples {whose} {len(sizes):,} clients, "
            f"who train on {min(sizes):,} to {max(sizes):,} each."
        )
        if count := self.federation.is_validation.sum():
            yield f"Each client holds back about {schema.holdout:.0%} to score on ({count:,} in all)."
        if schema.block is not None and schema.window is None:
            length = timedelta(seconds=min(schema.block, 1e12)) if schema.time else f"{schema.block:g} rows"
            yield f"The rows are in time order, so they are held back in blocks of {length}, between gaps."
        yield self._task()
        yield from self._shares()
        yield from FORMATS[schema.kind].describe(self.federation.source)
        yield from self._encodings()
        yield from (f"Left out {name!r}: it {why}." for name, why in self.choices.drop.items())
        yield from (
            f"Read {name!r} as categories: it {why}." for name, why in self.choices.categories.items()
        )
        yield from self.hints

    def _shares(self) -> Iterator[str]:
        counts, names = self.class_counts, self.federation.schema.label_names
        order = np.argsort(-counts, kind="stable").tolist()
        if shares := [f"{names[at]!r:.40} {counts[at] / counts.sum():.1%}" for at in order]:
            if len(shares) > _MOST_LISTED:
                shares[_MOST_LISTED - 2 : -1] = ["..."]
            yield f"Class shares: {', '.join(shares)}."
        if self.has_rare_class:
            yield "Some classes are rare, so their examples weigh more in training. Accuracy will say little."

    def _encodings(self) -> Iterator[str]:
        schema = self.federation.schema
        for column in schema.columns:
            if column.cycles:
                cycles = ", ".join(_CYCLE_NAMES[cycle] for cycle in column.cycles)
                yield f"From the time in {column.name!r}: {cycles}."
            elif column.cycles is not None and not schema.window:
                yield f"{column.name!r} only orders the rows: it spans too little to learn a cycle from."
        for values in dict.fromkeys(each.values for each in schema.missing):
            names = [each.column for each in schema.missing if each.values == values]
            yield f"Read {' and '.join(values)} as missing in {listed(names, most=20)}."

    def _task(self) -> str:
        schema = self.federation.schema
        label = repr(schema.label) if schema.label else "the label"
        if self.task == "tokens":
            return "Task: predict the next character of each line."
        if self.task == "anomaly":
            return "Task: anomaly detection. The model learns what is usual, so most of the data must be."
        if self.task == "forecast":
            names = tuple(schema.numbers[at].name for at in schema.windowing.forecast)
            return f"Task: forecast {listed(names)}, {schema.windowing.horizon:,} readings ahead."
        if self.task == "regression":
            return (
                f"Task: regression, with {label} as a quantity (--task classification if it numbers classes)."
            )
        if not (names := schema.label_names):
            return f"Task: {self.task}, with numbered classes (--task regression if they are quantities)."
        return f"Task: classification of {label} into {len(names):,} classes ({listed(names)})."


def examine(data: DataSettings, task: Task | None, *, single_rows: bool = False) -> Findings:
    """Completes `data`, whose paths are the user's own, and reads all of it as a run will."""
    path, choices, hints = Path(data.path or ""), ColumnChoices(), list[str]()
    needs_table = data.label is not None or task in ("forecast", "anomaly") or bool(data.window)
    kind = kind_of(path, has_label=needs_table, data=data)
    data = with_names(data, kind, FORMATS[kind].files(path), path)
    asked, (plain, plain_task) = data, as_table(data, task)
    if kind == "table":
        data, choices, hints = examine_table(
            FORMATS[kind].files(path), plain, needs_label=plain_task != "anomaly"
        )
    source = _load(data, plain_task)
    if kind == "table":
        kept = forecast_names(asked.label, source.schema) if task == "forecast" and asked.label else ()
        data, source = _refined(data, source, choices, plain_task, kept)
        if not single_rows and (signal := with_windows(asked, data, source, task, choices)):
            data, source = signal, _load(signal, task)
        elif data.label is not None:
            hints += giveaways(source)
    task = task or _task_of(source)
    data = FORMATS[kind].suggest(data, source)
    if data.scaling is not None:  # It changes the schema.
        source = _load(data, task)
    if source.owners is None and data.name_pattern:
        hints.append(
            'If a part of the names says whose file it is, give --name-pattern "{label}_{client}_*".'
        )
    if source.owners is None and data.window:
        data = dataclasses.replace(data, clients=usual_clients(source))
    elif source.owners is None:
        clients = min(max(len(source.examples) // _LEAST_DEALT_EXAMPLES, 2), _MOST_DEALT_CLIENTS)
        data = dataclasses.replace(data, partition="iid", clients=clients)
    federation = divide(source, data, seed=0)
    # Written down, the split stays the same as the sample grows.
    return Findings(
        dataclasses.replace(data, block=federation.schema.block), task, federation, choices, hints
    )


def _refined(
    data: DataSettings, source: Source, choices: ColumnChoices, task: Task | None, kept: Sequence[str]
) -> tuple[DataSettings, Source]:
    """Completes a table's settings from all of its values, and adds to `choices`."""
    if not data.missing and (markers := find_markers(source)):
        data = dataclasses.replace(data, missing=dict(markers))
        source = _load(data, task)
    useless = {name: why for name, why in useless_columns(source).items() if name not in kept}
    choices.drop |= useless
    choices.categories = {name: why for name, why in choices.categories.items() if name not in useless}
    columns = [column for column in source.schema.columns if column.name not in useless]
    if not columns:
        raise PocketfedError("no column that is left to learn from ever changes")
    numbers = sum(column.scaling is not None for column in columns)
    bins = min(_BINS, _MOST_BINNED_INPUTS // numbers) if numbers else 0
    data = dataclasses.replace(
        data,
        drop=(*data.drop, *useless),
        categories=tuple(choices.categories),
        date_order=source.schema.date_order,
        bins=max(bins, 1) if numbers and task != "anomaly" else None,
        pool_below=_POOL_BELOW if any(column.is_category for column in columns) else None,
    )
    return data, _load(data, task) if useless else dataclasses.replace(source, settings=data)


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
