"""How a plan cuts a log into windows."""

from dataclasses import dataclass
from typing import Annotated

from pocketfed.core.data_settings import MAX_WINDOW, ReadingCount, WindowLength
from pocketfed.core.records import Positive, RecordError, Whole, between


@dataclass(frozen=True, kw_only=True)
class Window:
    """Lengths are in readings, of which there is one each `period`. A log without times has no period."""

    length: WindowLength
    stride: ReadingCount
    period: Positive | None = None
    horizon: Annotated[int, between(0, MAX_WINDOW)] = 0
    forecast: tuple[Whole, ...] = ()  # The channels to predict, `horizon` readings after the window's last.
    time_of_day: bool = False  # Two more channels hold its sine and cosine.
    client: str | None = None  # The column that tells clients apart, in a file that has it.

    def __post_init__(self) -> None:
        if bool(self.horizon) != bool(self.forecast):
            raise RecordError("schema.window needs both a horizon and channels to forecast, or neither")

    @property
    def span(self) -> int:
        """How many readings one training example takes."""
        return self.length + self.horizon
