"""Keeping a fleet to one coordinator.

A beacon that names us proves that its sender was alive after we started, which a retained beacon from a
crashed coordinator cannot. This works even where two coordinators share a login and evict each other.
"""

import dataclasses

from pocketfed.broker.protocol.messages import Beacon
from pocketfed.core.errors import PocketfedError

_ANSWER_SECONDS = 0.1


class RivalError(PocketfedError):
    """Another coordinator has the fleet."""


class LeaderElection:
    def __init__(self, *, token: str, fleet: str, started: int, listen_seconds: float) -> None:
        self.token = token
        self.is_serving = False
        self._fleet = fleet
        self._started = started
        self._listen_seconds = listen_seconds
        self._listening_since = 0.0
        self._serial = 0
        self._rival: str | None = None
        self._quiet_until = 0.0

    def beacon(self) -> Beacon:
        self._serial += 1
        return Beacon(
            coordinator=self.token,
            serial=self._serial,
            started=self._started,
            serving=self.is_serving,
            rival=self._rival,
        )

    def last_beacon(self) -> Beacon:
        """Stays on the broker, to tell devices that come late why nobody answers."""
        return dataclasses.replace(self.beacon(), serving=False, rival=None, finished=True)

    def listen(self, now: float) -> None:
        self._listening_since = now

    def has_won(self, now: float) -> bool:
        """True once, when nobody has objected for long enough."""
        if self.is_serving or now - self._listening_since < self._listen_seconds:
            return False
        self.is_serving = True
        return True

    def hear(self, beacon: Beacon, now: float) -> bool:
        """Whether to answer with a beacon. Raises RivalError if the fleet is the sender's."""
        if beacon.coordinator == self.token:
            return False
        is_news, self._rival = self._rival != beacon.coordinator, beacon.coordinator
        theirs = (not beacon.serving, beacon.started, beacon.coordinator)
        outranked = theirs < (not self.is_serving, self._started, self.token)
        if outranked and beacon.rival == self.token:
            raise RivalError(
                f"another coordinator is serving the fleet {self._fleet!r} on this broker; "
                "stop it, or choose another name with --fleet"
            )
        if is_news or now >= self._quiet_until:  # Two that answered every answer would flood the broker.
            self._quiet_until = now + _ANSWER_SECONDS
            return True
        return False
