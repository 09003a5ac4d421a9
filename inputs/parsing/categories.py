"""Decides which spellings of a category or a column name mean the same, and gives each a code."""

import functools
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.core.randomness import stream_key

MISSING = frozenset({"", "na", "n/a", "nan", "?", "#n/a"})

_STRAIGHTENED = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2212", "''\"\"---")
_FORMULA = re.compile(r"'*[=+\-@]")
# Terminal colours, NUL padding, zero-width spaces, and the byte-order marks of files that were joined.
_INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\u200b\ufeff]")
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0{1,2}")


def tidy(cell: str) -> str:
    """Returns the text that a cell shows, without stray spaces or the apostrophe that disarms a formula."""
    text = " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", cell)).split())
    if whole := _WHOLE_NUMBER.fullmatch(text):  # One missing cell makes pandas write 1 as 1.0.
        return whole[1]
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def as_cell(text: str) -> str:
    """Returns `text` as a cell that no spreadsheet runs as a formula. `tidy` undoes this."""
    return f"'{text}" if _FORMULA.match(text) and not text[1:].isdecimal() else text


def folded(cell: str) -> str:
    """Returns what all spellings of a category have in common."""
    word = unicodedata.normalize("NFKC", tidy(cell)).casefold().translate(_STRAIGHTENED)
    return word[:-1] if word.endswith(".") and word[-2:-1].isalpha() else word


def folded_name(name: str) -> str:
    """Does the same for a column's name, so that "Body mass (g)" is body_mass_g."""
    return re.sub(r"[\W_]", "", folded(name)) or folded(name)


@functools.lru_cache(maxsize=2**16)
def category_code(cell: str) -> float:
    """Returns a number that stands for a category on every device, or NaN for a missing cell."""
    word = folded(cell)
    return math.nan if word in MISSING else float(stream_key("word", word) >> 11)


def positions(codes: Array, names: Sequence[str]) -> Array:
    """Finds where each code's category stands in `names`, or -1."""
    known = np.array([*map(category_code, names), math.nan])
    order = np.argsort(known)
    found = order[np.searchsorted(known[order], codes)]
    return np.where(known[found] == codes, found, -1)


def exact_position(name: str, names: Sequence[str]) -> int:
    """Finds where a name that a program wrote stands in `names`, which may have been tidied, or -1."""
    return next((names.index(spelling) for spelling in (name, tidy(name)) if spelling in names), -1)


def has_lookalikes(names: Iterable[str]) -> bool:
    """Says whether some of the names differ only in spelling, as A and a do."""
    distinct = set(names)
    return len(set(map(folded, distinct))) < len(distinct)


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """Sorts names as people would, with 2 before 10."""

    def key(word: str) -> list[tuple[int, str]]:
        parts = re.split(r"([0-9]+)", folded(word))
        return [(len(part) * (at % 2), part) for at, part in enumerate(parts)]

    return tuple(sorted(names, key=key))


def listed(names: Sequence[str], most: int = 10) -> str:
    """Quotes the first few names, for a message."""
    return ", ".join(f"{name!r:.40}" for name in names[:most]) + (", ..." if len(names) > most else "")
