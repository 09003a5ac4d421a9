"""Reads numbers as people and spreadsheets write them, with decimal points or decimal commas."""

import contextlib
import itertools
import math
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.core.data_settings import DecimalMark
from pocketfed.inputs.parsing.categories import MISSING, folded

LARGEST = float(np.finfo(np.float32).max)

_BLANKS = MISSING | {"null", "none", "-", "--", "-nan", "#div/0!", "#value!", "#num!", "#ref!"}
_AS_NAN = {spelling: "nan" for blank in _BLANKS for spelling in (blank, blank.upper())}
_FORMS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(?:\d*|[1-9]\d{{0,2}}(?:[{group}' ]\d{{3}})+)(?:[{mark}]\d*)?(?:e[+-]?\d+)?"
    )
    for mark, group in (".,", ",.")
}
_NEGATIVE = re.compile(r"\((.+)\)|(.+)-")
_MARKS: tuple[DecimalMark, ...] = (".", ",")
_VOTERS = 5  # So that one damaged cell does not decide for its column.


def is_blank(cell: str) -> bool:
    return folded(cell) in _BLANKS


def is_number(cell: str) -> bool:
    return not is_blank(cell) and any(read_number(cell, mark) is not None for mark in _MARKS)


def read_number(cell: str, mark: DecimalMark) -> float | None:
    """Returns the value, NaN for a cell that says it has none, or None for anything else."""
    text = unicodedata.normalize("NFKC", cell).strip().lower().replace("\u2212", "-").replace("\u2019", "'")
    if not _FORMS[mark].fullmatch(text):
        if is_blank(cell):
            return math.nan
        text = "".join(sign for sign in text if unicodedata.category(sign) != "Sc").strip()
        if negative := _NEGATIVE.fullmatch(text):  # As accountants write them.
            text = f"-{negative[1] or negative[2]}"
        if text.endswith("%"):
            text = f"{text[:-1].rstrip()}e-2"
        if not _FORMS[mark].fullmatch(text):
            return None
    return float(re.sub(rf"[^\de+\-{mark}]", "", text).replace(",", "."))


def shown_mark(cells: Sequence[str]) -> DecimalMark | None:
    """Returns the decimal mark of the first cells that have one reading: 1,5 has, and 1,500 has two."""
    marked = (cell for cell in cells if "." in cell or "," in cell)
    possible = ([mark for mark in _MARKS if read_number(cell, mark) is not None] for cell in marked)
    votes = list(itertools.islice((marks[0] for marks in possible if len(marks) == 1), _VOTERS))
    return max(votes, key=votes.count, default=None)


def read_numbers(cells: Sequence[str], mark: DecimalMark) -> Array:
    """Reads many cells at once. Those that are not numbers come out as infinity."""
    text = "\0".join(cells)
    if "_" not in text and ("," if mark == "." else ".") not in text:  # Else float() would misread them.
        plain = cells if mark == "." else text.replace(",", ".").split("\0")
        for attempt in plain, map(_AS_NAN.get, plain, plain):
            with contextlib.suppress(ValueError):
                if len(values := np.fromiter(map(float, attempt), np.float64)) == len(cells):
                    return values
    known = {cell: math.inf if (value := read_number(cell, mark)) is None else value for cell in set(cells)}
    return np.fromiter(map(known.__getitem__, cells), np.float64)
