"""Decides from sampled cells which column is the time, which are free text, and which are categories."""

import collections
import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pocketfed.core.data_settings import DataSettings
from pocketfed.core.errors import PocketfedError
from pocketfed.inputs.parsing.categories import folded, listed, tidy
from pocketfed.inputs.parsing.column_profile import ColumnProfile, profile_columns
from pocketfed.inputs.parsing.csv_layout import find_columns
from pocketfed.inputs.parsing.markers import markers_for, without_markers
from pocketfed.inputs.parsing.times import DAY, TimeReader, are_unix_times

_LEAST_TIMES = 10
_MOST_USEFUL_CATEGORIES = 200
_ID = re.compile(r"(.* )?(id|uid|uuid|guid)|id .*|index|idx|row ?(id|no|num|number)?|unnamed \d+")
_PERSON = re.compile(r"(user|client|device|subject|participant|patient|person|site)( ?(id|name))?")


@dataclass
class ColumnChoices:
    """Column names, each with the reason, which completes "it ..."."""

    drop: dict[str, str] = field(default_factory=dict)
    categories: dict[str, str] = field(default_factory=dict)


def _choose(inputs: Sequence[ColumnProfile], *, has_time: bool) -> ColumnChoices:
    choices = ColumnChoices()
    for profile in inputs:
        if reason := _why_useless(profile):
            choices.drop[profile.name] = reason
        elif _numbers_things(profile):
            choices.categories[profile.name] = "seems to number things, not to measure them"
        elif _is_mixed(profile):
            choices.categories[profile.name] = "mixes numbers and words"
    return choices if len(choices.drop) < len(inputs) or has_time else ColumnChoices()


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
    if profile.holds_timestamps:
        return "holds dates or times"
    is_words = not profile.is_numeric or _is_mixed(profile)
    if is_words and profile.distinct > min(_MOST_USEFUL_CATEGORIES, max(profile.filled.total() / 2, 10)):
        return "holds too many different words for a category"
    return None


def _numbers_things(profile: ColumnProfile) -> bool:
    is_few = profile.distinct <= min(_MOST_USEFUL_CATEGORIES, profile.filled.total() / 5)
    is_whole = profile.is_numeric and not any(number % 1 for number in profile.numbers)
    return is_few and is_whole and bool(_ID.fullmatch(_words(profile.name)))


def _likely_time(inputs: Sequence[ColumnProfile]) -> tuple[str, ...]:
    """Returns the column that says when a row was recorded, or a date's and a time of day's."""
    dates, clocks = {}, []
    for profile in inputs:
        if profile.holds_timestamps:
            seconds = TimeReader("day-first").read(profile.cells)
            seconds = seconds[np.isfinite(seconds)]
        elif profile.is_numeric and are_unix_times(np.array(profile.numbers)):
            seconds = np.array(profile.numbers)
        else:
            continue
        in_order = max((np.diff(seconds) >= 0).sum(), (np.diff(seconds) <= 0).sum()) / len(profile.cells)
        if len(seconds) < 0.9 * len(profile.cells):
            continue
        if (np.abs(seconds) <= DAY).all():
            clocks.append(profile)
        elif profile.holds_timestamps or in_order > 0.8:
            dates[profile] = (round(in_order, 1), not (seconds % DAY).any())
    chosen = clocks[:1]
    if dates:
        date = max(dates, key=lambda profile: dates[profile][0])
        chosen = [date, *chosen] if dates[date][1] else [date]
    is_varied = any(profile.distinct >= _LEAST_TIMES for profile in chosen)
    return tuple(profile.name for profile in chosen) if is_varied else ()


def _is_mixed(profile: ColumnProfile) -> bool:
    """A few words among many different numbers are more likely mistakes, which the reader will name."""
    share = profile.numeric_share
    return profile.is_numeric and share < 1 and (share < 0.9 or profile.distinct <= 10)


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def examine_table(
    files: Sequence[Path], data: DataSettings, *, needs_label: bool = True
) -> tuple[DataSettings, ColumnChoices, list[str]]:
    """Returns `data` with columns to drop or read as categories, the reasons, and hints for the user."""
    roles = [name for name in (data.label, data.client) if name is not None]
    profiles = profile_columns(files, [*roles, *data.time_columns], data.drop, data.file_options)
    header = [profile.name for profile in profiles]
    profiles = without_markers(profiles, markers_for(data, header))
    if data.label is None and needs_label:
        raise PocketfedError(f"say with --label which column to predict: {listed(header, most=60)}")
    settled = find_columns(header, roles)
    inputs = [profile for at, profile in enumerate(profiles) if at not in settled]
    if not data.time and (time := _likely_time(inputs)):
        data = dataclasses.replace(data, time=time[0] if len(time) == 1 else time)
    timed = [profiles[at] for at in find_columns(header, data.time_columns)]
    inputs = [profile for profile in inputs if profile not in timed]
    choices, hints = _choose(inputs, has_time=bool(timed)), []
    if data.client is None and not data.per_client and (client := _likely_client(inputs)):
        hints.append(f"If {client!r} says whose row it is, start again with it as --client.")
    for profile in (*(profiles[at] for at in settled[:1] if data.label), *inputs):
        if (
            not profile.is_numeric
            and profile.name not in choices.drop
            and (ways := _merged_spellings(profile))
        ):
            hints.append(f"In {profile.name!r}, spellings such as {listed(ways)} count as one.")
    data = dataclasses.replace(data, drop=(*data.drop, *choices.drop), categories=tuple(choices.categories))
    return data, choices, hints
