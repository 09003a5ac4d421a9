"""The six messages, and their bytes.

`Status` and `Orders` each carry their sender's whole state, so any of them may be lost, repeated or
overtaken: the newest one is all that counts.
"""

import base64
import json
import math
import secrets
import struct
from dataclasses import dataclass
from typing import Annotated, Literal

from pocketfed.core.errors import PeerError
from pocketfed.core.records import (
    Count,
    Positive,
    RecordError,
    Share,
    Whole,
    at_most,
    between,
    matching,
    plain,
    read_record,
)
from pocketfed.federated.compression.levels import PublishedModel
from pocketfed.federated.secagg.formats import Step
from pocketfed.runtime.manifest import BlobRef

VERSION = 1
MAX_MESSAGE_BYTES = 60_000  # Fits every broker whose limit we know.
MAX_CONTROL_BYTES = 16_384
MAX_INLINE_BYTES = 8192
MAX_WINDOW = 10
MAX_REASON_LENGTH = 300

_MAGIC = b"PF"
_HEADER = struct.Struct(">2sBB")  # magic, version, kind
_CHUNK_HEADER = struct.Struct(">8sI")  # the blob's short name, the chunk's index
CHUNK_OVERHEAD = _HEADER.size + _CHUNK_HEADER.size
CHUNK_BYTES = MAX_MESSAGE_BYTES - CHUNK_OVERHEAD

Token = Annotated[str, matching("[0-9a-f]{16}", "16 lower-case hexadecimal digits")]
Base64 = Annotated[str, matching("([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?", "Base64")]
TaskKind = Literal["train", "evaluate", "finish", "release", Step]
Problem = Literal["data", "plan", "training"]


def new_token() -> str:
    return secrets.token_hex(8)


def short(ref: BlobRef) -> str:
    """The name that a blob goes by once both sides know its whole hash."""
    return ref.sha256[:16]


def inline(content: bytes) -> str | None:
    """Base64 for a message's `data`, or None if `content` has to be a blob."""
    return base64.b64encode(content).decode() if len(content) <= MAX_INLINE_BYTES else None


@dataclass(frozen=True, kw_only=True)
class Beacon:
    """A coordinator's retained announcement. Naming a `rival` proves to that rival that this one lives."""

    coordinator: Token
    serial: Whole
    started: Whole
    serving: bool
    rival: Token | None = None
    finished: bool = False


@dataclass(frozen=True, kw_only=True)
class DeviceTask:
    """`blob` brings the device to `model`, from `base` or nothing. A secure step's bytes may be `data`."""

    token: Token
    kind: TaskKind
    round: Count
    model: Token | None = None
    base: Token | None = None
    blob: BlobRef | None = None
    data: Base64 | None = None
    cohort: Count | None = None
    limit: Positive | None = None
    clip: Positive | None = None
    in_use: bool = False  # With `evaluate`: not `model`, but the model that the device predicts with.
    sums: bool = False  # With `evaluate`: send every metric's sums too.
    withheld: bool = False  # With `finish`: keep `model` only if there is none in use.
    threshold: Positive | None = None  # With `finish` or `release`: an anomaly detector's.


def secure_terms(task: DeviceTask, plan: BlobRef, model: PublishedModel) -> bytes:
    """What every member of a secure sum must have been told alike."""
    numbers = struct.pack("<IIdd", task.round, task.cohort or 0, task.limit or 0, task.clip or 0)
    return bytes.fromhex(plan.sha256) + model.digest + numbers


@dataclass(frozen=True, kw_only=True)
class Answer:
    """A finished task. The coordinator fetches `blob` when it has room for it."""

    blob: BlobRef | None = None
    data: Base64 | None = None
    examples: Whole = 0
    loss: float | None = None
    accuracy: Share | None = None


@dataclass(frozen=True, kw_only=True)
class Receipt:
    task: Token
    outcome: Literal["accepted", "rejected", "late"]
    reason: Annotated[str, at_most(MAX_REASON_LENGTH)] | None = None


@dataclass(frozen=True, kw_only=True)
class Status:
    """A device's state. `problem` is a fixed word, so that no local value can leave in an error."""

    session: Token
    serial: Whole
    coordinator: Token | None = None
    heard: Whole = 0
    plan: Token | None = None
    holds: Token | None = None
    task: Token | None = None
    progress: Share = 0.0
    answer: Answer | None = None
    resting: bool = False
    leaving: bool = False
    problem: Problem | None = None
    omitted_rows: Whole = 0
    omitted_files: Whole = 0
    in_use: Token | None = None
    new_data: bool = False


@dataclass(frozen=True, kw_only=True)
class Orders:
    """What the coordinator wants of one session of a device."""

    coordinator: Token
    serial: Whole
    session: Token
    heard: Whole
    standing: Literal["member", "challenged", "refused"]
    heartbeat: Annotated[float, between(0.2, 3600)]
    plan: BlobRef
    task: DeviceTask | None = None
    receipt: Receipt | None = None
    twins: Whole = 0
    forever: bool = False
    release: DeviceTask | None = None  # It goes before `task`.


@dataclass(frozen=True)
class Want:
    blob: Token
    chunks: Annotated[tuple[Whole, ...], at_most(MAX_WINDOW)]


@dataclass(frozen=True)
class Chunk:
    blob: Token
    index: int
    data: bytes | memoryview


@dataclass(frozen=True)
class Probe:
    """Sent to oneself, to learn whether the broker grants a topic."""

    nonce: Token


Message = Beacon | Status | Orders | Want | Chunk | Probe
_KINDS: dict[int, type[Message]] = {1: Beacon, 2: Status, 3: Orders, 4: Want, 5: Chunk, 6: Probe}
_CODES = {kind: code for code, kind in _KINDS.items()}


def encode(message: Message) -> bytes:
    header = _HEADER.pack(_MAGIC, VERSION, _CODES[type(message)])
    if isinstance(message, Chunk):
        return b"".join(
            (header, _CHUNK_HEADER.pack(bytes.fromhex(message.blob), message.index), message.data)
        )
    return (
        header
        + json.dumps(plain(message, skip_defaults=True), separators=(",", ":"), allow_nan=False).encode()
    )


def decode(payload: bytes) -> Message:
    """Raises PeerError and nothing else, whatever the bytes."""
    if len(payload) < _HEADER.size or not payload.startswith(_MAGIC):
        raise PeerError("not a pocketfed message")
    _, version, code = _HEADER.unpack_from(payload)
    if version != VERSION:
        raise PeerError(f"speaks protocol version {version}, not {VERSION}")
    kind = _KINDS.get(code)
    if kind is None:
        raise PeerError(f"unknown kind of message {code}")
    if kind is Chunk:
        if not CHUNK_OVERHEAD < len(payload) <= MAX_MESSAGE_BYTES:
            raise PeerError(f"a chunk of {len(payload):,} bytes")
        digest, index = _CHUNK_HEADER.unpack_from(payload, _HEADER.size)
        return Chunk(digest.hex(), index, memoryview(payload)[CHUNK_OVERHEAD:])
    if len(payload) > MAX_CONTROL_BYTES:
        raise PeerError(f"{kind.__name__} of {len(payload):,} bytes, over the limit of {MAX_CONTROL_BYTES:,}")
    try:
        return read_record(kind, json.loads(payload[_HEADER.size :].decode()), skip_unknown=True)
    except (ValueError, RecursionError):
        raise PeerError(f"{kind.__name__} that is not valid JSON") from None
    except RecordError as fault:
        raise PeerError(f"{kind.__name__} whose {fault}") from None


def rounded_loss(loss: float | None) -> float | None:
    """A loss as an answer carries it: to float32's precision, and None if it is not finite."""
    return float(f"{loss:.7g}") if loss is not None and math.isfinite(loss) else None
