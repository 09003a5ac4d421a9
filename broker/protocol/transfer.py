"""Moving blobs in chunks, in either direction.

The receiver asks for every chunk. That one rule paces the sender, repairs losses and resumes after a
cut, none of which MQTT's acknowledgements do: brokers drop messages that they have acknowledged.
"""

import heapq
from collections import deque
from dataclasses import dataclass

from pocketfed.broker.protocol.messages import CHUNK_BYTES, MAX_WINDOW, Chunk, Want, short
from pocketfed.broker.protocol.timing import BackoffTimer, Timing
from pocketfed.core.errors import PeerError
from pocketfed.runtime.manifest import BlobRef

MAX_BLOB_BYTES = 2**30
_LEAST_WINDOW = 2
_QUEUE_SECONDS = 1.0  # Ask for about what arrives in this time, so heartbeats never wait long behind chunks.


def chunk_count(size: int) -> int:
    return -(-size // CHUNK_BYTES)


@dataclass(frozen=True, eq=False)
class Blob:
    ref: BlobRef
    content: bytes

    @classmethod
    def of(cls, content: bytes) -> "Blob":
        return cls(BlobRef.of(content), content)

    def chunk(self, index: int) -> Chunk:
        start = index * CHUNK_BYTES
        return Chunk(short(self.ref), index, memoryview(self.content)[start : start + CHUNK_BYTES])


class Download:
    """The receiving end. Memory grows with what has arrived, never with what was promised."""

    def __init__(self, ref: BlobRef, timing: Timing, now: float) -> None:
        if not 0 < ref.size <= MAX_BLOB_BYTES:
            raise PeerError(f"a blob of {ref.size:,} bytes is empty or over the limit of {MAX_BLOB_BYTES:,}")
        self.ref = ref
        self._timing = timing
        self._count = chunk_count(ref.size)
        self._held: dict[int, bytes | memoryview] = {}
        self._asked: set[int] = set()
        self._again: list[int] = []  # A heap of chunks that were asked for in vain.
        self._unasked = 0
        self._arrivals: deque[float] = deque(maxlen=MAX_WINDOW)
        self._pace = 0.0
        self._expect(now)

    @property
    def progress(self) -> float:
        return len(self._held) / self._count

    @property
    def is_complete(self) -> bool:
        return len(self._held) == self._count

    def want(self, now: float) -> Want | None:
        """What to ask for now. TaskGroup it after each chunk, and as time passes."""
        if not self._asked and not self.is_overdue:
            self._expect(now)
        recent = sum(now - arrival < _QUEUE_SECONDS for arrival in self._arrivals)
        window = min(MAX_WINDOW, _LEAST_WINDOW + recent)
        if len(self._asked) > window // 2:
            return None
        wanted: list[int] = []
        while len(self._asked) < window and (index := self._next_missing()) is not None:
            self._asked.add(index)
            wanted.append(index)
        return Want(short(self.ref), tuple(wanted)) if wanted else None

    def falls_overdue(self, now: float) -> bool:
        """True at growing intervals while no chunk comes. They may be lost, or the link may be slow."""
        rings = bool(self._asked) and self._policy.is_due(now)
        self.is_overdue |= rings
        return rings

    def start_afresh(self) -> None:
        """What was asked for is known not to be on its way."""
        self.is_overdue = False
        self.forget_requests()

    def forget_requests(self) -> None:
        while self._asked:
            heapq.heappush(self._again, self._asked.pop())

    def receive(self, chunk: Chunk, now: float) -> None:
        if chunk.blob != short(self.ref):
            return
        if len(chunk.data) != min(CHUNK_BYTES, self.ref.size - chunk.index * CHUNK_BYTES):
            raise PeerError(f"chunk {chunk.index} has a length that does not fit its blob")
        # A duplicate counts too: it shows a link that is slow rather than dead.
        self._pace = max(now - self._expected_since, 0.8 * self._pace)
        self._expect(now)
        if chunk.index not in self._held:
            self._held[chunk.index] = chunk.data
            self._asked.discard(chunk.index)
            self._arrivals.append(now)

    def assemble(self) -> Blob:
        blob = Blob.of(b"".join(self._held.pop(index) for index in range(self._count)))
        if blob.ref != self.ref:
            raise PeerError("its content does not match its hash")
        return blob

    def _expect(self, now: float) -> None:
        self._expected_since, self.is_overdue = now, False
        first = min(max(self._timing.retry, 2 * self._pace), self._timing.absence)
        self._policy = BackoffTimer(now, first=first, longest=self._timing.heartbeat)

    def _next_missing(self) -> int | None:
        while self._again or self._unasked < self._count:
            if self._again:
                index = heapq.heappop(self._again)
            else:
                index, self._unasked = self._unasked, self._unasked + 1
            if index not in self._held:
                return index
        return None


class ChunkQueue:
    """The sending end: the chunks that each receiver has asked for, sent in turn as the link has room."""

    def __init__(self) -> None:
        self._wanted: dict[str, tuple[Blob, list[int]]] = {}

    def request(self, receiver: str, blob: Blob, want: Want) -> None:
        earlier, waiting = self._wanted.get(receiver, (blob, []))
        asked = [*(waiting if earlier is blob else ()), *want.chunks]
        count = chunk_count(blob.ref.size)
        if indexes := [index for index in dict.fromkeys(asked) if index < count]:
            self._wanted[receiver] = blob, indexes[-MAX_WINDOW:]

    def take(self) -> tuple[str, Chunk] | None:
        receiver = next(iter(self._wanted), None)
        if receiver is None:
            return None
        blob, indexes = self._wanted.pop(receiver)
        if len(indexes) > 1:
            self._wanted[receiver] = blob, indexes[1:]
        return receiver, blob.chunk(indexes[0])

    def clear(self) -> None:
        self._wanted.clear()
