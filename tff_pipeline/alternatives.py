"""What a federated model is up against: each client alone, personalised models, and pooling all the data."""

import math
from collections.abc import Iterable

from pocketfed.core.errors import PocketfedError
from pocketfed.federated.metrics import MetricSet
from pocketfed.federated.metrics.score import Score, total
from pocketfed.federated.metrics.summary import Summary
from pocketfed.federated.personalization import adapt
from pocketfed.federated.round_metrics import Observer
from pocketfed.federated.runs.folder import Run
from pocketfed.inputs.federation import Federation
from pocketfed.inputs.formats.base import joined
from pocketfed.runtime.pool import RuntimePool
from pocketfed.runtime.signatures import Runtime
from pocketfed.tff_pipeline.follow_up import fairly, personalize_each

_LEAST_EPOCHS = 32


def alternatives(
    run: Run, federation: Federation, observer: Observer, *, threads: int | None
) -> dict[str, Summary]:
    """The scores of the finished `run` and of each alternative, on all the clients' validation rows."""
    plan, checkpoint = run.plan(), run.checkpoint()
    manifest, spec, training = plan.manifest, plan.manifest.model, plan.manifest.settings.training
    validation = {name: rows for name in federation.sizes if (rows := federation.validation(name, spec))}
    initial, shared, metrics = (
        spec.flatten(plan.initial_weights),
        checkpoint.best_weights,
        MetricSet.of(manifest),
    )
    # As many passes over each row as the federation may make, and enough for a client that is seldom sampled.
    passes = training.rounds * training.epochs
    epochs = max(math.ceil(passes * training.fraction), min(passes, _LEAST_EPOCHS))

    with RuntimePool(plan.model_graph, spec, threads=threads) as pool:

        def trained_on(runtime: Runtime, clients: list[str]) -> Score:
            train = joined([federation.client(name, spec) for name in clients], "the clients' data")
            sets, stop = [validation[name] for name in clients if name in validation], pool.stop_if_closing
            return adapt(
                runtime, manifest, initial, train, sets, client=clients[0], epochs=epochs, on_progress=stop
            ).score

        federated = _summary(
            pool.map(lambda on, rows: Score.of(on, shared, rows, metrics), validation.values())
        )
        observer.waiting("training each client alone")
        alone = _summary(pool.map(trained_on, [[name] for name in validation]))
        observer.waiting("personalising the model")
        own = _summary(each.score for each in personalize_each(pool, plan, federation, shared, [*validation]))
        observer.waiting("training on all the data in one place")
        central = _summary(pool.map(trained_on, [list(federation.sizes)]))
    federated, own = (fairly(each, checkpoint, federation) for each in (federated, own))
    return {"federated": federated, "each client alone": alone, "personalised": own, "central": central}


def _summary(scores: Iterable[Score]) -> Summary:
    if (score := total(scores)) is None:
        raise PocketfedError("no client has any validation rows to compare on; raise data.holdout")
    return Summary.of(score)
