"""The device's end of the protocol."""

import base64
import contextlib
import math
import random

from pocketfed.broker.protocol import messages
from pocketfed.broker.protocol.machine import Job, Machine
from pocketfed.broker.protocol.messages import Beacon, Chunk, DeviceTask, Orders, Status, Want
from pocketfed.broker.protocol.timing import BackoffTimer, Timing
from pocketfed.broker.protocol.topics import Topics
from pocketfed.broker.protocol.transfer import Blob, Download
from pocketfed.core.errors import PeerError, PocketfedError
from pocketfed.edge_client.assignment import (
    FETCH_SHARE,
    Abandoned,
    Assignment,
    DeviceError,
    TaskResult,
    Worker,
)
from pocketfed.runtime.manifest import BlobRef

_UNANSWERED_SECONDS = 60.0  # A busy coordinator's beacons go out while our status waits behind uploads.
_QUIET_SECONDS = 3.0
_NO_COORDINATOR = "none is serving the fleet {!r} on this broker; `pocketfed serve` starts one"
_RUN_FINISHED = (
    "the last run of the fleet {!r} has finished. To get its model, leave this device running "
    "and repeat that run's `pocketfed serve` command"
)


class Device(Machine):
    """With `forever`, it stays through the end of runs, and waits for a broker that is not up yet."""

    def __init__(self, worker: Worker, *, topics: Topics, device: str, forever: bool = False) -> None:
        self._is_forever = self.waits_for_broker = forever
        self._up, self._down = topics.up(device), topics.down(device)
        super().__init__(subscriptions=(self._down, topics.beacon), probes=(self._up,))
        self._worker, self._id, self._topics = worker, device, topics
        self._session = messages.new_token()
        self._serial = 0
        self._timing = Timing()
        self._latest: Orders | None = None  # The newest orders, whatever their standing.
        self._orders: Orders | None = None  # The newest that were given to us as a member.
        self._first_beacon: tuple[Beacon, float] | None = None
        self._plan: BlobRef | None = None
        self._is_loading = False
        self._fetching_for: BlobRef | None = None  # The plan of which a part is being downloaded.
        self._download: Download | None = None
        self._assignment: Assignment | None = None
        self._is_resting = not worker.may_train()
        self._retry_timer: BackoffTimer | None = None  # Set while a status is owed a reply.
        self._next_heartbeat = self._heard_at = self._check_data_at = 0.0
        self._has_run_finished = False
        self._waiting_because: str | None = None

    def connected(self, now: float) -> None:
        self._first_beacon, self._heard_at = None, now
        self._report(now)
        if self._download is not None:
            self._download.start_afresh()

    def tick(self, now: float) -> None:
        is_unfit = self._worker.health.is_unfit
        if self._plan and (is_unfit or self._is_run_forever()) and now >= self._check_data_at:
            self._check_data_at = math.inf
            self.jobs.append(Job(self._worker.check_data, self._on_data_checked))
        if self._is_resting == (self._worker.may_train() and not is_unfit):
            self._is_resting = not self._is_resting
            resting = "resting until its data fits" if is_unfit else "resting until training is allowed"
            self.notices.append(resting if self._is_resting else "training is allowed")
            if self._assignment is not None and self._is_barred(self._assignment.task):
                self._abandon()
            self._report(now)
        if now >= self._next_heartbeat or (self._retry_timer is not None and self._retry_timer.is_due(now)):
            self._report(now, retry_timer=self._retry_timer)
        if self._download is not None and self._is_fetching() and self._download.falls_overdue(now):
            self._download.forget_requests()  # The coordinator knows which are still on their way.
        self._ask_for_chunks(now)
        self._explain_silence(now)

    def receive(self, topic: str, payload: bytes, now: float) -> None:
        self._heard_at = now
        try:
            message = messages.decode(payload)
            if topic == self._topics.beacon and isinstance(message, Beacon):
                self._on_beacon(message, now)
            elif topic == self._down and isinstance(message, Orders):
                self._on_orders(message, now)
            elif topic == self._down and isinstance(message, Chunk):
                self._on_chunk(message, now)
            elif topic == self._down and isinstance(message, Want):
                self._on_want(message)
        except PeerError as fault:
            if payload:  # An empty one is a coordinator withdrawing its beacon.
                self.notices.append(f"ignored a message from the coordinator: {fault}")

    def close(self, fault: BaseException | None) -> None:
        if fault is not None:
            self._abandon()
        self._send_status(leaving=True, problem=fault.problem if isinstance(fault, DeviceError) else None)

    def _is_run_forever(self) -> bool:
        return self._orders is not None and self._orders.forever

    def _on_data_checked(self, _: None, now: float) -> None:
        self._check_data_at = now + self._timing.heartbeat

    def _explain_silence(self, now: float) -> None:
        is_expected = self._latest is None or self._has_run_finished
        if now - self._heard_at > (_QUIET_SECONDS if is_expected else self._timing.absence):
            has_missed_it = self._has_run_finished and not (self._is_forever and self._latest)
            cause = _RUN_FINISHED if has_missed_it else _NO_COORDINATOR
            if cause != self._waiting_because:
                self._waiting_because = cause
                self.notices.append(f"waiting for a coordinator: {cause.format(self._topics.fleet)}")

    def _on_beacon(self, beacon: Beacon, now: float) -> None:
        self._has_run_finished = beacon.finished
        if not beacon.serving or (
            self._latest is not None and self._latest.coordinator == beacon.coordinator
        ):
            return
        if self._first_beacon is None or self._first_beacon[0].coordinator != beacon.coordinator:
            self._first_beacon = beacon, now
        elif self._latest is None and now - self._first_beacon[1] > _UNANSWERED_SECONDS:
            raise PocketfedError(
                f"no reply from the coordinator arrives on {self._down}; check the broker's ACL"
            )
        self._report(now)

    def _on_orders(self, orders: Orders, now: float) -> None:
        latest = self._latest
        if orders.session != self._session or orders.heard > self._serial:
            return
        if latest is not None and (orders.heard, orders.serial) <= (latest.heard, latest.serial):
            return
        self._latest, self._timing, self._waiting_because = orders, Timing(orders.heartbeat), None
        if orders.standing == "refused":
            raise PocketfedError(
                f"another device is already using the id {self._id!r}; give this one its own"
            )
        if orders.standing == "challenged":
            self._report(now)
            if self._download is not None and self._download.is_overdue:  # This overtook no chunk.
                self._download.start_afresh()
            return
        if orders.heard == self._serial:
            self._retry_timer = None
        self._remark_on(orders)
        self._orders = orders
        if self._assignment is not None:
            if self._plan != orders.plan or not self._assignment.is_for(orders.release or orders.task):
                self._abandon()
            elif not self._assignment.is_reported:  # A quick task needs no word before its answer.
                self._report(now)
        self._follow_orders(now)

    def _abandon(self) -> None:
        if self._assignment is not None:
            self._assignment.is_abandoned = True
        self._assignment = None
        self._chunks.clear()

    def _is_barred(self, task: DeviceTask) -> bool:
        return self._is_resting and task.kind not in ("finish", "release")

    def _remark_on(self, orders: Orders) -> None:
        before, receipt, assignment = self._orders, orders.receipt, self._assignment
        if before is None or before.coordinator != orders.coordinator:
            self.notices.append(f"joined the fleet as {self._id}")
        elif orders.twins > before.twins:
            self.notices.append(f"another device tried to use the id {self._id!r}, and was turned away")
        if receipt is not None and assignment is not None and receipt.task == assignment.task.token:
            reason = f": {receipt.reason!a}" if receipt.reason else ""
            if assignment.task.kind == "train" or reason:
                self.notices.append(f"round {assignment.task.round}: {receipt.outcome}{reason}")

    def _follow_orders(self, now: float) -> None:
        """Take the next step towards what the newest orders ask."""
        orders = self._orders
        if orders is None or self._is_loading:
            return
        if self._plan != orders.plan:
            self._plan = None
            if self._download is None or self._fetching_for != orders.plan:
                self._load_plan(orders.plan, None)
        elif (
            (task := orders.release or orders.task) and self._assignment is None and not self._is_barred(task)
        ):
            self._assignment = Assignment(task)
            if task.blob is None:
                self._perform(self._assignment, base64.b64decode(task.data or ""))
            else:
                self._fetch(task.blob, now)

    def _load_plan(self, offer: BlobRef, fetched: Blob | None) -> None:
        def done(missing: BlobRef | None, now: float) -> None:
            self._is_loading = False
            if missing is None:
                self._plan, self._fetching_for = offer, None
                self._is_resting |= self._worker.health.is_unfit  # So that it is never taken to be ready.
                self._report(now)
                self._follow_orders(now)
            else:
                self._fetching_for = offer
                self._fetch(missing, now)

        # A device that stays can still take releases, and its data may fit later.
        self._is_loading, needs_data = True, not (self._is_forever or self._is_run_forever())
        self.jobs.append(Job(lambda: self._worker.load_plan(offer, fetched, needs_data=needs_data), done))

    def _fetch(self, ref: BlobRef, now: float) -> None:
        if self._download is None or self._download.ref != ref:  # Else it resumes.
            try:
                self._download = Download(ref, self._timing, now)
            except PeerError as fault:
                raise DeviceError("plan", f"cannot follow the coordinator: {fault}") from None
        self._ask_for_chunks(now)

    def _is_fetching(self) -> bool:
        assignment = self._assignment
        if self._is_loading:
            return False
        return self._plan is None or (assignment is not None and not assignment.is_started)

    def _ask_for_chunks(self, now: float) -> None:
        if self._download is not None and self._is_fetching() and (want := self._download.want(now)):
            self._send(self._up, want)

    def _on_chunk(self, chunk: Chunk, now: float) -> None:
        download, assignment = self._download, self._assignment
        if download is None or self._orders is None or not self._is_fetching():
            return
        download.receive(chunk, now)
        if assignment is not None:
            assignment.progress = FETCH_SHARE * download.progress
        if not download.is_complete:
            self._ask_for_chunks(now)
            return
        self._download = Download(download.ref, self._timing, now)  # Starts over if the hash is wrong.
        blob = download.assemble()
        self._download = None
        if assignment is None:
            self._load_plan(self._orders.plan, blob)
        else:
            self._perform(assignment, blob.content)

    def _perform(self, assignment: Assignment, content: bytes) -> None:
        def run() -> TaskResult | None:
            with contextlib.suppress(Abandoned):
                assignment.report(0.0)
                return self._worker.perform(assignment, content)
            return None

        def done(result: TaskResult | None, now: float) -> None:
            if assignment is not self._assignment:
                return
            if result is None:  # Told what we really hold, the coordinator will send a blob that fits.
                self._abandon()
            else:
                assignment.result, assignment.progress = result, 1.0
                self.is_finished = assignment.task.kind == "finish" and not self._is_forever
            self._report(now)

        assignment.is_started = True
        self.jobs.append(Job(run, done))

    def _on_want(self, want: Want) -> None:
        assignment = self._assignment
        blob = assignment and assignment.result and assignment.result.blob
        if assignment and blob and messages.short(blob.ref) == want.blob:
            self._retry_timer, assignment.is_uploading = None, True  # It shows that our answer was heard.
            self._chunks.request(self._up, blob, want)

    def _report(self, now: float, retry_timer: BackoffTimer | None = None) -> None:
        """Send a status, and keep sending one until the coordinator has replied to the newest."""
        timing, assignment = self._timing, self._assignment
        self._retry_timer = retry_timer or BackoffTimer(now, first=timing.retry, longest=timing.heartbeat)
        if (self._download and self._is_fetching()) or (assignment and assignment.is_uploading):
            self._retry_timer = None  # Replies queue behind chunks, and repeats would only add to the queue.
        self._next_heartbeat = now + timing.heartbeat * random.uniform(0.8, 1)
        self._send_status()

    def _send_status(self, *, leaving: bool = False, problem: messages.Problem | None = None) -> None:
        self._serial += 1
        latest, assignment, health = self._latest, self._assignment, self._worker.health
        if assignment is not None:
            assignment.is_reported = True
        status = Status(
            session=self._session,
            serial=self._serial,
            coordinator=None if latest is None else latest.coordinator,
            heard=0 if latest is None else latest.serial,
            plan=None if self._plan is None else messages.short(self._plan),
            holds=self._worker.holds(),
            task=None if assignment is None else assignment.task.token,
            progress=0.0 if assignment is None else round(assignment.progress, 6),
            answer=None if assignment is None or assignment.result is None else assignment.result.answer,
            resting=self._is_resting,
            leaving=leaving,
            problem=problem or ("data" if health.is_unfit else None),
            omitted_rows=health.omitted_rows,
            omitted_files=health.omitted_files,
            in_use=self._worker.in_use(),
            new_data=health.is_new and self._is_run_forever(),
        )
        self._send(self._up, status)
