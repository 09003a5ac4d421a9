"""The [data] table of an experiment file."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pocketfed.models.records import RecordError, between


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    name: Literal["mnist", "mnist-sample"] | None = None
    dir: str | None = None
    path: str | None = None
    test_path: str | None = None
    partition: Literal["iid", "shards", "natural"] | None = None
    clients: Annotated[int, between(1, 1_000_000)] | None = None

    def __post_init__(self) -> None:
        if (self.name is None) == (self.path is None):
            raise RecordError("[data] needs either name or path, and not both")
        if self.path is not None and self.dir is not None:
            raise RecordError("data.dir goes with data.name, not with data.path")
        if self.name is not None and self.test_path is not None:
            raise RecordError("data.test_path goes with data.path, not with data.name")
