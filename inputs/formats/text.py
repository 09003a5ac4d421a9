"""The text format: plain text, as examples for predicting the next byte."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pocketfed.core.arrays import Array, Examples
from pocketfed.core.data_settings import DataSettings
from pocketfed.core.settings import Task
from pocketfed.inputs.formats.arrays import load_files
from pocketfed.inputs.formats.base import Format, Source, UnlabelledBlock
from pocketfed.inputs.parsing.files import Omissions
from pocketfed.inputs.parsing.text_cursor import MAX_LINE_LENGTH, is_garbled, not_text, open_text
from pocketfed.runtime.model_spec import PADDING_TOKEN
from pocketfed.runtime.schema import Schema

# Byte b is the token b + 1.
START_TOKEN = 257
TOKENS = 258


class TextFormat(Format):
    suffixes = (".txt",)
    expected = "a .txt or .npz file"
    settings = ("sequence_length",)
    file_settings = ("encoding",)
    is_text = True
    predicts_tokens = True

    def load(self, files: Sequence[Path], root: Path, data: DataSettings, task: Task | None) -> Source:
        length = data.sequence_length or Schema.sequence_length
        schema = Schema(kind="text", sequence_length=length).opened_with(data.file_options)
        return load_files(self, schema, dict.fromkeys(files, root), root)

    def read(self, file: Path, root: Path, schema: Schema, omissions: Omissions | None) -> Iterator[Examples]:
        if len(examples := read_text(file, schema.sequence_length, omissions, schema.encoding)):
            yield examples

    def read_unlabelled(self, file: Path, schema: Schema) -> Iterator[UnlabelledBlock]:
        with open_text(file, schema.encoding) as lines:
            filled = {number: line.rstrip("\n") for number, line in enumerate(lines, 1) if not line.isspace()}
        if filled:
            yield UnlabelledBlock(file, list(filled), _prompts(filled.values(), schema))

    def from_python(self, items: Sequence[Any], schema: Schema) -> Array | None:
        return _prompts(items, schema) if all(isinstance(item, str) for item in items) else None

    def describe(self, source: Source) -> Iterator[str]:
        return iter(())


def read_text(
    path: Path, length: int, omissions: Omissions | None = None, encoding: str | None = None
) -> Examples:
    """Reads each line as a passage of its own, so that adding lines changes no earlier example."""

    def passages(lines: Iterable[str]) -> Iterator[str]:
        for number, line in enumerate(lines, 1):
            if omissions and (is_garbled(line) or "\0" in line or len(line) >= MAX_LINE_LENGTH):
                omissions.damage(f"line {number} is damaged, or {not_text(encoding)}")
            elif not line.isspace():
                yield f"{line.rstrip()}\n"

    with open_text(path, encoding, tolerant=omissions is not None) as lines:
        return windows(passages(lines), length)


def windows(passages: Iterable[str], length: int) -> Examples:
    """Cut each passage into rows of `length` tokens, padding its last. Each label is the next token."""
    encoded = [_as_bytes(passage) for passage in passages]
    sizes = np.array([len(passage) for passage in encoded], np.int64)
    rows = -(-sizes // length)
    first_rows = np.cumsum(rows) - rows
    padded = b"".join(passage.ljust(-(-len(passage) // length) * length, b"\xff") for passage in encoded)
    # UTF-8 has no 0xff, which wraps to the padding token.
    y = (np.frombuffer(padded, np.uint8) + np.uint8(1)).astype(np.uint16)
    x = np.roll(y, 1)
    x[first_rows[rows > 0] * length] = START_TOKEN
    x[y == PADDING_TOKEN] = PADDING_TOKEN
    return Examples(x.reshape(-1, length), y.reshape(-1, length))


def prompt(line: str, length: int) -> Array:
    """Makes one row of inputs that ends with `line`, from which to predict what follows."""
    tokens = [START_TOKEN, *(byte + 1 for byte in _as_bytes(line)[-length:])][-length:]
    return np.array(tokens + [PADDING_TOKEN] * (length - len(tokens)))


def token_text(token: int) -> str:
    return bytes([token - 1]).decode(errors="backslashreplace") if PADDING_TOKEN < token < START_TOKEN else ""


def _as_bytes(text: str) -> bytes:
    """The same for text that looks the same, whichever system saved it."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").encode()


def _prompts(lines: Iterable[str], schema: Schema) -> Array:
    return np.stack([prompt(line, schema.sequence_length) for line in lines])
