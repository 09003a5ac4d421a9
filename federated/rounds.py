"""The round loop: federated averaging (McMahan et al., 2017), the same in a simulation and on a fleet.

The backend says which clients exist and carries work to them. The aggregator samples a cohort and combines
its updates. The loop is a generator, so that the coordinator can run it without blocking; see `Script`.
"""

import math

import numpy as np

from pocketfed.core.errors import DivergedError
from pocketfed.federated.aggregator import Aggregator
from pocketfed.federated.backend import Backend, Script, Work
from pocketfed.federated.checkpoint import Checkpoint
from pocketfed.federated.evaluation import Evaluation
from pocketfed.federated.round_metrics import RoundMetrics
from pocketfed.runtime.manifest import Manifest


def run_rounds(
    manifest: Manifest, checkpoint: Checkpoint, backend: Backend, aggregator: Aggregator
) -> Script[None]:
    """Trains from `checkpoint` until the run is finished, and then releases its best model."""
    yield from backend.start(checkpoint)
    while not backend.is_finished(checkpoint):
        checkpoint = yield from backend.before_round(checkpoint)
        checkpoint = yield from _run_round(manifest, checkpoint, backend, aggregator)
        yield from aggregator.after_round(backend)
    yield from backend.release(checkpoint)


def _run_round(
    manifest: Manifest, before: Checkpoint, backend: Backend, aggregator: Aggregator
) -> Script[Checkpoint]:
    number = before.rounds_done + 1

    # Publish the model, sample a cohort, let it train, and combine its updates.
    published = yield from backend.publish(before.weights)
    outcome = yield from aggregator.aggregate(backend, before.progress.limits, published, number)

    # Step the server's optimizer. A private round that failed leaves the model as it is.
    weights, optimizer, update = before.weights, before.optimizer, outcome.update
    if update is not None:
        weights, optimizer = yield Work(lambda: backend.step(before, update))
    if not np.isfinite(weights).all():
        raise DivergedError(number, "the weights are no longer finite")

    # Evaluate, on the server's test set and on the clients' validation rows.
    evaluation = Evaluation()
    if manifest.settings.training.evaluates(number):
        clients = aggregator.evaluators(backend.clients, outcome.state, number)
        evaluation = yield from backend.evaluate(weights, clients, number)
        evaluation = evaluation.capped(aggregator.most_labels(outcome.state))
    if evaluation.score is not None and not math.isfinite(evaluation.score.loss):
        raise DivergedError(number, "the test loss is no longer finite")

    # Commit. Nothing of the round can be seen before this.
    measured = RoundMetrics.of(number, outcome.cohort, evaluation, backend.take_cost())
    metrics = yield Work(lambda: aggregator.publishable(measured))
    return (yield from backend.commit(before.after(weights, optimizer, outcome, metrics, evaluation)))
