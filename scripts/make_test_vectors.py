"""Write docs/test-vectors.json, for people who implement the protocol in another language.

Usage: python scripts/make_test_vectors.py
"""

import base64
import itertools
import json
from pathlib import Path
from unittest import mock

import numpy as np

from pocketfed.broker.protocol import messages
from pocketfed.broker.protocol.messages import (
    Answer,
    Beacon,
    DeviceTask,
    Orders,
    Probe,
    Receipt,
    Status,
    Want,
)
from pocketfed.broker.protocol.topics import Topics
from pocketfed.broker.protocol.transfer import Blob
from pocketfed.core.randomness import draws, local_epochs, stream_key
from pocketfed.core.records import plain
from pocketfed.federated.compression.codec import decode_vector, encode_exact, encode_rounded
from pocketfed.federated.compression.levels import PublishedModel
from pocketfed.federated.secagg.client import SecAggClient
from pocketfed.federated.secagg.formats import STEPS, FixedPoint
from pocketfed.federated.secagg.server import SecAggServer
from pocketfed.runtime.local_update import LocalUpdate
from pocketfed.runtime.model_spec import ModelSpec, TensorSpec

SIZES = 300, 3, 2
SPEC = ModelSpec(
    tensors=tuple(TensorSpec(str(size), (size,), "trainable") for size in SIZES),
    task="regression",
    input_shape=(1,),
    label_shape=(),
)
COORDINATOR, SESSION, TASK = "c0" * 8, "5e" * 8, "7a" * 8
BLOB = Blob.of(b"pocketfed")


def message_vectors() -> list[dict]:
    task = DeviceTask(token=TASK, kind="train", round=3, model="ab" * 8, blob=BLOB.ref)
    state = {"session": SESSION, "serial": 9, "coordinator": COORDINATOR, "heard": 41}
    orders = {"coordinator": COORDINATOR, "serial": 42, "session": SESSION, "heard": 9, "heartbeat": 10.0}
    examples = [
        Beacon(coordinator=COORDINATOR, serial=2, started=1_700_000_000_000, serving=True),
        Status(session=SESSION, serial=1),
        Status(**state, task=TASK, progress=1.0, answer=Answer(blob=BLOB.ref, examples=600, loss=0.25)),
        Orders(**orders, standing="member", plan=BLOB.ref, task=task),
        Orders(**orders, standing="member", plan=BLOB.ref, receipt=Receipt(task=TASK, outcome="accepted")),
        Want(messages.short(BLOB.ref), (0, 1)),
        Probe("01" * 8),
    ]
    chunk = {"blob": messages.short(BLOB.ref), "index": 0, "data": BLOB.content.hex()}
    return [
        *({"kind": type(m).__name__, "fields": plain(m), "hex": messages.encode(m).hex()} for m in examples),
        {"kind": "Chunk", "fields": chunk, "hex": messages.encode(BLOB.chunk(0)).hex()},
    ]


def payload_vectors() -> list[dict]:
    dense = np.float32(np.arange(SPEC.size) % 7 - 3) / 4
    dense[5] = 100
    sparse = np.zeros(SPEC.size, np.float32)
    sparse[[0, 290, 301, 304]] = 0.5, -1.5, 0.25, 0.1
    steps, vectors = np.float32([0.5, 0.25, 0]), []
    for name, vector, base in (
        ("float32", dense, None),
        ("dense", dense, None),
        ("sparse", sparse, None),
        ("against a base", dense + sparse, dense),
    ):
        payload = (
            encode_exact(vector) if name == "float32" else encode_rounded(vector, SPEC, steps, np.rint, base)
        )
        values = decode_vector(payload, SPEC, base)
        vectors.append(
            {"name": name, "tensor_sizes": SIZES, "base": None if base is None else base.tolist()}
            | {"hex": payload.hex(), "values": values.tolist(), "model_id": PublishedModel.of(values).id}
        )
    return vectors


def stream_vectors() -> dict:
    (epoch,) = local_epochs(seed=7, round_number=3, client="küche", examples=10, epochs=1)
    name = "order/7/3/küche/0"
    key, first = f"{stream_key(name):016x}", [f"{draw:016x}" for draw in draws(3, name)]
    return {
        "name": name,
        "key": key,
        "draws": first,
        "order": epoch.order.tolist(),
        "dropout": {"name": "dropout/7/3/küche/0", "seed": epoch.seed},
    }


def secure_sum_vectors() -> dict:
    """Three members, of which the last drops out before `mask`."""
    model, coding = PublishedModel.of(np.float32([1, 2])), FixedPoint(limit=8.0, cohort=3)
    task = DeviceTask(token=TASK, kind="train", round=3, cohort=coding.cohort, limit=coding.limit)
    terms, counter, members, record = messages.secure_terms(task, BLOB.ref, model), itertools.count(), {}, {}

    def drawing(name: str):
        def draw(bound: int) -> int:
            number = stream_key("vector", next(counter)) ** 4 % bound
            record[name]["random"].append(f"{number:064x}")
            return number

        return mock.patch("secrets.randbelow", draw)

    for at, name in enumerate("abc"):
        update = LocalUpdate(np.float32([0.25 * at, -0.5]), 1 + at, 1.5)
        words = coding.weighted(update)
        record[name] = {"update": update.delta.tolist(), "examples": update.examples, "loss": update.loss}
        record[name] |= {"words": words.tolist(), "random": []}
        with drawing(name):
            members[name] = SecAggClient(words, terms=terms, least=0)
        record[name]["train"] = {"answer": base64.b64encode(members[name].public_keys).decode()}
    greetings = {name: member.public_keys for name, member in members.items()}
    with mock.patch("secrets.randbelow", lambda bound: 2**200 + 9):
        collector = SecAggServer(greetings, terms=terms, threshold=2, size=len(words))
    for step in STEPS:
        for name, question in collector.questions(step).items():
            if name != "c" or step == "share":
                with drawing(name):
                    collector.take(step, name, answer := members[name].answer(step, question))
                record[name][step] = {"task": messages.inline(question), "answer": messages.inline(answer)}
    return {
        "note": "random: the sealing key, the mask key, the seed; then the slope of the seed's line, "
        "and of the mask key's",
        "task": plain(task, skip_defaults=True),
        "offer_sha256": BLOB.ref.sha256,
        "model": model.weights.tolist(),
        "members": list(record.values()),
        "sum": collector.total().tolist(),
    }


def all_vectors() -> dict:
    return {
        "topics": [{"fleet": "lab 1", "id": "küche/#2", "up": Topics("lab 1").up("küche/#2")}],
        "messages": message_vectors(),
        "payloads": payload_vectors(),
        "stream": stream_vectors(),
        "secure_sum": secure_sum_vectors(),
    }


if __name__ == "__main__":
    sections = (f" {json.dumps(name)}: {json.dumps(part)}" for name, part in all_vectors().items())
    (Path(__file__).parents[1] / "docs" / "test-vectors.json").write_text(
        "{\n" + ",\n".join(sections) + "\n}\n"
    )
