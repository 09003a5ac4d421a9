"""Plain text as examples for predicting the next byte."""

import contextlib
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

import numpy as np

from pocketfed.core.arrays import Array, Examples
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.inputs.omissions import Omissions
from pocketfed.runtime.model_spec import PADDING_TOKEN

# Byte b is the token b + 1.
START_TOKEN = 257
TOKENS = 258
MAX_LINE_LENGTH = 2**24
NOT_UTF8 = 'not UTF-8 text; save it as UTF-8 (in Excel, as "CSV UTF-8")'

_UNDECODED = re.compile("[\udc80-\udcff]")


@contextlib.contextmanager
def open_text(path: Path, *, tolerant: bool = False) -> Iterator[Iterator[str]]:
    """The lines of a UTF-8 file. A fault in the block is reported with the file's name.

    If `tolerant`, other bytes are left for `is_garbled` to find, and a line that is too long comes in pieces.
    """
    errors = "surrogateescape" if tolerant else "strict"
    with explained(path), path.open(encoding="utf-8-sig", errors=errors) as file:
        try:
            yield _lines(file, tolerant)
        except UnicodeDecodeError as fault:
            raise PocketfedError(NOT_UTF8) from fault


def is_garbled(text: str) -> bool:
    return not text.isascii() and _UNDECODED.search(text) is not None


def read_text(path: Path, length: int, omissions: Omissions | None = None) -> Examples:
    """Each line is a passage of its own, so that adding lines changes no earlier example."""

    def passages(lines: Iterable[str]) -> Iterator[str]:
        for number, line in enumerate(lines, 1):
            if omissions and (is_garbled(line) or "\0" in line or len(line) == MAX_LINE_LENGTH):
                omissions.damage(f"line {number} is damaged, or {NOT_UTF8}")
            elif not line.isspace():
                yield f"{line.rstrip()}\n"

    with open_text(path, tolerant=omissions is not None) as lines:
        return windows(passages(lines), length)


def windows(passages: Iterable[str], length: int) -> Examples:
    """Cut each passage into rows of `length` tokens, padding its last. Each label is the next token."""
    encoded = [_as_bytes(passage) for passage in passages]
    sizes = np.array([len(passage) for passage in encoded], np.int64)
    rows = -(-sizes // length)
    first_rows = np.cumsum(rows) - rows
    padded = b"".join(passage.ljust(-(-len(passage) // length) * length, b"\xff") for passage in encoded)
    y = (np.frombuffer(padded, np.uint8) + np.uint8(1)).astype(
        np.uint16
    )  # UTF-8 has no 0xff, which wraps to 0.
    x = np.roll(y, 1)
    x[first_rows[rows > 0] * length] = START_TOKEN
    x[y == PADDING_TOKEN] = PADDING_TOKEN
    return Examples(x.reshape(-1, length), y.reshape(-1, length))


def prompt(line: str, length: int) -> Array:
    """One row of inputs that ends with `line`, from which to predict what follows."""
    tokens = [START_TOKEN, *(byte + 1 for byte in _as_bytes(line)[-length:])][-length:]
    return np.array(tokens + [PADDING_TOKEN] * (length - len(tokens)))


def token_text(token: int) -> str:
    return bytes([token - 1]).decode(errors="backslashreplace") if PADDING_TOKEN < token < START_TOKEN else ""


def _as_bytes(text: str) -> bytes:
    """The same for text that looks the same, whichever system saved it."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").encode()


def _lines(file: TextIO, tolerant: bool) -> Iterator[str]:
    while line := file.readline(MAX_LINE_LENGTH):
        if len(line) == MAX_LINE_LENGTH and not tolerant:
            raise PocketfedError(f"has a line of more than {MAX_LINE_LENGTH:,} characters")
        yield line
