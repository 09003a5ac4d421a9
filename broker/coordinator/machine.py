"""The coordinator's end of the protocol. What to ask of the fleet is up to the script that it runs."""

import base64
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, TypeVar

from pocketfed.broker.coordinator.election import Claim, RivalError
from pocketfed.broker.coordinator.roster import MAX_MEMBERS, Heard, Roster
from pocketfed.broker.coordinator.shelf import Shelf
from pocketfed.broker.coordinator.task_group import Call
from pocketfed.broker.coordinator.uploads import Uploads
from pocketfed.broker.protocol import messages
from pocketfed.broker.protocol.machine import Job, Machine, Publication
from pocketfed.broker.protocol.messages import Beacon, Chunk, Orders, PeerError, Receipt, Status, Want
from pocketfed.broker.protocol.timing import Reminder, Timing
from pocketfed.broker.protocol.topics import DOT, Topics
from pocketfed.core.errors import PocketfedError
from pocketfed.federated.round_metrics import RoundCost


@dataclass(frozen=True)
class Until:
    holds: Callable[[], bool]


@dataclass(frozen=True)
class Work:
    """Runs off the network thread. The script is resumed with the result, or with its PocketfedError."""

    run: Callable[[], Any]

    def outcome(self) -> Any:
        try:
            return self.run()
        except PocketfedError as fault:
            return fault


Outcome = TypeVar("Outcome")
Script = Generator[Until | Work | Call, Any, Outcome]


class Switchboard(Machine):
    def __init__(
        self,
        script: Callable[["Switchboard"], Script[None]],
        *,
        topics: Topics,
        timing: Timing,
        claim: Claim,
        shelf: Shelf,
    ) -> None:
        super().__init__(subscriptions=(topics.every_up, topics.beacon), probes=topics.self_test)
        self.roster = Roster(coordinator=claim.token, plan=messages.short(shelf.offer.ref), timing=timing)
        self.now = 0.0
        self.cost = RoundCost(0.0)
        self.call: Call | None = None
        self._topics, self._timing, self._claim, self.shelf = topics, timing, claim, shelf
        self._serial = 0
        self._uploads = Uploads(timing, lambda: self._serial)
        self._dotless: set[str] = set()  # Devices that have to escape the dots in their topics.
        self._script = script(self)
        self._until: Until | None = Until(lambda: claim.is_serving)

    def connected(self, now: float) -> None:
        self._claim.listen(now)
        self.roster.excuse_silence(now)
        if self.call is not None:
            for device in self.call.pending:
                self.call.excuse_delay(device, now)
        self._sweep = Reminder(now, first=self._timing.retry, longest=self._timing.retry)
        self._pulse = Reminder(now, first=self._timing.retry, longest=self._timing.heartbeat)
        self._send_beacon()

    def tick(self, now: float) -> None:
        self.now = now
        if self._claim.ripens(now) or self._pulse.rings(now):
            self._send_beacon()
        if self._sweep.rings(now):
            self.roster.sweep(now)
        if self.call is not None:
            self._call_off(self.call, self.call.lapsed(self.roster.can_answer, now))
            for device, wait in self.call.pending.items():
                if self._is_unaware(device, wait.task.token) and wait.reminder.rings(now):
                    self._order(device)
            for device in self._uploads.queued:
                if self.roster.is_online(device):
                    self.call.excuse_delay(device, now)
            for device in self._uploads.overdue(now):
                self._challenge(device)
            self._ask_for_chunks()
        self._proceed()

    def receive(self, topic: str, payload: bytes, now: float) -> None:
        self.now = now
        device = self._topics.sender(topic)
        if device is not None:
            self.cost.bytes_up += len(payload)
        try:
            message = messages.decode(payload)
            if isinstance(message, Beacon) and topic == self._topics.beacon:
                if self._claim.hear(message, now):
                    self._send_beacon()
            elif device is not None and self._claim.is_serving:
                if DOT not in topic:
                    self._dotless.discard(device)
                elif len(self._dotless) < MAX_MEMBERS:
                    self._dotless.add(device)
                self._hear(device, message)
        except PeerError as fault:
            if member := self.roster.members.get(device or ""):
                member.remark = f"sent a malformed message: {fault}"
        self._proceed()

    def close(self, fault: BaseException | None) -> None:
        self._chunks.clear()
        if self._claim.is_serving and not isinstance(fault, RivalError):
            last = messages.encode(self._claim.last_beacon()) if self.is_finished and fault is None else b""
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

    def _down(self, device: str) -> str:
        topic = self._topics.down(device)
        return topic.replace(".", DOT) if device in self._dotless else topic

    def _hear(self, device: str, message: messages.Message) -> None:
        if isinstance(message, Status):
            self._on_status(device, message)
        elif device in self.roster.members:
            if isinstance(message, Want) and (blob := self.shelf.find(message.blob)):
                self.roster.notice_traffic(device, self.now)
                missing = self.roster.members[device].missing(message)
                self._chunks.request(device, blob, missing)
                if missing != message:
                    self._challenge(device)
            elif isinstance(message, Chunk):
                self._on_chunk(device, message)

    def _on_status(self, device: str, status: Status) -> None:
        heard = self.roster.hear(device, status, serial=self._serial, now=self.now)
        if heard is Heard.STALE:
            return
        if heard in (Heard.UNPROVEN, Heard.REFUSED):
            self._send_orders(device, status, standing="refused" if heard is Heard.REFUSED else "challenged")
            return
        member = self.roster.members[device]
        if heard is not Heard.MEMBER and member.displaced is not None:
            self._send_orders(
                device, member.displaced, standing="refused" if heard is Heard.TWIN else "challenged"
            )
        if heard is Heard.TWIN:
            member.remark = "a second device with this id was turned away"
            self.notices.append(f"device {device}: {member.remark}")
        if status.leaving and status.problem is not None:
            self.notices.append(
                f"device {device} left with a {status.problem} problem; its log has the cause"
            )
        wait = None if self.call is None else self.call.pending.get(device)
        if self.call is not None and wait is not None and status.task == wait.task.token:
            is_new_offer = wait.progress < 1 <= status.progress
            self._on_progress(self.call, device, status)
            if is_new_offer and device in self.call.pending and self._uploads.is_fetching(device):
                return  # The request for its chunks is reply enough.
        if status.answer is not None and self._uploads.hear_echo(device, status.heard):
            self._challenge(device)
        elif not status.leaving:
            self._order(device)

    def _on_progress(self, call: Call, device: str, status: Status) -> None:
        call.advance(device, status.progress, self.now)
        answer = status.answer
        if answer is None:
            self._uploads.queued.pop(device, None)
        elif answer.blob is None or answer.blob.size == 0:
            self._settle(call, device, call.judge(device, answer, base64.b64decode(answer.data or "")))
        elif answer.blob.size > call.max_blob_bytes:
            self._settle(call, device, f"oversized: {answer.blob.size:,} bytes, over {call.max_blob_bytes:,}")
        else:
            self._uploads.offer(device, answer.blob, self.now)
            self._ask_for_chunks()

    def _on_chunk(self, device: str, chunk: Chunk) -> None:
        call, answer = self.call, self.roster.members[device].status.answer
        download = self._uploads.active(device, self.now)
        if call is None or download is None or answer is None or answer.blob != download.ref:
            return
        self.roster.notice_traffic(device, self.now)
        try:
            download.receive(chunk, self.now)
            call.advance(device, 1 + download.progress, self.now)
            if not download.is_complete:
                if want := download.want(self.now):
                    self._send(self._down(device), want)
                return
            rejection = call.judge(device, answer, download.assemble().content)
        except PeerError as fault:
            rejection = f"malformed: {fault}"
        self._settle(call, device, rejection)
        self._order(device)
        self._ask_for_chunks()

    def _settle(self, call: Call, device: str, rejection: str | None) -> None:
        member, task = self.roster.members[device], call.pending[device].task
        rejection = rejection and rejection[: messages.MAX_REASON_LENGTH]
        call.settle(device, rejection, self.now)
        self._uploads.end(device)
        member.receipt = Receipt(
            task=task.token, outcome="rejected" if rejection else "accepted", reason=rejection
        )
        if task.kind == "train":
            member.rejection = rejection
            member.accepted += rejection is None
        if rejection is not None:
            self.notices.append(f"round {task.round}: rejected device {device}'s answer: {rejection}")

    def _proceed(self) -> None:
        """Resume the script for as long as what it waits for has happened."""
        while True:
            if self.call is not None and self.call.is_over(self.roster.can_answer, self.now):
                self._end_call(self.call)
            elif self._until is None or not self._until.holds():
                return
            self._resume(None)

    def _resume(self, result: Any) -> None:
        self._until = None
        try:
            is_fault = isinstance(result, PocketfedError)
            step = self._script.throw(result) if is_fault else self._script.send(result)
        except StopIteration:
            self.is_finished = True
            return
        if isinstance(step, Work):
            self.jobs.append(Job(step.outcome, self._on_work_done))
        elif isinstance(step, Until):
            self._until = step
        else:
            self.call = step
            for device in step.pending:
                self._order(device)

    def _on_work_done(self, result: Any, now: float) -> None:
        self.now = now
        self._resume(result)
        self._proceed()

    def _end_call(self, call: Call) -> None:
        self._call_off(call, list(call.pending))
        self.call = None

    def _call_off(self, call: Call, devices: list[str]) -> None:
        for device in devices:
            member, task = self.roster.members.get(device), call.pending[device].task
            if member is not None:
                reason = call.why_late(
                    device, online=member.online, resting=member.status.resting, now=self.now
                )
                member.receipt = Receipt(task=task.token, outcome="late", reason=reason)
            del call.pending[device]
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
        wait = None if self.call is None else self.call.pending.get(device)
        task = None if wait is None else self.shelf.tailored(wait.task, member.status.holds)
        self._send_orders(
            device,
            member.status,
            standing="member",
            task=task,
            receipt=member.receipt if task is None else None,
            twins=member.twins,
        )

    def _send_orders(self, device: str, status: Status, **content: Any) -> None:
        self._serial += 1
        orders = Orders(
            coordinator=self._claim.token,
            serial=self._serial,
            session=status.session,
            heard=status.serial,
            heartbeat=self._timing.heartbeat,
            plan=self.shelf.offer.ref,
            **content,
        )
        self._send(self._down(device), orders)

    def _send_beacon(self) -> None:
        self._send(self._topics.beacon, self._claim.beacon(), retain=True)
