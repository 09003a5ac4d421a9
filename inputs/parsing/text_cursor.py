"""Decodes a file, a gzipped file or a pipe into chunks of whole lines, and remembers where it stopped."""

import codecs
import contextlib
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pocketfed.core.errors import PocketfedError, explained
from pocketfed.inputs.parsing.file_names import why_unread

MAX_LINE_LENGTH = 2**24
MAX_EXPANSION = 250  # Logs shrink to a tenth or a fiftieth. A file made to fill the memory, to a thousandth.
CHUNK_BYTES = 2**18

_ANY_EXPANSION_BELOW = 2**22
_COMPARED_BYTES = 2**14
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass
class TextCursor:
    """A place in a text, which may grow.

    Unless the text `is_finished`, a last line that no newline ends yet is kept back for a later read.
    If `tolerant`, bytes that do not decode are left for `is_garbled` to find, and a line that is too long
    comes in pieces.
    """

    tolerant: bool = False
    is_finished: bool = True
    is_frozen: bool = False  # If so, no more bytes are read, and half a character is ignored.
    chunk_bytes: int = CHUNK_BYTES
    offset: int = 0
    pending: str = ""  # Decoded, and not yet given out.
    _decoder_state: tuple[bytes, int] | None = None
    _after_return: bool = False
    _witness: tuple[int, ...] = ()
    _modified: int = 0

    def can_resume(self, path: Path) -> bool:
        """Says whether `path` is still the file that was read, with nothing changed but more at its end."""
        if not self.offset:
            return True
        with explained(path), path.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_mtime_ns != self._modified and status.st_size == self.offset:
                return False
            return self._witness == self._witness_of(file)

    @contextlib.contextmanager
    def open(
        self, path: Path, encoding: str | None, stream: io.BufferedIOBase | None = None
    ) -> Iterator[Iterator[str]]:
        """Opens the chunks that follow the cursor. A fault in the block is reported with the file's name.

        A `stream` is read in place of `path` until it ends, and each line is given out as soon as it comes.
        """
        with explained(path, EOFError, zlib.error), contextlib.ExitStack() as stack:
            if stream is not None:
                self.is_finished, blocks = True, self._piped(stream)
            elif self.is_frozen:
                blocks = iter([(b"", True)])
            elif reason := why_unread(path):
                raise PocketfedError(reason)
            else:
                blocks = self._stored(stack.enter_context(path.open("rb")), path.suffix.lower() == ".gz")
            try:
                yield self._chunks(blocks, encoding)
            except UnicodeError as fault:
                raise PocketfedError(not_text(encoding)) from fault

    def _piped(self, stream: io.BufferedIOBase) -> Iterator[tuple[bytes, bool]]:
        while data := stream.read1(self.chunk_bytes):
            yield data, False
        yield b"", True

    def _stored(self, file: io.BufferedReader, is_gzipped: bool) -> Iterator[tuple[bytes, bool]]:
        """Yields the bytes after the cursor, and whether they are the last for now."""
        if self.offset:
            file.seek(self.offset)
        source, total, is_last = gzip.GzipFile(fileobj=file) if is_gzipped else file, 0, False
        while not is_last:
            data = source.read(size := self.chunk_bytes)
            is_last, total, self.offset = len(data) < size, total + len(data), file.tell()
            if total > max(_ANY_EXPANSION_BELOW, MAX_EXPANSION * self.offset):
                raise PocketfedError(
                    f"expands to over {MAX_EXPANSION} times its size; if that is right, decompress it first"
                )
            if is_last and not self.is_finished:
                self._witness, self._modified = self._witness_of(file), os.fstat(file.fileno()).st_mtime_ns
            yield data, is_last

    def _witness_of(self, file: io.BufferedReader) -> tuple[int, ...]:
        """Identifies what has been read by its file, its start and its end, without reading it all again."""
        length, sums = min(self.offset, _COMPARED_BYTES), []
        for start in 0, self.offset - length:
            file.seek(start)
            sums.append(zlib.crc32(file.read(length)))
        return os.fstat(file.fileno()).st_ino, *sums

    def _chunks(self, blocks: Iterator[tuple[bytes, bool]], encoding: str | None) -> Iterator[str]:
        name = codecs.lookup(encoding or "utf-8").name
        decoder = codecs.getincrementaldecoder("utf-8-sig" if name == "utf-8" else name)(
            "surrogateescape" if self.tolerant else "strict"
        )
        if self._decoder_state is not None:
            decoder.setstate(self._decoder_state)
        for data, is_last in blocks:
            is_end = is_last and self.is_finished
            text = self.pending + self._with_newlines(decoder.decode(data, is_end and not self.is_frozen))
            self._decoder_state = decoder.getstate()
            end = len(text) if is_end else text.rfind("\n") + 1
            if len(text) - end >= MAX_LINE_LENGTH:
                if not self.tolerant:
                    raise PocketfedError(f"has a line of more than {MAX_LINE_LENGTH:,} characters")
                text, end = text + "\n", len(text) + 1
            self.pending = text[end:]
            if end:
                yield text[:end]

    def _with_newlines(self, text: str) -> str:
        if text:
            follows_return, self._after_return = self._after_return, text.endswith("\r")
            text = text.removeprefix("\n") if follows_return else text
        return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None = None, *, tolerant: bool = False) -> Iterator[Iterator[str]]:
    """Opens the lines of a finished file."""
    with TextCursor(tolerant).open(path, encoding) as chunks:
        yield (line for chunk in chunks for line in lines_of(chunk))


def lines_of(text: str) -> list[str]:
    """Splits at newlines alone, and keeps them."""
    return io.StringIO(text).readlines()


def is_garbled(text: str) -> bool:
    return not text.isascii() and _UNDECODED.search(text) is not None


def not_text(encoding: str | None) -> str:
    if encoding is not None:
        return f"not {encoding} text, which data.encoding says it is"
    return (
        'not UTF-8 text; save it as UTF-8 (in Excel, as "CSV UTF-8"), or name its encoding with --encoding '
        "(data.encoding), such as cp1252 or utf-16"
    )
