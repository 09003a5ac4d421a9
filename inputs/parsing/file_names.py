"""Reads what a file's name says: its format, its place among rotated logs, its label and its client."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

from pocketfed.core.errors import PocketfedError
from pocketfed.core.file_options import NAME_PART, FileOptions

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
# These often hold tables, but beside files with the suffixes above they are more likely notes.
LOOSE_TABLE_SUFFIXES = (".txt", ".data", ".dat", ".log")

_TEXT_NAME = re.compile(
    rf"(?P<stem>.*)(?P<suffix>{'|'.join(map(re.escape, (*TABLE_SUFFIXES, *LOOSE_TABLE_SUFFIXES, '.json')))})"
    r"(?:[.-](?P<rotation>\d[\d_-]*))?(?:\.gz)?",
    re.IGNORECASE | re.DOTALL,
)
_MOST_ROTATIONS = 9999  # A larger number is a date.
_TAKE = re.compile(r"[ _.-]*\(\d+\)$|[ _.-]+\d+$|(?<=[^\W\d_]{2})\d+$")

_SAVE_AS_CSV = 'save the sheet as CSV (in Excel, as "CSV UTF-8")'
_SAVE_AS_NPZ = "save its arrays with numpy.savez(path, x=x, y=y), or its table as CSV"
_UNREAD = {
    suffix: (name, remedy)
    for suffixes, name, remedy in (
        (".xlsx .xlsm .xlsb .xls", "an Excel workbook", _SAVE_AS_CSV),
        (".ods .numbers", "a spreadsheet", _SAVE_AS_CSV),
        (".parquet .pq", "a Parquet file", "convert it: pandas.read_parquet(path).to_csv(out, index=False)"),
        (
            ".feather .arrow",
            "an Arrow file",
            "convert it: pandas.read_feather(path).to_csv(out, index=False)",
        ),
        (".h5 .hdf5 .nc", "an HDF5 or NetCDF file", _SAVE_AS_NPZ),
        (".mat", "a MATLAB file", _SAVE_AS_NPZ),
        (".npy", "a single NumPy array", "save inputs and labels together: numpy.savez(path, x=x, y=y)"),
        (".pkl .pickle .pt .joblib", "a pickle", _SAVE_AS_NPZ),
        (".rds .rda .rdata", "an R data file", "save its table with write.csv"),
        (".sav .dta .sas7bdat", "an SPSS, Stata or SAS file", "export its table as CSV"),
        (".db .sqlite .sqlite3", "a database", 'export a table: sqlite3 -header -csv FILE "select * from T"'),
        (".arff", "a Weka ARFF file", "save it as CSV"),
        (".xml", "an XML file", "convert it to CSV or JSON Lines"),
        (".zip .tar .tgz .tar.gz .7z .rar", "an archive", "unpack it, and give the folder"),
        (".bz2 .xz .zst", "a compressed file other than .gz", "decompress it"),
    )
    for suffix in suffixes.split()
}
UNREAD_SUFFIXES = tuple(_UNREAD)


def content_suffix(name: str) -> str:
    """Returns the suffix that says what a file holds: .csv for log.csv.2.gz."""
    if text := _TEXT_NAME.fullmatch(name):
        return text["suffix"].lower()
    return ".tar.gz" if name.lower().endswith(".tar.gz") else name[name.rfind(".") :].lower() * ("." in name)


def content_stem(name: str) -> str:
    return text["stem"] if (text := _TEXT_NAME.fullmatch(name)) else Path(name).stem


def oldest_first(name: str) -> tuple[str, int, str]:
    """A key that sorts by name, and rotated logs as they were written: log.csv.2.gz, log.csv.1, log.csv."""
    if not (text := _TEXT_NAME.fullmatch(name)):
        return name, 0, ""
    rotation = text["rotation"] or ""
    count = int(rotation) if rotation.isdecimal() and int(rotation) <= _MOST_ROTATIONS else 0
    return text["stem"] + text["suffix"], -count if rotation else 1, name


def why_unread(path: Path) -> str | None:
    """Names a format that we know of and do not read, and says what to do."""
    if (known := _UNREAD.get(content_suffix(path.name))) is None:
        return None
    return f"is {known[0]}, which pocketfed does not read; {known[1]}"


def named_label(path: Path, options: FileOptions) -> str:
    """Returns the label that a file's name, or its folder's, gives to all that it holds."""
    if options.label_from == "folder":
        return (path.parent.resolve() if path.parent.name in ("", "..") else path.parent).name
    if options.name_pattern is not None:
        return name_part(path, options.name_pattern, "label")
    stem = content_stem(path.name)
    return _TAKE.sub("", stem) or stem


def name_part(path: Path, pattern: str, part: str) -> str:
    if not (found := _compiled(pattern).fullmatch(content_stem(path.name))):
        raise PocketfedError(f"its name does not fit data.name_pattern, {pattern!r:.60}")
    return found[part]


def likely_pattern(files: Sequence[Path]) -> str | None:
    """Recognises names such as 7_ann_12, in which the second part varies apart from the first.

    In sit_down_1 and stand_up_1 it does not, so both parts belong to the label.
    """
    for mark in "_-":
        names = [content_stem(file.name).split(mark) for file in files]
        if min(map(len, names)) >= 2:
            pairs = {(first, second) for first, second, *_ in names}
            firsts, seconds = map(set, zip(*pairs, strict=True))
            is_crossed = len(pairs) >= len(firsts) + len(seconds) or len(seconds) == 1
            if len(firsts) > 1 and (is_crossed or all(map(str.isdecimal, firsts))):
                return f"{{label}}{mark}*"
    return None


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    """Each part ends at the first place where the text after it follows, so matching never backtracks."""
    start, *pieces = NAME_PART.split(pattern)
    expression = re.escape(start)
    for at in range(0, len(pieces), 2):
        part = ".*?" if pieces[at] == "*" else f"(?P<{pieces[at][1:-1]}>.+?)"
        end = r"\Z" if at == len(pieces) - 2 else ""
        expression += f"(?>{part}{re.escape(pieces[at + 1])}{end})"
    return re.compile(expression, re.IGNORECASE | re.DOTALL)
