"""A dataset as it was read, before it is divided among clients."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pocketfed.core.arrays import Examples
from pocketfed.inputs.partitions import Partition
from pocketfed.runtime.schema import Schema


@dataclass(frozen=True, eq=False)
class Source:
    """Stored examples. The schema's scalings and categories are blanks until the training rows are known."""

    schema: Schema
    examples: Examples
    test: Examples | None = None
    owners: Partition | None = None
    spellings: Mapping[float, str] = field(default_factory=dict)  # The word behind each code in a table.
