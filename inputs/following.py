"""Reads a table as it grows, to predict from."""

from collections.abc import Iterator
from pathlib import Path

from pocketfed.inputs.formats.base import UnlabelledBlock
from pocketfed.runtime.schema import Schema

STANDARD_INPUT = Path("-")


def follow_log(path: Path, schema: Schema) -> Iterator[UnlabelledBlock]:
    raise NotImplementedError
