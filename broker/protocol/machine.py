"""What the device and the coordinator have in common: events and a clock in, messages and jobs out."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pocketfed.broker.protocol.messages import Chunk, Message, encode
from pocketfed.broker.protocol.transfer import ChunkQueue

_MAX_QUEUED = 100_000


@dataclass(frozen=True)
class Publication:
    topic: str
    payload: bytes
    retain: bool = False


@dataclass(frozen=True)
class Job:
    """`run` is called off the network thread, and then `done` on it, with the result and the time."""

    run: Callable[[], Any]
    done: Callable[[Any, float], None]


class Machine(ABC):
    """One end of the protocol. It reads no clock, socket or file; a PocketfedError from it ends it."""

    waits_for_broker = False  # Whether a broker that cannot be reached at the start is waited for.

    def __init__(self, *, subscriptions: tuple[str, ...], probes: tuple[str, ...]) -> None:
        self.subscriptions = subscriptions
        self.probes = probes  # Topics on which the transport proves access before it calls `connected`.
        self.jobs: deque[Job] = deque()
        self.notices: deque[str] = deque(maxlen=1000)
        self.is_finished = self.is_connected = False  # The transport sets the second.
        self._control: deque[Publication] = deque(maxlen=_MAX_QUEUED)
        self._chunks = ChunkQueue()

    @abstractmethod
    def connected(self, now: float) -> None:
        """The broker connection is up, for the first time or again."""

    @abstractmethod
    def receive(self, topic: str, payload: bytes, now: float) -> None: ...

    @abstractmethod
    def tick(self, now: float) -> None:
        """Time has passed while connected."""

    @abstractmethod
    def close(self, fault: BaseException | None) -> None:
        """Queue the last words, and ask any running job to stop."""

    def next_publication(self) -> Publication | None:
        """Control messages overtake chunks."""
        if self._control:
            return self._control.popleft()
        chunk = self._chunks.take()
        return None if chunk is None else self._publication_of(*chunk)

    def discard_unsent(self) -> None:
        self._control.clear()
        self._chunks.clear()

    def _publication_of(self, key: str, chunk: Chunk) -> Publication:
        """Called as a chunk leaves, with the key under which it was requested."""
        return Publication(key, encode(chunk))

    def _send(self, topic: str, message: Message, *, retain: bool = False) -> None:
        self._control.append(Publication(topic, encode(message), retain))
