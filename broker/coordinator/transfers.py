"""The coordinator's blobs: those that devices may fetch, and the answers that it is fetching from them."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pocketfed.broker.protocol.messages import DeviceTask, Status, Want, short
from pocketfed.broker.protocol.timing import Timing
from pocketfed.broker.protocol.transfer import Blob, Download, chunk_count
from pocketfed.runtime.manifest import BlobRef

MAX_BYTES = 64 * 2**20
MAX_AT_ONCE = 32  # Their windows together stay well inside Mosquitto's default queue of 1,000.
_ECHOES = 2  # The first may have overtaken a chunk inside the device.


@dataclass
class _Slot:
    download: Download
    moved_at: float
    wanted: bool = True
    serial: int = 0  # Of the newest orders, at the last request, chunk or echo.
    echoes: int = 0


class Uploads:
    """Fetches devices' answers a few at a time, so that memory and the broker's queue stay bounded.

    No timer can tell a lost chunk from a slow one, but order can: a device's echo of later orders travels
    behind its chunks. So a late device is challenged, and asked again only once its echoes have come and no
    chunk has. A part-done upload outlives its task, and resumes if the device offers the same blob again.
    """

    def __init__(self, timing: Timing, serial: Callable[[], int]) -> None:
        self.queued: dict[str, BlobRef] = {}
        self._slots: dict[str, _Slot] = {}
        self._timing, self._serial = timing, serial

    def offer(self, device: str, ref: BlobRef, now: float) -> None:
        slot = self._slots.get(device)
        if slot is not None and slot.download.ref == ref:
            if not slot.wanted:
                slot.wanted, slot.moved_at = True, now
        else:
            self._slots.pop(device, None)
            self.queued[device] = ref

    def active(self, device: str, now: float) -> Download | None:
        """The upload for which a chunk has just come."""
        slot = self._slots.get(device)
        if slot is None or not slot.wanted:
            return None
        slot.moved_at, slot.serial, slot.echoes = now, self._serial(), 0
        return slot.download

    def hear_echo(self, device: str, heard: int) -> bool:
        """Whether to challenge the device for another."""
        slot = self._slots.get(device)
        if slot is None or not slot.wanted or heard <= slot.serial:
            return False
        slot.serial, slot.echoes = self._serial(), slot.echoes + 1
        if slot.echoes >= _ECHOES:
            slot.download.start_afresh()
        return slot.echoes < _ECHOES

    def overdue(self, now: float) -> list[str]:
        return [d for d, slot in self._slots.items() if slot.wanted and slot.download.falls_overdue(now)]

    def is_fetching(self, device: str) -> bool:
        return device in self._slots

    def end(self, device: str) -> None:
        self._slots.pop(device, None)
        self.queued.pop(device, None)

    def suspend(self, device: str) -> None:
        self.queued.pop(device, None)
        if slot := self._slots.get(device):
            slot.wanted = False
            slot.download.start_afresh()

    def wants(self, now: float) -> Iterator[tuple[str, Want]]:
        """Start what there is room for, and say what to ask each device."""
        while self.queued and self._make_room(self.queued[device := next(iter(self.queued))].size, now):
            self._slots[device] = _Slot(Download(self.queued.pop(device), self._timing, now), now)
        for device, slot in self._slots.items():
            if slot.wanted and (want := slot.download.want(now)):
                slot.serial, slot.echoes = self._serial(), 0
                yield device, want

    def _make_room(self, size: int, now: float) -> bool:
        """A silent device loses its slot, but only to one that waits. Its next offer queues it again."""
        while len(self._slots) >= min(MAX_AT_ONCE, max(2, MAX_BYTES // size)):
            device, slot = min(self._slots.items(), key=lambda item: (item[1].wanted, item[1].moved_at))
            if slot.wanted and now - slot.moved_at < self._timing.absence:
                return False
            del self._slots[device]
        return True


class BlobStore:
    """The plan, the current model and the like, which devices may fetch just now."""

    def __init__(self, offer: Blob, graph: Blob) -> None:
        self.offer, self._plan = offer, (offer, graph)
        self.plan_chunks = sum(chunk_count(blob.ref.size) for blob in self._plan)
        self.release: tuple[DeviceTask, Blob] | None = None  # The model in use, which is always on offer.
        self._whole: Blob | None = None
        self._differences: dict[str, Blob] = {}
        self._index()

    def put_model(self, whole: Blob) -> None:
        self._whole, self._differences = whole, {}
        self._index()

    def put_differences(self, by_base: dict[str, Blob]) -> None:
        self._differences |= by_base
        self._index()

    def put_questions(self, blobs: list[Blob]) -> None:
        """Replaces the questions that were there before."""
        self._index(*blobs)

    def has_difference(self, base: str) -> bool:
        return base in self._differences

    def find(self, name: str) -> Blob | None:
        is_release = self.release is not None and name == short(self.release[1].ref)
        return self.release[1] if self.release and is_release else self._blobs.get(name)

    def release_for(self, status: Status) -> DeviceTask | None:
        """The task that brings a device to the release in use, unless it is there."""
        if self.release is None or status.in_use == (task := self.release[0]).model:
            return None
        return dataclasses.replace(task, blob=None) if status.holds == task.model else task

    def chunks_for(self, task: DeviceTask) -> int:
        """The most chunks that a device has to fetch for a task."""
        ref = task.blob or (self._whole and self._whole.ref)
        return chunk_count(ref.size) if ref else 0

    def tailored(self, task: DeviceTask, holds: str | None) -> DeviceTask:
        """The task with the least download that brings a device from the model it `holds` to the task's."""
        if task.model is None or task.model == holds or self._whole is None:
            return task
        if holds in self._differences:
            return dataclasses.replace(task, base=holds, blob=self._differences[holds].ref)
        return dataclasses.replace(task, blob=self._whole.ref)

    def _index(self, *extra: Blob) -> None:
        blobs = (*self._plan, *filter(None, [self._whole]), *self._differences.values(), *extra)
        self._blobs = {short(blob.ref): blob for blob in blobs}
