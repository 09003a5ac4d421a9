"""What the protocol's exchanges cost in bytes when nothing is lost, for the simulator to count."""

import functools
from typing import NamedTuple

from pocketfed.broker.protocol.messages import (
    CHUNK_OVERHEAD,
    MAX_WINDOW,
    Answer,
    Orders,
    Receipt,
    Status,
    Task,
    Want,
    encode,
    new_token,
)
from pocketfed.broker.protocol.transfer import chunk_count
from pocketfed.models.plan.manifest import BlobRef

_TOKEN, _REF = new_token(), BlobRef.of(b"")


class Traffic(NamedTuple):
    up: int
    down: int


@functools.lru_cache(maxsize=1024)
def task_traffic(*, download: int, upload: int) -> Traffic:
    """One device's task, from the orders to the receipt. The sizes are those of its two blobs."""
    task = Task(token=_TOKEN, kind="train", round=10, blob=BlobRef(_REF.sha256, download))
    answer = Answer(blob=BlobRef(_REF.sha256, upload) if upload else None, examples=100, loss=1 / 3)
    receipt = Receipt(task=_TOKEN, outcome="accepted")
    statuses = _status(task=_TOKEN) + _status(task=_TOKEN, progress=1.0, answer=answer)
    orders = (2 + bool(upload)) * _orders(task=task, receipt=receipt) + bool(upload) * _orders(
        receipt=receipt
    )
    if not upload:
        orders += _orders(receipt=receipt)
    return Traffic(statuses + _wants(download) + _chunks(upload), orders + _chunks(download) + _wants(upload))


def join_traffic(*, manifest: int, graph: int) -> Traffic:
    """One device's handshake, and its download of the plan."""
    first_status = len(encode(Status(session=_TOKEN, serial=1)))
    up = first_status + 2 * _status() + _wants(manifest) + _wants(graph)
    return Traffic(up, 3 * _orders() + _chunks(manifest) + _chunks(graph))


def _chunks(size: int) -> int:
    return size + CHUNK_OVERHEAD * chunk_count(size)


def _wants(size: int) -> int:
    """A window starts at two chunks and is refilled when half empty."""
    chunks = chunk_count(size)
    wants = min(chunks, 1 + max(0, min(chunks, 9) - 1) // 3 + max(0, chunks - 5) * 2 // MAX_WINDOW)
    return wants * len(encode(Want(_REF.sha256, ()))) + 2 * chunks


def _status(**state: object) -> int:
    fields = {"session": _TOKEN, "serial": 10, "coordinator": _TOKEN, "heard": 1000, "plan": _REF.sha256}
    return len(encode(Status(**fields | state)))  # type: ignore[arg-type]


def _orders(**state: object) -> int:
    fields = {"coordinator": _TOKEN, "serial": 1000, "session": _TOKEN, "heard": 10, "standing": "member"}
    return len(encode(Orders(**fields | state, heartbeat=10.0, plan=_REF)))  # type: ignore[arg-type]
