"""A client's part in a round, as devices and the simulator both run it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pocketfed.models.data.examples import Examples, Vector
from pocketfed.models.experiment.settings import TrainingSettings
from pocketfed.models.plan.runtime import Runtime
from pocketfed.models.rounds.randomness import local_epochs


@dataclass(frozen=True, eq=False)
class LocalUpdate:
    """All that leaves a client: the change to the weights, its example count and its mean loss."""

    delta: Vector
    examples: int
    loss: float


def local_update(
    runtime: Runtime,
    weights: Vector,
    examples: Examples,
    training: TrainingSettings,
    *,
    client: str,
    round_number: int,
    on_progress: Callable[[float], None] = lambda share: None,
) -> LocalUpdate:
    count = len(examples)
    trained = runtime.train(
        weights,
        examples,
        local_epochs(
            seed=training.seed,
            round_number=round_number,
            client=client,
            examples=count,
            epochs=training.epochs,
        ),
        learning_rate=training.learning_rate,
        proximal=training.proximal,
        on_progress=lambda seen: on_progress(seen / (count * training.epochs)),
    )
    with np.errstate(all="ignore"):  # A diverged update is the server's to reject.
        return LocalUpdate(np.subtract(trained.weights, weights, out=trained.weights), count, trained.loss)
