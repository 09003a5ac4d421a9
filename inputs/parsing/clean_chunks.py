"""The table reader's fast path: NumPy's C parser, for chunks in which it agrees with the careful path."""

import csv
import re
from collections.abc import Mapping

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.inputs.parsing.csv_rows import RowReader
from pocketfed.inputs.parsing.text_cursor import is_garbled

# Earlier versions read "1.5" as a whole number, with a warning.
HAS_STRICT_INTEGERS = np.lib.NumpyVersion(np.__version__) >= "2.4.0"

_ODD_CHARACTERS = "\0\x0b\x0c\x1c\x1d\x1e\x1f"  # NumPy takes these for spaces, or for the end.


def parse_clean(text: str, rows: RowReader, types: Mapping[int, type]) -> dict[int, Array] | None:
    """Returns the columns at the places that `types` lists, or None unless each line is one sound row.

    A column of `object` gives its cells. There must also be one of numbers with a word for its name:
    an empty row or a repeated header then fails to parse.
    """
    dialect = rows.dialect
    header, separator = dialect.header, dialect.separator
    if dialect.is_json or not rows.is_between_rows or not _is_plain(text, separator):
        return None
    if not any(kind is not object and not _is_float(header[at]) for at, kind in types.items()):
        return None
    lines = text[:-1].split("\n")
    if not lines[-1].strip() or re.search("total|sum", lines[-1], re.IGNORECASE):
        return None
    if max(map(len, lines)) > csv.field_size_limit():
        return None
    # With a field for every cell, NumPy checks each row's length. One character is enough of an unused cell.
    fields = np.dtype([(str(at), types.get(at, "U1")) for at in range(len(header))])
    delimiter = None if separator == " " else separator
    try:
        table = np.loadtxt(lines, fields, comments=None, delimiter=delimiter, quotechar='"', ndmin=1)
    except ValueError:
        return None
    return {at: table[str(at)] for at in types} if len(table) == len(lines) else None


def _is_plain(text: str, separator: str) -> bool:
    if not text.endswith("\n") or any(character in text for character in _ODD_CHARACTERS):
        return False
    if not text.isascii() and (separator == " " or is_garbled(text)):
        return False
    if '"' not in text:
        return True
    inside = f"[^{re.escape(separator)}\n]"
    return 2 * len(re.findall(f'"(?<!{inside}")[^"\n]*"(?!{inside})', text)) == text.count('"')


def _is_float(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True
