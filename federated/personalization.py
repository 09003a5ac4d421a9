"""Adapts a shared model to one client's own rows, offline, and keeps the result only if it is better."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pocketfed.core.arrays import Examples, Vector
from pocketfed.federated.metrics import MetricSet, merit
from pocketfed.federated.metrics.score import Score, total
from pocketfed.runtime.local_update import local_update
from pocketfed.runtime.manifest import Manifest
from pocketfed.runtime.signatures import Runtime

_EPOCHS = 32
_MOST_STEPS = 4000  # A client with many rows needs fewer passes over them.
_STAGES = 4


@dataclass(frozen=True, eq=False)
class Adapted:
    """The adapted `weights`, or None if the validation rows prefer those that training started from.

    `before` is the starting weights' score. `score` is what adapting and then choosing gives, on rows that
    had no say in the choice: each half of them chooses a model for the other.
    """

    weights: Vector | None
    score: Score
    before: Score


def personalize(
    runtime: Runtime,
    manifest: Manifest,
    weights: Vector,
    train: Examples,
    validation: Examples,
    *,
    client: str,
    on_progress: Callable[[float], None] = lambda share: None,
) -> Adapted:
    """Fine-tunes the released `weights` on `train`. `on_progress` is called often, and may raise to stop."""
    training = manifest.settings.training
    steps = math.ceil(len(train) / training.batch_for(len(train)))
    epochs = min(_EPOCHS, training.rounds * training.epochs, math.ceil(_MOST_STEPS / steps))
    return adapt(
        runtime, manifest, weights, train, [validation], client=client, epochs=epochs, on_progress=on_progress
    )


def adapt(
    runtime: Runtime,
    manifest: Manifest,
    weights: Vector,
    train: Examples,
    validation: Sequence[Examples],
    *,
    client: str,
    epochs: int,
    on_progress: Callable[[float], None] = lambda share: None,
) -> Adapted:
    """Trains from `weights` for up to `epochs`, and lets the `validation` sets say where to stop."""
    metrics = MetricSet.of(manifest)
    models = [weights, *_stages(runtime, manifest, weights, train, client, epochs, on_progress)]
    scores = [
        score
        for model in models
        if (score := total(Score.of(runtime, model, rows, metrics) for rows in validation))
    ]
    criterion, size = scores[0].criterion, metrics.parts // 2
    first, second = (_best([score.half(which) for score in scores], criterion) for which in (0, 1))
    fair = Score.of_parts(metrics, [*scores[second].parts[:size], *scores[first].parts[size:]])
    best = _best(scores, criterion)
    return Adapted(models[best] if best else None, fair, scores[0])


def _stages(
    runtime: Runtime,
    manifest: Manifest,
    weights: Vector,
    train: Examples,
    client: str,
    epochs: int,
    on_progress: Callable[[float], None],
) -> Iterator[Vector]:
    """The weights after an eighth, a quarter, a half and all of `epochs`, as the plan's rate decays."""
    training, done = manifest.settings.training, 0
    for end in sorted({math.ceil(epochs / 2**stage) for stage in range(_STAGES)}):
        update = local_update(
            runtime,
            weights,
            train,
            dataclasses.replace(training, epochs=end - done, proximal=0.0),
            manifest.schema,
            client=client,
            round_number=1 + training.rounds * done // epochs,
            on_progress=on_progress,
        )
        if not np.isfinite(update.delta).all():
            return
        weights, done = weights + update.delta, end
        yield weights


def _best(scores: Sequence[Score | None], criterion: str) -> int:
    """Which has the least loss, of the first and those that are no worse than it by `criterion`.

    On a client's few rows, loss is far steadier than a count of right answers.
    """
    if (start := scores[0]) is None:
        return 0
    least = merit(criterion, start.figures.get(criterion, 0.0))
    losses = {
        at: score.loss
        for at, score in enumerate(scores)
        if score
        and math.isfinite(score.loss)
        and merit(criterion, score.figures.get(criterion, 0.0)) >= least
    }
    return min(losses, key=losses.__getitem__, default=0)
