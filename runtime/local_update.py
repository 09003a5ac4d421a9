"""A client's part in a round, as devices and the simulator both run it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pocketfed.core.arrays import Array, Examples, Vector
from pocketfed.core.randomness import Epoch, local_epochs
from pocketfed.core.settings import TrainingSettings
from pocketfed.runtime.augmentation import for_epoch
from pocketfed.runtime.schema import Schema
from pocketfed.runtime.signatures import Runtime


@dataclass(frozen=True, eq=False)
class LocalUpdate:
    """All that leaves a client: the change to the weights, its example count and its mean loss."""

    delta: Vector
    examples: int
    loss: float


def epochs_of(
    examples: int, training: TrainingSettings, *, client: str, round_number: int
) -> Iterator[Epoch]:
    return local_epochs(
        seed=training.seed,
        round_number=round_number,
        client=client,
        examples=examples,
        epochs=training.epochs,
    )


def local_update(
    runtime: Runtime,
    weights: Vector,
    examples: Examples,
    training: TrainingSettings,
    schema: Schema,
    *,
    client: str,
    round_number: int,
    on_progress: Callable[[float], None] = lambda share: None,
) -> LocalUpdate:
    count = len(examples)
    epochs = list(epochs_of(count, training, client=client, round_number=round_number))
    # Augmented examples differ from epoch to epoch; all others can go through in one piece.
    stints = [[epoch] for epoch in epochs] if schema.augments else [epochs]
    trained, loss, done = weights, 0.0, 0
    optimizer_state: Sequence[Array] = ()

    def report(seen: int) -> None:
        on_progress((done + seen) / (count * training.epochs))

    for stint in stints:
        result = runtime.train(
            trained,
            for_epoch(examples, schema, stint[0].seed) if schema.augments else examples,
            stint,
            learning_rate=training.rate_in(round_number),
            proximal=training.proximal,
            anchor=weights,
            optimizer_state=optimizer_state,
            on_progress=report,
        )
        optimizer_state = result.optimizer_state
        trained, loss, done = result.weights, loss + result.loss / len(stints), done + count * len(stint)
    with np.errstate(all="ignore"):  # A diverged update is the server's to reject.
        return LocalUpdate(np.subtract(trained, weights, out=trained), count, loss)
