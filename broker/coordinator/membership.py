"""Who is in the fleet: which process speaks for each device id, and which coordinator leads."""

import dataclasses
from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto

from pocketfed.broker.protocol.messages import MAX_WINDOW, Beacon, DeviceTask, Receipt, Status, Want
from pocketfed.broker.protocol.timing import Timing
from pocketfed.core.errors import PocketfedError

MAX_MEMBERS = 100_000
FORGET_SECONDS = 7 * 24 * 3600
_ANSWER_SECONDS = 0.1


class Admission(Enum):
    STALE = auto()
    UNPROVEN = auto()
    REFUSED = auto()
    MEMBER = auto()
    ADOPTED = auto()
    DUPLICATE_ID = auto()


@dataclass
class Member:
    status: Status
    seen: float
    adopted_at: int = 0  # The serial of the coordinator's orders at that moment.
    online: bool = True
    displaced: Status | None = None
    refused: tuple[str, ...] = ()
    twins: int = 0
    receipt: Receipt | None = None
    rejection: str | None = None  # Stands until an update is accepted again.
    remark: str | None = None
    accepted: int = 0
    has_finished: bool = False
    # The last chunks sent: the blob, the index, and the serial of the orders that went just before.
    sent: deque[tuple[str, int, int]] = field(default_factory=lambda: deque(maxlen=MAX_WINDOW))

    def missing(self, want: Want) -> Want:
        """Without the chunks that may be on their way, which is until the device echoes later orders."""
        coming = {index for blob, index, at in self.sent if blob == want.blob and at >= self.status.heard}
        return Want(want.blob, tuple(index for index in want.chunks if index not in coming))


class Roster:
    """The devices that have joined.

    A session is adopted only once it has echoed fresh orders, so a replayed message adopts nobody. The newest
    session wins, since that is what a restart looks like. If the displaced one then proves to be alive, there
    are two devices with one id: the first gets its place back and the second is refused.
    """

    def __init__(self, *, coordinator: str, plan: str, timing: Timing) -> None:
        self.members: dict[str, Member] = {}
        self.ready: set[str] = set()  # Online, not resting, with the plan loaded and data that fits it.
        self._coordinator = coordinator
        self._plan = plan
        self._timing = timing

    def hear(self, device: str, status: Status, *, serial: int, now: float) -> Admission:
        heard = self._classify(self.members.get(device), status)
        if heard in (Admission.STALE, Admission.UNPROVEN, Admission.REFUSED):
            return heard
        member = self.members.setdefault(device, Member(status, now))
        if heard is not Admission.MEMBER:
            member.displaced = None if member.status is status or member.status.leaving else member.status
            member.adopted_at = serial
        if heard is Admission.DUPLICATE_ID:
            member.refused = (*member.refused[-7:], member.status.session)
            member.twins += 1
        member.status, member.seen = status, now
        self._mark(device, online=not status.leaving)
        return heard

    def notice_traffic(self, device: str, now: float) -> None:
        """Chunks show presence too: on a slow link, heartbeats queue behind them."""
        member = self.members[device]
        member.seen = now
        self._mark(device, online=not member.status.leaving)

    def restart_absence_timers(self, now: float) -> None:
        """The coordinator itself was cut off, which says nothing about the devices."""
        for member in self.members.values():
            if member.online:
                member.seen = now

    def sweep(self, now: float) -> None:
        for device, member in list(self.members.items()):
            if now - member.seen > self._timing.absence:
                self._mark(device, online=False)
            if now - member.seen > FORGET_SECONDS:
                del self.members[device]

    def is_online(self, device: str) -> bool:
        return device in self.members and self.members[device].online

    def can_answer(self, device: str, task: DeviceTask) -> bool:
        """A resting device still takes the final model."""
        return self.is_online(device) and (task.kind == "finish" or not self.members[device].status.resting)

    def _classify(self, member: Member | None, status: Status) -> Admission:
        if member is not None and status.session == member.status.session:
            return Admission.MEMBER if status.serial > member.status.serial else Admission.STALE
        if status.leaving or (member is None and len(self.members) >= MAX_MEMBERS):
            return Admission.STALE
        if member is not None and status.session in member.refused:
            return Admission.REFUSED
        if status.coordinator != self._coordinator or status.heard <= (member.adopted_at if member else 0):
            return Admission.UNPROVEN
        was_displaced = member and member.displaced and member.displaced.session == status.session
        return Admission.DUPLICATE_ID if was_displaced else Admission.ADOPTED

    def _mark(self, device: str, *, online: bool) -> None:
        member = self.members[device]
        member.online = online
        if online and member.status.plan == self._plan and not member.status.resting:
            self.ready.add(device)
        else:
            self.ready.discard(device)


class RivalError(PocketfedError):
    """Another coordinator has the fleet."""


class LeaderElection:
    """Keeps a fleet to one coordinator.

    A beacon that names us proves that its sender was alive after we started, which a retained beacon from a
    crashed coordinator cannot. This works even where two coordinators share a login and evict each other.
    """

    def __init__(self, *, token: str, fleet: str, started: int, listen_seconds: float) -> None:
        self.token = token
        self.is_serving = False
        self._fleet, self._started, self._listen_seconds = fleet, started, listen_seconds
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
