"""Decides which of a table's columns would mislead a model, and which numbers are really categories."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pocketfed.core.arrays import Examples
from pocketfed.core.data_settings import DataSettings
from pocketfed.core.errors import PocketfedError
from pocketfed.inputs.formats.base import Source
from pocketfed.inputs.parsing.categories import folded, listed, tidy
from pocketfed.inputs.parsing.column_profile import ColumnProfile, profile_columns
from pocketfed.inputs.parsing.csv_layout import find_columns

_FEW_VALUES = 50
_MOST_USEFUL_CATEGORIES = 200
_ID = re.compile(r"(.* )?(id|uid|uuid|guid)|id .*|index|idx|row ?(id|no|num|number)?|unnamed \d+")
_TIME = re.compile(r"(.* )?(time|timestamp|ts|date|datetime|epoch)( .*)?")
_PERSON = re.compile(r"(user|client|device|subject|participant|patient|person|site)( ?(id|name))?")
_DATE = re.compile(
    r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}\b.*|\d{1,2}[ -][^\W\d]{3,}\.?[ -]\d{2,4}\b.*|\d\d?:\d\d.*"
)


@dataclass
class ColumnChoices:
    """Column names, each with the reason, which completes "it ..."."""

    drop: dict[str, str] = field(default_factory=dict)
    categories: dict[str, str] = field(default_factory=dict)


def _choose(inputs: Sequence[ColumnProfile]) -> ColumnChoices:
    choices = ColumnChoices()
    for profile in inputs:
        if reason := _why_useless(profile):
            choices.drop[profile.name] = reason
        elif profile.is_numeric and _ID.fullmatch(_words(profile.name)):
            choices.categories[profile.name] = "seems to number things, not to measure them"
        elif _is_mixed(profile):
            choices.categories[profile.name] = "mixes numbers and words"
    # A model needs some input, and a lone column that counts up may well be it.
    return choices if len(choices.drop) < len(inputs) else ColumnChoices()


def _likely_client(inputs: Sequence[ColumnProfile]) -> str | None:
    named = (profile for profile in inputs if _PERSON.fullmatch(_words(profile.name)))
    return next((profile.name for profile in named if 1 < profile.distinct <= len(profile.cells) / 2), None)


def _merged_spellings(profile: ColumnProfile) -> list[str]:
    """Returns all spellings of the first category that the column spells in several ways."""
    spellings = collections.defaultdict(set)
    for cell in profile.filled:
        spellings[folded(cell)].add(tidy(cell))
    return next((sorted(ways) for ways in spellings.values() if len(ways) > 1), [])


def _why_useless(profile: ColumnProfile) -> str | None:
    name, filled = _words(profile.name), profile.filled.total()
    is_varied = profile.distinct > _FEW_VALUES or profile.distinct > max(filled / 2, 5)
    if _ID.fullmatch(name) and is_varied:
        return "is an id"
    if sum(count for cell, count in profile.filled.items() if _DATE.fullmatch(cell.strip())) > filled / 2:
        return "holds dates or times"
    if profile.is_numeric and not _is_mixed(profile):
        numbers = profile.numbers
        steps = [after - before for before, after in itertools.pairwise(numbers)]
        if is_varied and _counts_rows(numbers, steps):
            return "counts the rows"
        rises = sum(step >= 0 for step in steps) > 0.9 * len(steps)
        if is_varied and _TIME.fullmatch(name) and numbers and (rises or min(numbers) > 1e9):
            return "holds dates or times"
    elif profile.distinct > min(_MOST_USEFUL_CATEGORIES, max(filled / 2, 10)):
        return "holds too many different words for a category"
    return None


def _counts_rows(numbers: Sequence[float], steps: Sequence[float]) -> bool:
    """Whole numbers that rise in even steps, perhaps starting again for each client, or a shuffled range."""
    if len(numbers) < 10 or any(number % 1 for number in numbers):
        return False
    step, count = collections.Counter(steps).most_common(1)[0]
    is_range = len(set(numbers)) == len(numbers) == max(numbers) - min(numbers) + 1
    return is_range or (step > 0 and count > 0.9 * len(steps))


def _is_mixed(profile: ColumnProfile) -> bool:
    """A few words among many different numbers are more likely mistakes, which the reader will name."""
    share = profile.numeric_share
    return profile.is_numeric and share < 1 and (share < 0.9 or profile.distinct <= 10)


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def examine_table(files: Sequence[Path], data: DataSettings) -> tuple[DataSettings, ColumnChoices, list[str]]:
    """Returns `data` with columns to drop or read as categories, the reasons, and hints for the user."""
    roles = [name for name in (data.label, data.client) if name is not None]
    profiles = profile_columns(files, roles, data.drop, data.file_options)
    header = [profile.name for profile in profiles]
    if data.label is None:
        raise PocketfedError(f"say with --label which column to predict: {listed(header, most=60)}")
    settled = find_columns(header, roles)
    inputs = [profile for at, profile in enumerate(profiles) if at not in settled]
    choices, hints = _choose(inputs), []
    if data.client is None and not data.per_client and (client := _likely_client(inputs)):
        hints.append(f"If {client!r} says whose row it is, start again with it as --client.")
    for profile in (profiles[settled[0]], *inputs):
        if (
            not profile.is_numeric
            and profile.name not in choices.drop
            and (ways := _merged_spellings(profile))
        ):
            hints.append(f"In {profile.name!r}, spellings such as {listed(ways)} count as one.")
    data = dataclasses.replace(data, drop=(*data.drop, *choices.drop), categories=tuple(choices.categories))
    return data, choices, hints


def constant_columns(source: Source) -> dict[str, str]:
    """Finds the columns that never change. It looks at every row, since a rare value may matter."""
    found = {}
    for column, values in zip(source.schema.columns, source.examples.x.T, strict=True):
        known = values[~np.isnan(values)]
        if not len(known):
            found[column.name] = "is empty"
        elif known.min() == known.max() and (column.scaling is not None or len(known) == len(values)):
            found[column.name] = "never changes"
    return found


def without_columns(source: Source, names: Collection[str]) -> Source:
    kept = [at for at, column in enumerate(source.schema.columns) if column.name not in names]
    if not kept:
        raise PocketfedError("no column that is left to learn from ever changes")
    schema = dataclasses.replace(source.schema, columns=tuple(source.schema.columns[at] for at in kept))
    test = source.test and Examples(source.test.x[:, kept], source.test.y)
    examples = Examples(source.examples.x[:, kept], source.examples.y)
    return dataclasses.replace(source, schema=schema, examples=examples, test=test)
