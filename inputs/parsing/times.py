"""Reads timestamps as people and loggers write them, as seconds since 1970.

A log has millions of timestamps but few shapes, such as "00/00/0000 0:00 PM". Each shape is parsed once, and
NumPy then takes the digits out of all the cells that have it. A date alone is its midnight and a time of day
alone falls on the first day, so separate date and time columns add up to one timestamp.
"""

import functools
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.core.data_settings import DateOrder
from pocketfed.core.errors import PocketfedError
from pocketfed.inputs.parsing.numbers import is_blank, read_numbers, shown_mark

DAY = 86_400
_UNIX_SECONDS = (6.3e8, 4.2e9)  # From 1990 to 2103.
_LONGEST = 64
_MONTHS = "january february march april may june july august september october november december"
_MONTH = r"(?P<name>[a-z]{3,9})\.?"
_DAY = r"(?P<day>00?)(?:st|nd|rd|th|\.)?"
_DATES = (
    r"(?P<year>0000)(?P<mark>[-/._])(?P<month>00?)(?P=mark)(?P<day>00?)",
    r"(?P<year>0000)(?P<month>00)(?P<day>00)(?=[t_ -]0)",
    r"(?P<first>00?)(?P<mark>[-/]|\.\s?)(?P<second>00?)(?P=mark)(?P<year>0000|00)",
    rf"{_DAY}[-/\s]*{_MONTH}[-/,\s]*(?P<year>0000|00)",
    rf"{_MONTH}[-\s]*{_DAY}[-,\s]+(?P<year>0000|00)",
    rf"(?P<year>0000)[-/\s]{_MONTH}[-/\s]{_DAY}",
)
_CLOCK = (
    r"(?P<hour>00?)(?:[-:.h_]?(?P<minute>00)(?:[-:._]?(?P<seconds>00)(?:[.,:](?P<fraction>0+))?)?)?"
    r"\s*(?:(?P<half>[ap])\.?m\.?)?"
)
_ZONE = (
    r"\s*(?:z|utc|gmt)?\s*(?:(?P<sign>[+-])(?P<zone_hour>00?):?(?P<zone_minute>00)?)?(?:\s\(?[a-z]{1,4}t\)?)?"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?\s+)?"
_FORMS = (
    *(rf"{_WEEKDAY}{date}(?:(?:[t_:-]|,?\s+(?:at\s)?){_CLOCK}{_ZONE})?" for date in _DATES),
    rf"{_WEEKDAY}{_MONTH}\s+{_DAY}\s{_CLOCK}{_ZONE}\s(?P<year>0000)",  # As `date` prints it.
    rf"(?=00?(?::00|\.00\.00|\s*[ap]\.?m)){_CLOCK}{_ZONE}",
)
# 18.00.00 could also be a date with a short year. `TimeReader` tells which from the whole column.
_DOTTED = re.compile(r"\s*00?\.00\.00\s*")


class TimeReader:
    """Reads one column of one file, a block of cells at a time.

    `order` settles dates such as 03/04/2026 where the column itself does not. With `wall_clock`, a zone is
    ignored, so that 09:00+01:00 is nine in the morning; otherwise it is eight, in UTC.
    """

    def __init__(self, order: DateOrder | None = None, *, wall_clock: bool = False) -> None:
        self.order, self._wall_clock = order, wall_clock
        self._has_used_order = False
        self._dots_are_clock: bool | None = None

    def read(self, cells: Sequence[str]) -> Array:
        """Returns seconds: NaN for a blank cell, and infinity for one that is not a time.

        A number is Unix time in seconds, milli-, micro- or nanoseconds if it falls between 1990 and 2103.
        Any other number, such as the time since a start, is returned as it is.
        """
        seconds = np.full(len(cells), math.inf)
        groups = []
        for shape, rows, digits in _by_shape(cells):
            if self._dots_are_clock is None and _DOTTED.fullmatch(shape):
                self._dots_are_clock = not _are_dates(_fields(_parsed(shape, False), digits))
            if (form := _parsed(shape, bool(self._dots_are_clock))) is not None:
                groups.append((form, rows, _fields(form, digits)))
            elif is_blank(shape):
                seconds[rows] = math.nan
            else:
                numbers = list(map(cells.__getitem__, rows.tolist()))
                seconds[rows] = from_unix(read_numbers(numbers, shown_mark(numbers[:5]) or "."))
        if unordered := [(rows, fields) for _, rows, fields in groups if "first" in fields]:
            self._settle_order([fields for _, fields in unordered], cells[unordered[0][0][0]])
        for form, rows, fields in groups:
            seconds[rows] = self._seconds(form, fields)
        return seconds

    def _settle_order(self, dates: Sequence[dict[str, Array]], example: str) -> None:
        first, second = (np.concatenate([each[part] for each in dates]) for part in ("first", "second"))
        lead = int(((first > 12) & (first <= 31)).sum()) - int(((second > 12) & (second <= 31)).sum())
        shown: DateOrder | None = "day-first" if lead > 0 else "month-first" if lead < 0 else None
        if shown and not self._has_used_order:
            self.order = shown
        elif shown and shown != self.order and abs(lead) > 1:  # One such date is more likely damage.
            raise PocketfedError(f'its dates turn out to be {shown}; set data.date_order to "{shown}"')
        if self.order is None and (first != second).any():
            raise PocketfedError(
                f"does the day or the month come first in {example!r:.40}? Set data.date_order, or "
                '--date-order of init, to "day-first" or "month-first"'
            )
        self._has_used_order = self.order is not None

    def _seconds(self, form: re.Match[str], fields: dict[str, Array]) -> Array:
        hour, minute, second = (fields.get(part, np.zeros(1)) for part in ("hour", "minute", "seconds"))
        valid = (minute < 60) & (second <= 60) & (hour * 3600 + minute * 60 <= DAY)
        if form["half"]:
            valid = valid & (hour <= 12)
            hour = hour % 12 + 12 * (form["half"] == "p")
        seconds = hour * 3600.0 + minute * 60 + second
        if form["sign"] and not self._wall_clock:
            offset = fields["zone_hour"] * 3600 + fields.get("zone_minute", 0) * 60
            seconds = seconds + (offset if form["sign"] == "-" else -offset)
        if "year" in fields:
            seconds = seconds + self._days(form, fields) * DAY
        if form["fraction"]:
            seconds = seconds + fields["fraction"] / 10.0 ** len(form["fraction"])
        return np.where(valid, seconds, math.inf)

    def _days(self, form: re.Match[str], fields: dict[str, Array]) -> Array:
        year = fields["year"]
        if len(form["year"]) == 2:
            year = year + np.where(year < 69, 2000, 1900)
        if "first" in fields:
            day, month = fields["first"], fields["second"]
            day, month = (month, day) if self.order == "month-first" else (day, month)
        else:
            day = fields["day"]
            month = fields["month"] if "month" in fields else np.array(_month_number(form["name"]))
        months = ((year - 1970) * 12 + month - 1).astype(np.int64)
        start, end = ((months + later).astype("M8[M]").astype("M8[D]").astype(np.int64) for later in (0, 1))
        valid = (month >= 1) & (month <= 12) & (day >= 1) & (day <= end - start)
        return np.where(valid, start + day - 1, math.inf)


def written(seconds: float) -> str:
    """Returns a cell that `TimeReader` reads as exactly `seconds`: a date and time where that can be."""
    if seconds % 1 == 0 and _UNIX_SECONDS[0] <= seconds < _UNIX_SECONDS[1]:
        return str(np.datetime64(int(seconds), "s")).replace("T", " ")
    return repr(seconds)


def is_timestamp(cell: str) -> bool:
    """Says whether a cell is spelled as a date or a time of day. A plain number is neither."""
    return len(cell) <= _LONGEST and _parsed(re.sub("[0-9]", "0", cell), False) is not None


def are_unix_times(numbers: Array) -> bool:
    """Says whether all the numbers are Unix times in one unit."""
    low, high = _UNIX_SECONDS
    units = (1, 1e3, 1e6, 1e9)
    return len(numbers) > 0 and any(
        low * unit <= numbers.min() <= numbers.max() < high * unit for unit in units
    )


def from_unix(numbers: Array) -> Array:
    """Brings Unix times in any unit to seconds, and leaves other numbers as they are."""
    low, high = _UNIX_SECONDS
    for unit in 1e3, 1e6, 1e9:
        numbers = np.where((numbers >= low * unit) & (numbers < high * unit), numbers / unit, numbers)
    return numbers


def _by_shape(cells: Sequence[str]) -> Iterator[tuple[str, Array, Array]]:
    """Yields each shape, the rows that have it, and their characters as digits. Overlong cells have none."""
    if not cells:
        return
    lengths = np.fromiter(map(len, cells), np.int64, len(cells))
    width = min(max(int(lengths.max()), 1), _LONGEST)
    characters = np.array(cells, f"U{width}").view(np.uint32).reshape(len(cells), width)
    digits = characters - np.uint32(ord("0"))
    shapes = np.where(digits < 10, np.uint32(ord("0")), characters)
    shapes[lengths > _LONGEST] = ord("x")
    names = shapes.view(f"U{width}").ravel()
    if (shapes == shapes[0]).all():
        yield str(names[0]), np.arange(len(cells)), digits
        return
    order = np.argsort(names, kind="stable")
    for rows in np.split(order, np.flatnonzero(names[order[1:]] != names[order[:-1]]) + 1):
        yield str(names[rows[0]]), rows, digits[rows]


@functools.lru_cache(maxsize=4096)
def _parsed(shape: str, dots_are_clock: bool) -> re.Match[str] | None:
    text = "".join(letter.lower()[0] for letter in shape)  # Each character must keep its place.
    for form in _FORMS[-1:] if dots_are_clock and _DOTTED.fullmatch(shape) else _FORMS:
        match = re.fullmatch(rf"\s*{form}\s*", text)
        if match and ("name" not in match.groupdict() or _month_number(match["name"])):
            return match
    return None


def _fields(form: re.Match[str] | None, digits: Array) -> dict[str, Array]:
    """Returns the value of each of the form's numbers, in every row."""
    assert form is not None
    return {
        name: digits[:, slice(*form.span(name))] @ 10.0 ** np.arange(len(text))[::-1]
        for name, text in form.groupdict().items()
        if text and text[0] == "0"
    }


def _are_dates(fields: dict[str, Array]) -> bool:
    """In a log, times of day soon have a zero or a number above 12 where a date has its month."""
    first, second = fields["first"], fields["second"]
    return bool(((first >= 1) & (second >= 1) & (second <= 12)).mean() > 0.9)


def _month_number(name: str) -> int:
    return next((at for at, month in enumerate(_MONTHS.split(), 1) if month.startswith(name)), 0)
