"""The coordinator's end of the protocol. What to ask of the fleet is up to the script that it runs.

The script yields what it waits for: `Work` to be done off the network thread, a `TaskGroup` for devices to
answer, or a condition (`Until`).
"""

import base64
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pocketfed.broker.coordinator.membership import MAX_MEMBERS, Admission, LeaderElection, RivalError, Roster
from pocketfed.broker.coordinator.rate_limit import FloodGuard, RateLimit
from pocketfed.broker.coordinator.task_group import TaskGroup
from pocketfed.broker.coordinator.transfers import BlobStore, Uploads
from pocketfed.broker.protocol import messages
from pocketfed.broker.protocol.machine import Job, Machine, Publication
from pocketfed.broker.protocol.messages import Beacon, Chunk, DeviceTask, Orders, Receipt, Status, Want
from pocketfed.broker.protocol.timing import BackoffTimer, Timing
from pocketfed.broker.protocol.topics import DOT, Topics
from pocketfed.broker.protocol.transfer import Blob, chunk_count
from pocketfed.core.errors import PeerError, PocketfedError
from pocketfed.federated.backend import Script, Work
from pocketfed.federated.round_metrics import RoundCost

_REPLIES = 10  # The messages that a task may take, besides its chunks.


@dataclass(frozen=True)
class Until:
    holds: Callable[[], bool]


class CoordinatorMachine(Machine):
    script: Script[None]  # It starts once this coordinator has the fleet.
    is_forever = False
    timer: tuple[float, Callable[[float], None]] | None = None  # A time, and what to call once it has come.

    def __init__(self, *, topics: Topics, timing: Timing, election: LeaderElection, blobs: BlobStore) -> None:
        super().__init__(subscriptions=(topics.every_up, topics.beacon), probes=topics.self_test)
        self.roster = Roster(coordinator=election.token, plan=messages.short(blobs.offer.ref), timing=timing)
        self.now, self.started = 0.0, math.inf
        self.cost = RoundCost()
        self.group: TaskGroup | None = None
        self._topics, self.timing, self._election, self.blobs = topics, timing, election, blobs
        self.rate_limit = RateLimit(plan_chunks=blobs.plan_chunks, most_senders=MAX_MEMBERS)
        self.flood_guard = FloodGuard()
        self._serial = 0
        self._uploads = Uploads(timing, lambda: self._serial)
        self._dotless: set[str] = set()  # Devices that have to escape the dots in their topics.
        self._until: Until | None = Until(lambda: election.is_serving)

    def connected(self, now: float) -> None:
        self.started = min(self.started, now)
        self._election.listen(now)
        self.roster.restart_absence_timers(now)
        if self.group is not None:
            for device in self.group.pending:
                self.group.restart_stall_timer(device, now)
        self._sweep = BackoffTimer(now, first=self.timing.retry, longest=self.timing.retry)
        self._beacon_timer = BackoffTimer(now, first=self.timing.retry, longest=self.timing.heartbeat)
        self._send_beacon()

    def tick(self, now: float) -> None:
        self.now = now
        if self._election.has_won(now) or self._beacon_timer.is_due(now):
            self._send_beacon()
        if self._sweep.is_due(now):
            self.roster.sweep(now)
            self._listen_to(self.flood_guard.senders(self.roster.members, self.rate_limit.sweep(now), now))
        if self.timer is not None and now >= self.timer[0]:
            action, self.timer = self.timer[1], None
            action(now)
        if self.group is not None:
            self._cancel(self.group, self.group.expired(self.roster.can_answer, now))
            for device, wait in self.group.pending.items():
                if self._is_unaware(device, wait.task.token) and wait.retry_timer.is_due(now):
                    self._order(device)
            for device in self._uploads.queued:
                if self.roster.is_online(device):
                    self.group.restart_stall_timer(device, now)
            for device in self._uploads.overdue(now):
                self._challenge(device)
            self._ask_for_chunks()
        self._proceed()

    def receive(self, topic: str, payload: bytes, now: float) -> None:
        self.now = now
        device = self._topics.sender(topic)
        if device is not None:
            if not self.rate_limit.admits(device, now):
                if self.rate_limit.dropped(device) == 1 and device not in self.flood_guard.excluded:
                    self.notices.append(f"device {device} sends too many messages; the excess is ignored")
                return
            self.cost.bytes_up += len(payload)
            self.flood_guard.hear(device)
        try:
            message = messages.decode(payload)
            if isinstance(message, Beacon) and topic == self._topics.beacon:
                if self._election.hear(message, now):
                    self._send_beacon()
            elif device is not None and self._election.is_serving:
                if DOT not in topic:
                    self._dotless.discard(device)
                elif len(self._dotless) < MAX_MEMBERS:
                    self._dotless.add(device)
                self._hear(device, message)
        except PeerError as fault:
            if member := self.roster.members.get(device or ""):
                member.remark = f"sent a malformed message: {fault}"
        self._proceed()

    def offer_release(self, release: tuple[DeviceTask, Blob] | None) -> None:
        """Tells every device of the model that is now in use. One that is offline hears when it returns."""
        before, self.blobs.release = self.blobs.release, release
        if release is not None and (before is None or before[0] != release[0]):
            for device, member in self.roster.members.items():
                if member.online:
                    self.rate_limit.grant(device, _REPLIES + chunk_count(release[1].ref.size), self.now)
                    self._order(device)

    def close(self, fault: BaseException | None) -> None:
        self._chunks.clear()
        if self._election.is_serving and not isinstance(fault, RivalError):
            last = (
                messages.encode(self._election.last_beacon()) if self.is_finished and fault is None else b""
            )
            self._control.append(Publication(self._topics.beacon, last, retain=True))

    def next_publication(self) -> Publication | None:
        publication = super().next_publication()
        if publication is not None and publication.topic != self._topics.beacon:
            self.cost.bytes_down += len(publication.payload)
        return publication

    def _publication_of(self, key: str, chunk: Chunk) -> Publication:
        if member := self.roster.members.get(key):
            member.sent.append((chunk.blob, chunk.index, self._serial))
        return super()._publication_of(self._down(key), chunk)

    def _listen_to(self, devices: set[str] | None) -> None:
        ups = (
            [self._topics.every_up]
            if devices is None
            else [self._spelt(self._topics.up(d), d) for d in sorted(devices)]
        )
        if self.subscriptions != (wanted := (*ups, self._topics.beacon)):
            self.subscriptions = wanted
            if devices is None:
                self._send_beacon()  # Devices that are not members answer it at once.

    def _down(self, device: str) -> str:
        return self._spelt(self._topics.down(device), device)

    def _spelt(self, topic: str, device: str) -> str:
        return topic.replace(".", DOT) if device in self._dotless else topic

    def _hear(self, device: str, message: messages.Message) -> None:
        if isinstance(message, Status):
            self._on_status(device, message)
        elif device in self.roster.members:
            if isinstance(message, Want) and (blob := self.blobs.find(message.blob)):
                self.roster.notice_traffic(device, self.now)
                missing = self.roster.members[device].missing(message)
                self._chunks.request(device, blob, missing)
                if missing != message:
                    self._challenge(device)
            elif isinstance(message, Chunk):
                self._on_chunk(device, message)

    def _on_status(self, device: str, status: Status) -> None:
        heard = self.roster.hear(device, status, serial=self._serial, now=self.now)
        if heard is Admission.STALE:
            return
        if heard in (Admission.UNPROVEN, Admission.REFUSED):
            self._send_orders(
                device, status, standing="refused" if heard is Admission.REFUSED else "challenged"
            )
            return
        member = self.roster.members[device]
        if heard is not Admission.MEMBER and member.displaced is not None:
            self._send_orders(
                device,
                member.displaced,
                standing="refused" if heard is Admission.DUPLICATE_ID else "challenged",
            )
        if heard is Admission.DUPLICATE_ID:
            member.remark = "a second device with this id was turned away"
            self.notices.append(f"device {device}: {member.remark}")
        if status.leaving and status.problem is not None:
            self.notices.append(
                f"device {device} left with a {status.problem} problem; its log has the cause"
            )
        wait = None if self.group is None else self.group.pending.get(device)
        if self.group is not None and wait is not None and status.task == wait.task.token:
            is_new_offer = wait.progress < 1 <= status.progress
            self._on_progress(self.group, device, status)
            if is_new_offer and device in self.group.pending and self._uploads.is_fetching(device):
                return  # The request for its chunks is reply enough.
        if status.answer is not None and self._uploads.hear_echo(device, status.heard):
            self._challenge(device)
        elif not status.leaving:
            self._order(device)

    def _on_progress(self, group: TaskGroup, device: str, status: Status) -> None:
        group.advance(device, status.progress, self.now)
        answer = status.answer
        if answer is None:
            self._uploads.queued.pop(device, None)
        elif answer.blob is None or answer.blob.size == 0:
            self._settle(group, device, group.take(device, answer, base64.b64decode(answer.data or "")))
        elif answer.blob.size > group.max_blob_bytes:
            self._settle(
                group, device, f"oversized: {answer.blob.size:,} bytes, over {group.max_blob_bytes:,}"
            )
        else:
            self._uploads.offer(device, answer.blob, self.now)
            self._ask_for_chunks()

    def _on_chunk(self, device: str, chunk: Chunk) -> None:
        group, answer = self.group, self.roster.members[device].status.answer
        download = self._uploads.active(device, self.now)
        if group is None or download is None or answer is None or answer.blob != download.ref:
            return
        self.roster.notice_traffic(device, self.now)
        try:
            download.receive(chunk, self.now)
            group.advance(device, 1 + download.progress, self.now)
            if not download.is_complete:
                if want := download.want(self.now):
                    self._send(self._down(device), want)
                return
            rejection = group.take(device, answer, download.assemble().content)
        except PeerError as fault:
            rejection = f"malformed: {fault}"
        self._settle(group, device, rejection)
        self._order(device)
        self._ask_for_chunks()

    def _settle(self, group: TaskGroup, device: str, rejection: str | None) -> None:
        member, task = self.roster.members[device], group.pending[device].task
        rejection = rejection and rejection[: messages.MAX_REASON_LENGTH]
        group.settle(device, rejection, self.now)
        self._uploads.end(device)
        member.receipt = Receipt(
            task=task.token, outcome="rejected" if rejection else "accepted", reason=rejection
        )
        member.has_finished = task.kind == "finish"
        if task.kind == "train":
            member.rejection = rejection
            member.accepted += rejection is None
        if rejection is not None:
            self.notices.append(f"round {task.round}: rejected device {device}'s answer: {rejection}")

    def _proceed(self) -> None:
        """Resume the script for as long as what it waits for has happened."""
        while True:
            if self.group is not None and self.group.is_over(self.roster.can_answer, self.now):
                self._end_group(self.group)
            elif self._until is None or not self._until.holds():
                return
            self._resume(None)

    def _resume(self, result: Any) -> None:
        self._until = None
        try:
            is_fault = isinstance(result, PocketfedError | PeerError)
            step = self.script.throw(result) if is_fault else self.script.send(result)
        except StopIteration:
            self.is_finished = True
            return
        if isinstance(step, Work):
            self.jobs.append(Job(functools.partial(_result_or_fault, step), self._on_work_done))
        elif isinstance(step, Until):
            self._until = step
        else:
            self.group = step
            for device, wait in step.pending.items():
                chunks = self.blobs.chunks_for(wait.task) + chunk_count(step.max_blob_bytes)
                self.rate_limit.grant(device, _REPLIES + 2 * chunks, self.now)
                self._order(device)

    def _on_work_done(self, result: Any, now: float) -> None:
        self.now = now
        self._resume(result)
        self._proceed()

    def _end_group(self, group: TaskGroup) -> None:
        self._cancel(group, list(group.pending))
        self.group = None

    def _cancel(self, group: TaskGroup, devices: list[str]) -> None:
        for device in devices:
            member, task = self.roster.members.get(device), group.pending[device].task
            if member is not None:
                reason = group.why_late(
                    device, online=member.online, resting=member.status.resting, now=self.now
                )
                member.receipt = Receipt(task=task.token, outcome="late", reason=reason)
            del group.pending[device]
            self._uploads.suspend(device)
            # Told to stop fetching the final model, a device would wait for a coordinator that has gone.
            if member is not None and task.kind != "finish":
                self._order(device)

    def _is_unaware(self, device: str, token: str) -> bool:
        return device in self.roster.members and self.roster.members[device].status.task != token

    def _ask_for_chunks(self) -> None:
        for device, want in self._uploads.wants(self.now):
            self._send(self._down(device), want)

    def _challenge(self, device: str) -> None:
        """Have it echo new orders at once, which shows what has arrived in either direction."""
        if member := self.roster.members.get(device):
            self._send_orders(device, member.status, standing="challenged")

    def _order(self, device: str) -> None:
        member = self.roster.members[device]
        wait = None if self.group is None else self.group.pending.get(device)
        task = None if wait is None else self.blobs.tailored(wait.task, member.status.holds)
        self._send_orders(
            device,
            member.status,
            standing="member",
            task=task,
            receipt=member.receipt if task is None else None,
            twins=member.twins,
            forever=self.is_forever,
            release=self.blobs.release_for(member.status),
        )

    def _send_orders(self, device: str, status: Status, **content: Any) -> None:
        self._serial += 1
        orders = Orders(
            coordinator=self._election.token,
            serial=self._serial,
            session=status.session,
            heard=status.serial,
            heartbeat=self.timing.heartbeat,
            plan=self.blobs.offer.ref,
            **content,
        )
        self._send(self._down(device), orders)

    def _send_beacon(self) -> None:
        self._send(self._topics.beacon, self._election.beacon(), retain=True)


def _result_or_fault(work: Work) -> Any:
    try:
        return work.run()
    except (PocketfedError, PeerError) as fault:
        return fault
