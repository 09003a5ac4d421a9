"""A device's answer to `evaluate`, and its bytes.

The answer has the count, loss and accuracy, which is all that a device of an earlier release sends. Its
content is JSON, compressed by zlib. For each sum, that gives the values that are not zero, over all the
parts of the rows laid end to end, and the steps from each one's position to the next.
"""

import json
import math
import zlib

import numpy as np

from pocketfed.broker.protocol.messages import MAX_INLINE_BYTES, Answer, rounded_loss
from pocketfed.core.arrays import Array, is_float32
from pocketfed.core.errors import PeerError
from pocketfed.federated.metrics import MetricSet
from pocketfed.federated.metrics.base import Sums
from pocketfed.federated.metrics.score import Score

_BYTES_A_VALUE = 30  # With its step, as text.


def encode_score(score: Score) -> tuple[Answer, bytes]:
    """An answer to `evaluate`, and its content."""
    answer = Answer(examples=score.count, loss=rounded_loss(score.loss), accuracy=score.accuracy)
    if answer.loss is None or not score.parts:
        return answer, b""
    sums = {name: _sparse(np.concatenate([part[name] for part in score.parts])) for name in score.sums}
    return answer, zlib.compress(json.dumps(sums, separators=(",", ":")).encode())


def decode_score(answer: Answer, content: bytes, metrics: MetricSet) -> Score:
    """The inverse of `encode_score`. Sums of a metric that this release does not know are left out."""
    if answer.loss is None or not is_float32(answer.loss):
        raise PeerError("not finite: its loss is NaN or infinity")
    if (answer.accuracy is not None) != ("correct" in metrics.sizes):
        raise PeerError("malformed: its accuracy does not suit the task")
    means = {"count": 1.0, "loss": answer.loss, "correct": answer.accuracy}
    stated = {name: np.array([mean * answer.examples]) for name, mean in means.items() if mean is not None}
    if not content:
        return Score(metrics, stated)
    score = Score.of_parts(metrics, _parts(content, metrics))
    agrees = all(
        name in score.sums and math.isclose(score.sums[name].item(), value.item(), rel_tol=1e-6, abs_tol=1e-9)
        for name, value in stated.items()
    )
    if not (agrees and all(m.is_possible(part) for part in score.parts for m in metrics.having(part))):
        raise PeerError("malformed: its sums are impossible, or disagree with its count")
    return score


def most_score_bytes(metrics: MetricSet) -> int:
    return MAX_INLINE_BYTES + _BYTES_A_VALUE * metrics.parts * sum(metrics.sizes.values())


def _parts(content: bytes, metrics: MetricSet) -> list[Sums]:
    try:
        sent = json.loads(zlib.decompressobj().decompress(content, most_score_bytes(metrics)))
        sums = {
            name: _dense(*sent[name], size=metrics.parts * size).reshape(metrics.parts, size)
            for name, size in metrics.sizes.items()
            if name in sent
        }
    except (zlib.error, ValueError, TypeError, IndexError, OverflowError, RecursionError):
        raise PeerError("malformed: its sums do not suit the plan's metrics") from None
    if not all((np.abs(values) < 1e100).all() for values in sums.values()):
        raise PeerError("not finite: its sums hold NaN or infinity")
    return [{name: values[at] for name, values in sums.items()} for at in range(metrics.parts)]


def _sparse(dense: Array) -> tuple[list[int], list[float]]:
    positions = np.flatnonzero(dense != 0)
    values = dense[positions]
    are_whole = ((values == np.rint(values)) & (np.abs(values) < 2**53)).all()
    rounded = values.astype(np.int64).tolist() if are_whole else [float(f"{value:.12g}") for value in values]
    return np.diff(positions, prepend=-1).tolist(), rounded


def _dense(steps: list[int], values: list[float], *, size: int) -> Array:
    if len(steps) != len(values) or not all(type(step) is int and 0 < step <= size for step in steps):
        raise ValueError
    dense = np.zeros(size)
    dense[np.cumsum(steps, dtype=np.intp) - 1] = values
    return dense
