"""The [data] table of an experiment file."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pocketfed.core.file_options import FileOptions, LabelSource
from pocketfed.core.records import Count, Positive, RecordError, Rule, at_most, between, since

DatasetName = Literal["mnist", "mnist-sample", "fashion-mnist", "cifar10", "shakespeare"]
DecimalMark = Literal[".", ","]
DateOrder = Literal["day-first", "month-first"]
Holdout = Annotated[float, Rule("between 0 and 0.9", lambda share: 0 <= share <= 0.9)]
Side = Annotated[int, between(1, 2048)]
SampleRate = Annotated[int, between(1000, 96_000)]
SequenceLength = Annotated[int, between(2, 10_000)]
MAX_WINDOW = 100_000
WindowLength = Annotated[int, between(2, MAX_WINDOW)]
ReadingCount = Annotated[int, between(1, MAX_WINDOW)]
MAX_CLASSES = 10_000
MAX_BINS = 256
MissingValues = Annotated[tuple[float | str, ...], at_most(100)]
Clients = Annotated[int, between(1, 1_000_000)]

_ONLY_WITH_NAME = ("dir", "augment")
_ONLY_WITH_PATH = (
    *("encoding", "columns", "label_from", "name_pattern", "sample_rate", "duration"),
    *("test_path", "label", "client", "per_client", "drop", "categories", "decimal"),
    *("classes", "scaling", "image_size", "sequence_length"),
    *("time", "date_order", "missing", "bins", "pool_below", "block"),
    *("window", "stride", "period", "horizon"),
)


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    # A public dataset.
    name: DatasetName | None = None
    dir: str | None = None
    augment: bool | None = None
    # Or the user's own.
    path: str | None = None
    test_path: str | None = None
    label: str | None = None
    client: str | None = None
    per_client: bool = False
    drop: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    decimal: DecimalMark | None = None
    # One column, or a date's and a time of day's.
    time: str | Annotated[tuple[str, ...], at_most(2)] = since(2, ())
    date_order: DateOrder | None = since(2, None)
    # Markers for "missing": in every column, or by column.
    missing: MissingValues | dict[str, MissingValues] = since(2, ())
    bins: Annotated[int, between(1, MAX_BINS)] | None = since(2, None)
    pool_below: Count | None = since(2, None)
    classes: Annotated[tuple[str, ...], at_most(MAX_CLASSES)] = ()
    scaling: Literal["none", "pixels", "standard"] | None = None
    image_size: Side | None = None
    sequence_length: SequenceLength | None = None
    # A signal. All are in readings but `period`, which is the time between two.
    window: WindowLength | None = since(2, None)
    stride: ReadingCount | None = since(2, None)
    period: Positive | None = since(2, None)
    horizon: ReadingCount | None = since(2, None)
    sample_rate: SampleRate | None = since(2, None)
    duration: Annotated[float, between(0.05, 60)] | None = since(2, None)
    # What the files do not say themselves.
    encoding: str | None = since(2, None)
    columns: tuple[str, ...] = since(2, ())
    label_from: LabelSource | None = since(2, None)
    name_pattern: str | None = since(2, None)
    # Who holds what.
    partition: Literal["iid", "shards", "dirichlet", "natural"] | None = None
    clients: Clients | None = None
    shards_per_client: Annotated[int, between(1, 1000)] = 2
    alpha: Annotated[float, between(0.001, 1_000_000)] = 0.5
    imbalance: Annotated[float, between(0, 5)] = 0.0
    holdout: Holdout | None = None
    split: Literal["blocks", "random"] | None = since(2, None)
    block: Positive | None = since(2, None)
    max_clients: Clients | None = None
    max_test_examples: Count | None = None

    def __post_init__(self) -> None:
        if self.name is not None and self.path is not None:
            raise RecordError("[data] needs either name or path, and not both")
        if self.name is None:
            self.refuse(_ONLY_WITH_NAME, "goes with data.name")
        if self.path is None:
            self.refuse(_ONLY_WITH_PATH, "goes with data.path")
        self.file_options.check()
        if "{client}" in (self.name_pattern or ""):
            self.refuse(
                ("client", "per_client"), "and data.name_pattern both say who holds each row; keep one"
            )
        if self.client is not None:
            self.refuse(("per_client",), "and data.client both say who holds each row; keep one")
        if self.name != "cifar10":
            self.refuse(("augment",), 'goes with name = "cifar10"')
        if self.name == "mnist-sample":
            self.refuse(("dir",), "has no use with mnist-sample, which comes with pocketfed")

    @property
    def file_options(self) -> FileOptions:
        return FileOptions(self.encoding, self.columns, self.label or "", self.label_from, self.name_pattern)

    @property
    def time_columns(self) -> tuple[str, ...]:
        return (self.time,) if isinstance(self.time, str) else self.time

    def refuse(self, keys: tuple[str, ...], reason: str) -> None:
        """Raise if any of `keys` is set, since it would have no effect."""
        for key in keys:
            if getattr(self, key) != getattr(DataSettings, key):
                raise RecordError(f"data.{key} {reason}")
