"""Tasks given to some devices, and the decision of how long to wait for their answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pocketfed.broker.protocol.messages import Answer, DeviceTask
from pocketfed.broker.protocol.timing import BackoffTimer, Timing
from pocketfed.core.errors import PeerError

# Takes a device, its answer and the blob's content. Returns why the answer is rejected, or None.
AnswerHandler = Callable[[str, Answer, bytes], str | None]

DEADLINE_OVER_QUORUM = 10


@dataclass(frozen=True)
class DeadlinePolicy:
    """How long to wait for a device.

    `deadline` is in seconds, or None to adapt. Devices that take turns on one machine never count as stalled.
    """

    timing: Timing
    deadline: float | None = None
    stalls: bool = True
    independent: bool = False  # Whether one device's pace may not change another's chances, as under DP.


@dataclass
class PendingTask:
    task: DeviceTask
    retry_timer: BackoffTimer
    advanced_at: float
    progress: float = 0.0  # 0 to 1 for the device's work, and on to 2 for its upload.


class TaskGroup:
    """Waits for a device for as long as it is online and getting further.

    That adapts to slow devices from the first round on, with no history. So that one crawling device cannot
    hold the fleet for ever, the wait ends at ten times what the quorum took, or an hour if that is longer.
    """

    def __init__(
        self,
        tasks: Mapping[str, DeviceTask],
        handler: AnswerHandler,
        *,
        goal: int,
        quorum: int,
        max_blob_bytes: int,
        policy: DeadlinePolicy,
        now: float,
    ) -> None:
        timing = policy.timing
        self.pending = {
            device: PendingTask(task, BackoffTimer(now, first=timing.retry, longest=timing.heartbeat), now)
            for device, task in tasks.items()
        }
        self._handler = handler
        self.max_blob_bytes = max_blob_bytes
        self.accepted: list[str] = []
        self.rejected: dict[str, str] = {}
        self.goal = goal
        self._quorum = quorum
        self._policy = policy
        self._opened = now
        self._deadline = policy.deadline or (timing.least_deadline if policy.independent else None)
        self._time_to_quorum: float | None = None

    def take(self, device: str, answer: Answer, content: bytes) -> str | None:
        """Hands an answer on, and returns why it is rejected, or None."""
        try:
            return self._handler(device, answer, content)
        except PeerError as fault:
            return str(fault)

    def advance(self, device: str, progress: float, now: float) -> None:
        wait = self.pending[device]
        if progress > wait.progress:  # A device that keeps restarting gets no credit for ground it had.
            wait.progress, wait.advanced_at = progress, now

    def restart_stall_timer(self, device: str, now: float) -> None:
        self.pending[device].advanced_at = now

    def settle(self, device: str, rejection: str | None, now: float) -> None:
        del self.pending[device]
        if rejection is not None:
            self.rejected[device] = rejection
            return
        self.accepted.append(device)
        if len(self.accepted) == self._quorum:
            self._time_to_quorum = now - self._opened
            adaptive = max(self._policy.timing.least_deadline, DEADLINE_OVER_QUORUM * self._time_to_quorum)
            self._deadline = self._deadline or adaptive

    def is_over(self, can_answer: Callable[[str, DeviceTask], bool], now: float) -> bool:
        if len(self.accepted) >= self.goal or self._is_overdue(now):
            return True
        return not any(
            can_answer(device, wait.task) and not self._has_stalled(device, now)
            for device, wait in self.pending.items()
        )

    def expired(self, can_answer: Callable[[str, DeviceTask], bool], now: float) -> list[str]:
        """Those to give up on for good, although the wait goes on for others."""
        waits = self.pending.items() if self._policy.independent else ()
        return [d for d, wait in waits if not can_answer(d, wait.task) or self._has_stalled(d, now)]

    def is_slow(self, now: float) -> bool:
        """Whether those still pending have taken over twice as long as the quorum did."""
        least = self._policy.timing.heartbeat
        return self._time_to_quorum is not None and now - self._opened > max(least, 2 * self._time_to_quorum)

    def why_late(self, device: str, *, online: bool, resting: bool, now: float) -> str:
        if len(self.accepted) >= self.goal:
            return "the round had enough updates without it"
        if not online:
            return "it went offline"
        if resting:
            return "its owner paused it"
        if self._is_overdue(now):
            return f"it missed the deadline of {self._deadline:.0f} s"
        return f"it got no further for {now - self.pending[device].advanced_at:.0f} s"

    def _is_overdue(self, now: float) -> bool:
        return self._deadline is not None and now - self._opened > self._deadline

    def _has_stalled(self, device: str, now: float) -> bool:
        policy = self._policy
        idle = now - self.pending[device].advanced_at
        return policy.stalls and policy.deadline is None and idle > policy.timing.stall
