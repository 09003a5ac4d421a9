"""A limit on each device's messages, so that one flooding login cannot take the coordinator's time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from pocketfed.broker.coordinator.membership import MAX_MEMBERS

PER_SECOND, BURST = 20, 200  # A device that only sends heartbeats needs five a second at most.
FLOOD = 200  # Messages dropped between two sweeps, which are at most a second apart.
_NARROW_SECONDS, _WIDE_SECONDS = 30.0, 0.5


@dataclass
class _Bucket:
    tokens: float
    filled_at: float
    dropped: int = 0
    dropped_at_sweep: int = 0


class RateLimit:
    """A token bucket for each device. What the coordinator asks for is granted on top."""

    def __init__(self, *, plan_chunks: int, most_senders: int) -> None:
        self._burst, self._most_senders = BURST + plan_chunks, most_senders
        self._buckets: dict[str, _Bucket] = {}

    def admits(self, sender: str, now: float) -> bool:
        if sender not in self._buckets and len(self._buckets) >= self._most_senders:
            return False
        bucket = self._filled(sender, now)
        if bucket.tokens < 1:
            bucket.dropped += 1
            return False
        bucket.tokens -= 1
        return True

    def grant(self, sender: str, messages: int, now: float) -> None:
        """Allows for the replies to a task. Grants that are not used do not add up."""
        bucket = self._filled(sender, now)
        bucket.tokens = min(bucket.tokens, self._burst) + messages

    def dropped(self, sender: str) -> int:
        """How many of its messages were dropped since it last kept to the limit for a while."""
        return self._buckets[sender].dropped if sender in self._buckets else 0

    def sweep(self, now: float) -> set[str]:
        """Forgets the buckets that are full, which are as good as new. Returns the senders that flood."""
        flooding = set()
        for sender, bucket in list(self._buckets.items()):
            if bucket.dropped - bucket.dropped_at_sweep >= FLOOD:
                flooding.add(sender)
            elif self._filled(sender, now).tokens == self._burst:
                del self._buckets[sender]
            bucket.dropped_at_sweep = bucket.dropped
        return flooding

    def _filled(self, sender: str, now: float) -> _Bucket:
        bucket = self._buckets.get(sender) or self._buckets.setdefault(sender, _Bucket(self._burst, now))
        if bucket.tokens < self._burst:
            bucket.tokens = min(self._burst, bucket.tokens + PER_SECOND * (now - bucket.filled_at))
        bucket.filled_at = now
        return bucket


class FloodGuard:
    """Has the broker keep a flood back, since merely reading one takes all of the coordinator's time.

    A wildcard cannot leave out a topic, so during a flood the coordinator subscribes to each other device by
    name. Now and then it returns to the wildcard for a moment, to hear new devices and any flood.
    """

    def __init__(self) -> None:
        self.excluded: set[str] = set()
        self._heard: set[str] = set()
        self._narrow_until: float | None = None
        self._wide_until = -math.inf

    def hear(self, sender: str) -> None:
        if self.excluded and len(self._heard) < MAX_MEMBERS:
            self._heard.add(sender)

    def senders(self, members: Iterable[str], flooding: set[str], now: float) -> set[str] | None:
        """Whom to subscribe to, or None for everyone."""
        self.excluded |= flooding
        if self._narrow_until is not None and now >= self._narrow_until:
            self._narrow_until, self._wide_until = None, now + _WIDE_SECONDS
        elif self._narrow_until is None and now >= self._wide_until:
            self.excluded = flooding
            self._narrow_until = now + _NARROW_SECONDS if flooding else None
        if not self.excluded:
            self._heard.clear()
        return None if self._narrow_until is None else {*members, *self._heard} - self.excluded
