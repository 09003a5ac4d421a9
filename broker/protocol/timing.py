"""The protocol's clocks, all multiples of a fleet's heartbeat."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    heartbeat: float = 10.0

    @property
    def retry(self) -> float:
        """The first wait for a reply."""
        return min(1.0, max(0.1, self.heartbeat / 10))

    @property
    def absence(self) -> float:
        """Silence after which a device counts as offline."""
        return 3.5 * self.heartbeat

    @property
    def stall(self) -> float:
        """How long a round waits for a device that is online but gets no further."""
        return 12 * self.heartbeat

    @property
    def least_deadline(self) -> float:
        return 360 * self.heartbeat


class BackoffTimer:
    """Falls due after `first` seconds, then at intervals that double up to `longest`."""

    def __init__(self, now: float, *, first: float, longest: float) -> None:
        self._interval = first
        self._longest = max(first, longest)
        self._due = now + first

    def is_due(self, now: float) -> bool:
        if now < self._due:
            return False
        self._interval = min(2 * self._interval, self._longest)
        self._due = now + self._interval
        return True
