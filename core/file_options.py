"""What a user has to tell us about their files, since the files do not say it themselves."""

import codecs
import re
from dataclasses import dataclass
from typing import Literal

from pocketfed.core.records import RecordError

LabelSource = Literal["file", "folder"]

# A label that comes from a name is read as one more column of a table.
LABEL_COLUMNS: dict[LabelSource, str] = {"file": "class in file name", "folder": "class in folder name"}
NAME_PART = re.compile(r"(\{label\}|\{client\}|\*)")

_NOT_FOR_FILES = ("idna", "punycode", "unicode-escape", "raw-unicode-escape", "undefined")
_MOST_NAME_PARTS = 6


@dataclass(frozen=True)
class FileOptions:
    """How files are opened. [data] says so for the sample, and the schema for devices."""

    encoding: str | None = None
    header: tuple[str, ...] = ()  # For files that have none.
    label: str = ""
    label_from: LabelSource | None = None
    name_pattern: str | None = None

    def check(self) -> None:
        if self.encoding is not None and not _is_text_encoding(self.encoding):
            raise RecordError(
                f"data.encoding must be an encoding such as cp1252 or utf-16, not {self.encoding!r:.60}"
            )
        if self.label_from and self.label not in ("", LABEL_COLUMNS[self.label_from]):
            raise RecordError("data.label and data.label_from both say where the label is; keep one")
        if self.name_pattern is not None:
            self._check_pattern(self.name_pattern)

    def _check_pattern(self, pattern: str) -> None:
        pieces = NAME_PART.split(pattern)
        between, parts = pieces[::2], pieces[1::2]
        is_wellformed = all(between[1:-1]) and not re.search("[{}]", "".join(between))
        named = [part for part in parts if part != "*"]
        if not is_wellformed or not 0 < len(named) == len(set(named)) or len(parts) > _MOST_NAME_PARTS:
            raise RecordError(
                'data.name_pattern must look like "{label}_{client}_*": each name at most once, something '
                f"between the parts, and at most {_MOST_NAME_PARTS} parts; it is {pattern!r:.60}"
            )
        if "{label}" in parts and self.label_from != "file":
            raise RecordError('{label} in data.name_pattern goes with data.label_from = "file"')
        if "{label}" not in parts and self.label_from == "file":
            raise RecordError('with data.label_from = "file", data.name_pattern needs a {label}')


def _is_text_encoding(name: str) -> bool:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        return False
    return codecs.lookup(name).name not in _NOT_FOR_FILES
