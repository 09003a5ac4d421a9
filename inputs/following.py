"""Reads a table while it is being written, to predict from."""

import io
import logging
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from pocketfed.core.errors import PocketfedError
from pocketfed.inputs.formats.base import UnlabelledBlock
from pocketfed.inputs.formats.cutting import Cutter
from pocketfed.inputs.formats.signal import cut_file, to_predict
from pocketfed.inputs.formats.table import read_table
from pocketfed.inputs.parsing.csv_layout import Cursor
from pocketfed.inputs.parsing.files import Omissions, require_present
from pocketfed.runtime.schema import Schema

log = logging.getLogger(__name__)

STANDARD_INPUT = Path("-")
_PAUSE_SECONDS = 0.1


def follow_log(path: Path, schema: Schema) -> Iterator[UnlabelledBlock]:
    """Yields a file's rows, and then those that are added, for ever. Standard input is read to its end.

    A file that is rotated or truncated is read again from its start. A damaged row is left out with a
    warning, since a logger cannot be asked to write it again.
    """
    if schema.kind not in ("table", "signal"):
        raise PocketfedError(f"only a table can be followed or piped in, and this model takes {schema.kind}")
    if path == STANDARD_INPUT:
        yield from _Reader(path, schema, cast(io.BufferedIOBase, sys.stdin.buffer)).read()
        return
    require_present(path)
    if path.is_dir() or path.suffix.lower() == ".gz":
        raise PocketfedError(f"cannot follow {path}; name the file that is being written")
    reader = _Reader(path, schema)
    while True:
        try:
            if not reader.cursor.can_resume(path):
                reader = _Reader(path, schema)
            yield from reader.read()
        except PocketfedError as fault:
            if not isinstance(fault.__cause__, FileNotFoundError):  # As for a moment in a rotation.
                raise
        time.sleep(_PAUSE_SECONDS)


class _Reader:
    def __init__(self, path: Path, schema: Schema, stream: io.BufferedIOBase | None = None) -> None:
        self._path, self._schema, self._cutter = path, schema, Cutter(schema, labelled=False)
        self.cursor, self._said = Cursor(Omissions(tolerant=True), stream), set[str]()

    def read(self) -> Iterator[UnlabelledBlock]:
        path, schema = self._path, self._schema
        if schema.window is None:
            rows = read_table(path, schema, labelled=False, cursor=self.cursor)
            blocks = (UnlabelledBlock(path, block.y.tolist(), block.x) for block in rows)
        else:
            blocks = (to_predict(path, cut) for cut in cut_file(path, self._cutter, None, self.cursor))
        for block in blocks:
            self._warn()
            yield block
        self._warn()

    def _warn(self) -> None:
        for topic, remark in self.cursor.omissions.remarks.items():
            if topic not in self._said:
                self._said.add(topic)
                log.warning("%s: %s", self._path, remark)
