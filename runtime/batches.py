"""Laying a client's epochs out as the fixed-size steps that the `train` signature takes."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.core.randomness import Epoch
from pocketfed.core.settings import BatchSize


class Steps(NamedTuple):
    """Consecutive steps, one along the first axis of each field. A step is a batch, or a part of one."""

    rows: Array  # The example in each row. Spare rows repeat a real one, so that they compute nothing odd.
    mask: Array  # 1 in rows that count, 0 in spare ones.
    labels: Array  # How many the step's whole batch has.
    seed: Array  # The epoch's seed, the batch's number, and the step's first row within the batch.
    batch_examples: Array
    ends_batch: Array


def calls(
    epochs: Iterable[Epoch], labels: Array, *, batch_size: BatchSize, steps: int, rows: int
) -> Iterator[Steps]:
    """Exactly `steps` steps at a time. Calls run on across epochs, and the last is filled with idle steps."""
    waiting: Steps | None = None
    for epoch in epochs:
        if len(epoch.order) == 0:
            continue
        ready = _epoch_steps(epoch, labels, batch_size, rows)
        if waiting is not None:
            ready = Steps(*map(np.concatenate, zip(waiting, ready, strict=True)))
        whole = len(ready.rows) // steps * steps
        for start in range(0, whole, steps):
            yield Steps(*(field[start : start + steps] for field in ready))
        waiting = Steps(*(field[whole:] for field in ready))
    if waiting is not None and (busy := len(waiting.rows)):
        last = Steps(*(field.take(np.arange(steps), axis=0, mode="clip") for field in waiting))
        last.mask[busy:] = 0
        yield last


def _epoch_steps(epoch: Epoch, labels: Array, batch_size: BatchSize, rows: int) -> Steps:
    examples = len(epoch.order)
    size = examples if batch_size == "full" else min(batch_size, examples)
    batch_starts = np.arange(0, examples, size)
    starts = (batch_starts[:, None] + np.arange(0, size, rows)).ravel()
    starts = starts[starts < examples]
    batch = starts // size
    batch_ends = np.minimum((batch + 1) * size, examples)
    positions = starts[:, None] + np.arange(rows)
    counts = np.add.reduceat(labels[epoch.order], batch_starts)
    return Steps(
        rows=epoch.order[np.minimum(positions, batch_ends[:, None] - 1)],
        mask=(positions < batch_ends[:, None]).astype(np.float32),
        labels=counts[batch].astype(np.float32),
        seed=np.stack([np.full_like(batch, epoch.seed), batch, starts % size], axis=1).astype(np.int32),
        batch_examples=batch_ends - batch * size,
        ends_batch=starts + rows >= batch_ends,
    )
