"""Judging a table's columns: which would mislead a model, and which numbers are really names."""

import collections
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from pocketfed.inputs.survey import Profile
from pocketfed.inputs.words import folded, tidy

_FEW_VALUES = 50
_MOST_USEFUL_CATEGORIES = 200
_ID = re.compile(r"(.* )?(id|uid|uuid|guid)|id .*|index|idx|row ?(id|no|num|number)?|unnamed \d+")
_TIME = re.compile(r"(.* )?(time|timestamp|ts|date|datetime|epoch)( .*)?")
_PERSON = re.compile(r"(user|client|device|subject|participant|patient|person|site)( ?(id|name))?")
_DATE = re.compile(
    r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}\b.*|\d{1,2}[ -][^\W\d]{3,}\.?[ -]\d{2,4}\b.*|\d\d?:\d\d.*"
)


@dataclass
class Verdicts:
    """Column names, each with the reason, which completes "it ..."."""

    drop: dict[str, str] = field(default_factory=dict)
    categories: dict[str, str] = field(default_factory=dict)


def judge(inputs: Sequence[Profile]) -> Verdicts:
    verdicts = Verdicts()
    for profile in inputs:
        if reason := _why_useless(profile):
            verdicts.drop[profile.name] = reason
        elif profile.is_numeric and _ID.fullmatch(_words(profile.name)):
            verdicts.categories[profile.name] = "seems to number things, not to measure them"
        elif _is_mixed(profile):
            verdicts.categories[profile.name] = "mixes numbers and words"
    # A model needs some input, and a lone column that counts up may well be it.
    return verdicts if len(verdicts.drop) < len(inputs) else Verdicts()


def likely_client(inputs: Sequence[Profile]) -> str | None:
    named = (profile for profile in inputs if _PERSON.fullmatch(_words(profile.name)))
    return next((profile.name for profile in named if 1 < profile.distinct <= len(profile.cells) / 2), None)


def merged_spellings(profile: Profile) -> list[str]:
    """The first word that the column spells in several ways, in all of them."""
    spellings = collections.defaultdict(set)
    for cell in profile.filled:
        spellings[folded(cell)].add(tidy(cell))
    return next((sorted(ways) for ways in spellings.values() if len(ways) > 1), [])


def _why_useless(profile: Profile) -> str | None:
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


def _is_mixed(profile: Profile) -> bool:
    """A few words among many different numbers are more likely mistakes, which the reader will name."""
    share = profile.numeric_share
    return profile.is_numeric and share < 1 and (share < 0.9 or profile.distinct <= 10)


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
