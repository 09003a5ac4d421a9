"""What the protocol's exchanges cost in bytes when nothing is lost, for the simulator to count."""

import dataclasses
import functools
from typing import Any, NamedTuple

from pocketfed.broker.protocol.messages import (
    CHUNK_OVERHEAD,
    MAX_WINDOW,
    Answer,
    DeviceTask,
    Orders,
    Receipt,
    Status,
    Want,
    encode,
    inline,
    new_token,
)
from pocketfed.broker.protocol.scores import encode_score
from pocketfed.broker.protocol.transfer import chunk_count
from pocketfed.federated.metrics.score import Score
from pocketfed.federated.secagg import formats
from pocketfed.runtime.manifest import BlobRef

# Stand-ins of the usual length.
_TOKEN, _REF = new_token(), BlobRef(BlobRef.of(b"").sha256, 10_000)
_TASK = DeviceTask(token=_TOKEN, kind="train", round=10)
_RECEIPT = Receipt(task=_TOKEN, outcome="accepted")
_STATUS = Status(session=_TOKEN, serial=10, coordinator=_TOKEN, heard=1000, plan=_TOKEN)
_ORDERS = Orders(
    coordinator=_TOKEN, serial=1000, session=_TOKEN, heard=10, standing="member", heartbeat=10.0, plan=_REF
)


class Traffic(NamedTuple):
    up: int
    down: int


def joining(offer: int, graph: int) -> Traffic:
    """One device's handshake, and its download of the plan."""
    up = len(encode(Status(session=_TOKEN, serial=1))) + _status(plan=None) + _status()
    return Traffic(up + _wants(offer) + _wants(graph), 3 * _orders() + _chunks(offer) + _chunks(graph))


def training(*, download: int, upload: int) -> Traffic:
    """From the orders to the receipt, given both blobs' sizes. With no upload, the device drops out."""
    answer = Answer(blob=_REF, examples=100, loss=0.123456)
    return _task(_from_model(download), download, answer if upload else None, upload)


def scoring(*, download: int, score: Score | None) -> Traffic:
    """With no `score`, the device has no validation rows."""
    answer, content = (Answer(), b"") if score is None else encode_score(score)
    data = inline(content) if content else None
    upload = 0 if data else len(content)
    answer = dataclasses.replace(answer, data=data, blob=_REF if upload else None)
    return _task(_from_model(download), download, answer, upload)


def finishing(*, download: int) -> Traffic:
    up, down = _task(_from_model(download), download, Answer())
    return Traffic(up + _status(holds=_TOKEN, task=_TOKEN, progress=1.0, answer=Answer(), leaving=True), down)


def secure_training(*, download: int, members: int, words: int) -> Traffic:
    keys = Answer(data=inline(bytes(formats.KEYS_BYTES)))
    parts = _task(_from_model(download), download, keys), _secure_steps(members, words)
    return Traffic(*map(sum, zip(*parts, strict=True)))


@functools.cache
def _secure_steps(members: int, words: int) -> Traffic:
    group, peers, parts = -(-members // 8), members - 1, []
    for question, answer in (
        (formats.ROSTER_HEADER_BYTES + members * formats.ENTRY_BYTES, peers * formats.SEALED_BYTES),
        (group + peers * formats.SEALED_BYTES, 4 * words),
        (group, peers * formats.TAG_BYTES),
        (group + peers * formats.TAG_BYTES, members * formats.SHARE_BYTES + formats.TAG_BYTES),
    ):
        asked, said = inline(bytes(question)), inline(bytes(answer))
        task = dataclasses.replace(_TASK, data=asked, blob=None if asked else _REF)
        reply = Answer(data=said, blob=None if said else _REF)
        parts.append(_task(task, 0 if asked else question, reply, 0 if said else answer))
    return Traffic(*map(sum, zip(*parts, strict=True)))


def _from_model(download: int) -> DeviceTask:
    return dataclasses.replace(_TASK, model=_TOKEN, blob=_REF if download else None)


def _task(task: DeviceTask, download: int, answer: Answer | None, upload: int = 0) -> Traffic:
    up, down = _control(task, answer)
    return Traffic(up + _wants(download) + _chunks(upload), down + _chunks(download) + _wants(upload))


@functools.lru_cache(64)
def _control(task: DeviceTask, answer: Answer | None) -> Traffic:
    up = 0 if answer is None else _status(holds=_TOKEN, task=_TOKEN, progress=1.0, answer=answer)
    return Traffic(up, _orders(task=task) + _orders(receipt=_RECEIPT))


def _chunks(size: int) -> int:
    return size + CHUNK_OVERHEAD * chunk_count(size)


def _wants(size: int) -> int:
    """The window opens over the first few requests, and is then refilled by halves."""
    chunks = chunk_count(size)
    wants = min(max(chunks - 1, chunks > 0), 3 + chunks * 2 // MAX_WINDOW)
    return wants * _EMPTY_WANT + 2 * chunks


def _status(**state: Any) -> int:
    return len(encode(dataclasses.replace(_STATUS, **state)))


def _orders(**state: Any) -> int:
    return len(encode(dataclasses.replace(_ORDERS, **state)))


_EMPTY_WANT = len(encode(Want(_TOKEN, ())))
