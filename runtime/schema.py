"""How raw data becomes a model's input. It is fixed in the plan, so that every device encodes alike."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pocketfed.core.data_settings import MAX_CLASSES, DecimalMark, Holdout, SequenceLength, Side
from pocketfed.core.records import Count, Positive, RecordError, at_most, since

Kind = Literal["arrays", "images", "table", "text"]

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
    """A number, which is one input, or else a category, which is one input for each of its `categories`."""

    name: str
    scaling: Scaling | None = None
    categories: Annotated[tuple[str, ...], at_most(MAX_CATEGORIES)] = ()

    @property
    def width(self) -> int:
        return len(self.categories) if self.scaling is None else 1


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
    # Text.
    sequence_length: SequenceLength = 80

    def __post_init__(self) -> None:
        if self.image_shape and self.image_shape[2:] not in ((1,), (3,)):
            raise RecordError("schema.image_shape must be a height, a width and 1 or 3 colours")
        if self.crop is not None and self.crop > min(self.image_shape[:2], default=0):
            raise RecordError("schema.crop must fit inside schema.image_shape")
        if self.augments and self.crop is None:
            raise RecordError("schema.augments needs schema.crop")

    @property
    def label_scalings(self) -> tuple[Scaling, ...]:
        return self.targets if self.target is None else (self.target,)

    @property
    def has_validation(self) -> bool:
        """Whether devices keep some rows out of training, to evaluate the model on."""
        return self.holdout > 0

    def disclosures(self) -> list[str]:
        """Lists which facts about the sample this schema carries to every device."""
        numbers = len(self.channels) + sum(column.scaling is not None for column in self.columns)
        categorical = [f"{column.name!r} ({column.width:,})" for column in self.columns if column.categories]
        facts = (
            (self.columns, f"The names of the input columns ({len(self.columns):,}) and of {self.label!r}."),
            (numbers, f"The mean and standard deviation of each numeric input ({numbers:,})."),
            (categorical, f"Every value that the training rows hold in {', '.join(categorical)}."),
            (self.label_names, f"The names of the classes ({len(self.label_names):,})."),
            (self.target, "The mean and standard deviation of the label."),
            (self.targets, f"The mean and standard deviation of each output ({len(self.targets):,})."),
            (self.kind == "images", "That the inputs are pixels, which devices scale from 0 to 255."),
        )
        return [sentence for applies, sentence in facts if applies]
