"""How raw data becomes a model's input. It is fixed in the plan, so that every device encodes alike."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Literal

from pocketfed.core.data_settings import (
    MAX_BINS,
    MAX_CLASSES,
    DateOrder,
    DecimalMark,
    Holdout,
    SampleRate,
    SequenceLength,
    Side,
)
from pocketfed.core.file_options import FileOptions, LabelSource
from pocketfed.core.records import Count, Positive, RecordError, at_most, between, since
from pocketfed.runtime.window import Window

Kind = Literal["arrays", "audio", "images", "signal", "table", "text"]
Cycle = Literal["day", "week", "year"]

HARMONICS: dict[Cycle, int] = {"day": 4, "week": 3, "year": 1}  # Each is a sine and a cosine.
MAX_CATEGORIES = 1000
MAX_COLUMNS = 20_000
# Scaled numbers are clipped here, so that one wild reading cannot wreck a device's update.
MAX_DEVIATIONS = 10


@dataclass(frozen=True)
class Scaling:
    """A value v stands as (v - mean) / scale."""

    mean: float = 0.0
    scale: Positive = 1.0


@dataclass(frozen=True)
class Column:
    """A number if it has a `scaling`, a time if it has `cycles`, and otherwise a category."""

    name: str
    scaling: Scaling | None = None
    categories: Annotated[tuple[str, ...], at_most(MAX_CATEGORIES)] = ()
    pools: bool = since(2, False)  # One more input stands for every value that is not in `categories`.
    # The edges of a number's bins, each of which is one more input.
    knots: Annotated[tuple[float, ...], at_most(MAX_BINS + 1)] = since(2, ())
    flags_missing: bool = since(2, False)  # With `knots`, a last input says that the cell is missing.
    cycles: Annotated[tuple[Cycle, ...], at_most(3)] | None = since(2, None)

    def __post_init__(self) -> None:
        if self.knots and (self.scaling is None or list(self.knots) != sorted(self.knots)):
            raise RecordError(f"the knots of column {self.name!r:.60} need a scaling, and must not fall")

    @property
    def is_category(self) -> bool:
        return self.scaling is None and self.cycles is None

    @property
    def width(self) -> int:
        """How many of the model's inputs it makes."""
        if self.scaling is not None:
            return len(self.knots) + self.flags_missing if self.knots else 1
        if self.cycles is not None:
            return 2 * sum(HARMONICS[cycle] for cycle in self.cycles)
        return len(self.categories) + self.pools


@dataclass(frozen=True)
class Markers:
    """The values that stand for "missing" in one column."""

    column: str
    values: Annotated[tuple[str, ...], at_most(100)]


@dataclass(frozen=True)
class Part:
    """One of several named arrays, which are flattened and joined in this order."""

    name: str
    shape: tuple[Count, ...]
    is_pixels: bool = False
    is_label: bool = False


@dataclass(frozen=True, kw_only=True)
class Schema:
    kind: Kind = "arrays"
    label_names: Annotated[tuple[str, ...], at_most(MAX_CLASSES)] = ()
    # Some classes differ only in spelling, as A and a do, so a folder's name must match its class exactly.
    exact_labels: bool = since(2, False)
    target: Scaling | None = None  # Of a label that is a quantity.
    # In its place, for several quantities: one for each, repeated if the flattened label is longer.
    targets: Annotated[tuple[Scaling, ...], at_most(MAX_COLUMNS)] = since(2, ())
    holdout: Holdout = 0.0
    # Arrays: one scaling for each position along the last axis, or none.
    channels: Annotated[tuple[Scaling, ...], at_most(MAX_COLUMNS)] = ()
    parts: Annotated[tuple[Part, ...], at_most(MAX_COLUMNS)] = since(2, ())
    # Images: height, width and colours as stored. With `crop`, the model sees a whitened square of that.
    image_shape: tuple[Side, ...] = ()
    crop: Count | None = None
    augments: bool = False
    # Tables.
    columns: Annotated[tuple[Column, ...], at_most(MAX_COLUMNS)] = ()
    label: str = ""
    decimal: DecimalMark | None = None
    time: Annotated[tuple[str, ...], at_most(2)] = since(2, ())  # The columns whose sum is a row's time.
    date_order: DateOrder | None = since(2, None)
    missing: Annotated[tuple[Markers, ...], at_most(MAX_COLUMNS)] = since(2, ())
    # The length of a validation block: in seconds or, without `time`, in rows. None splits row by row.
    block: Positive | None = since(2, None)
    # Signals, which are tables too.
    window: Window | None = since(2, None)
    is_anomaly: bool = since(2, False)  # There is no label: the model's target is its own input.
    # Text.
    sequence_length: SequenceLength = 80
    # Sound: every recording is brought to this rate, and to so many samples.
    sample_rate: SampleRate | None = since(2, None)
    samples: Annotated[int, between(1, 60 * 96_000)] | None = since(2, None)
    # How files are opened; see `FileOptions`.
    encoding: str | None = since(2, None)
    header: Annotated[tuple[str, ...], at_most(MAX_COLUMNS)] = since(2, ())
    label_from: LabelSource | None = since(2, None)
    name_pattern: str | None = since(2, None)

    def __post_init__(self) -> None:
        self.file_options.check()
        if self.kind == "audio" and None in (self.sample_rate, self.samples):
            raise RecordError("a schema for sound needs sample_rate and samples")
        if self.image_shape and self.image_shape[2:] not in ((1,), (3,)):
            raise RecordError("schema.image_shape must be a height, a width and 1 or 3 colours")
        if self.crop is not None and self.crop > min(self.image_shape[:2], default=0):
            raise RecordError("schema.crop must fit inside schema.image_shape")
        if self.augments and self.crop is None:
            raise RecordError("schema.augments needs schema.crop")
        if (self.kind == "signal") != (self.window is not None):
            raise RecordError('schema.window goes with the kind "signal", which needs it')

    @property
    def windowing(self) -> Window:
        assert self.window is not None, "only a signal has windows"
        return self.window

    @property
    def is_forecast(self) -> bool:
        return self.window is not None and self.window.horizon > 0

    @property
    def numbers(self) -> tuple[Column, ...]:
        """The columns of numbers, which are a signal's channels."""
        return tuple(column for column in self.columns if column.scaling is not None)

    @property
    def file_options(self) -> FileOptions:
        return FileOptions(self.encoding, self.header, self.label, self.label_from, self.name_pattern)

    def opened_with(self, options: FileOptions) -> "Schema":
        return dataclasses.replace(
            self,
            encoding=options.encoding,
            header=options.header,
            label_from=options.label_from,
            name_pattern=options.name_pattern,
        )

    @property
    def label_scalings(self) -> tuple[Scaling, ...]:
        return self.targets if self.target is None else (self.target,)

    @property
    def has_validation(self) -> bool:
        """Whether devices keep some rows out of training, to evaluate the model on."""
        return self.holdout > 0

    @property
    def is_time_ordered(self) -> bool:
        """Whether rows follow one another in time. A client's validation rows then keep their order."""
        return bool(self.time) or self.block is not None or self.window is not None

    def disclosures(self) -> list[str]:
        """Lists which facts about the sample this schema carries to every device."""
        binned = sum(bool(column.knots) for column in self.columns)
        numbers = len(self.channels) + sum(column.scaling is not None for column in self.columns) - binned
        categorical, pooled = (
            ", ".join(
                f"{column.name!r} ({len(column.categories):,})"
                for column in self.columns
                if column.categories and column.pools == pools
            )
            for pools in (False, True)
        )
        label = f" and of {self.label!r}" if self.label else ""
        facts = (
            (self.columns, f"The names of the input columns ({len(self.columns):,}){label}."),
            (self.window, "The length of a window, and the rate of the readings."),
            (numbers, f"The mean and standard deviation of each numeric input ({numbers:,})."),
            (
                binned,
                f"Rounded quantiles, mean and deviation of each numeric input ({binned:,}); no extremes.",
            ),
            (
                categorical,
                f"Every value that the training rows hold in {categorical}. "
                "Set data.pool_below to leave out the rare ones.",
            ),
            (pooled, f"The common values of {pooled}; no rare ones."),
            (self.missing, "The values that stand for a missing cell."),
            (self.time, "Whether the sample spans days, weeks or years."),
            (self.block, "The length of a validation block, which follows from how much a client holds."),
            (self.label_names, f"The names of the classes ({len(self.label_names):,})."),
            (self.target, "The mean and standard deviation of the label."),
            (self.targets, f"The mean and standard deviation of each output ({len(self.targets):,})."),
            (self.kind == "images", "That the inputs are pixels, which devices scale from 0 to 255."),
        )
        return [sentence for applies, sentence in facts if applies]
