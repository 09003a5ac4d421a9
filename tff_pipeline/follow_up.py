"""After a simulation of named clients: how it does on people that it never saw, and personalised.

Both are apart from the run, which stays exactly what a fleet would compute.
"""

import dataclasses
import logging
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pocketfed.core.arrays import Vector
from pocketfed.core.errors import DivergedError
from pocketfed.core.randomness import sample
from pocketfed.core.records import with_values
from pocketfed.federated.checkpoint import Checkpoint
from pocketfed.federated.metrics import MetricSet
from pocketfed.federated.metrics.score import Score, total
from pocketfed.federated.metrics.summary import Summary
from pocketfed.federated.personalization import Adapted, personalize
from pocketfed.federated.round_metrics import Observer
from pocketfed.federated.runs.folder import Run, RunRecord
from pocketfed.federated.runs.follow_up import (
    FollowUp,
    Personalization,
    UnseenClients,
    read_follow_up,
    write_follow_up,
)
from pocketfed.federated.runs.writer import RunWriter, open_run
from pocketfed.inputs.federation import Federation
from pocketfed.runtime.plan import Plan
from pocketfed.runtime.pool import RuntimePool
from pocketfed.runtime.signatures import Runtime
from pocketfed.tff_pipeline.setup import Setup
from pocketfed.tff_pipeline.simulator import simulate

log = logging.getLogger(__name__)

_UNSEEN_SHARE = 0.25


def add_follow_up(setup: Setup, writer: RunWriter, observer: Observer, *, threads: int | None) -> None:
    """Writes a finished run's follow-up, unless it has one or calls for none."""
    settings, federation, run = setup.settings, setup.federation, Run(writer.path)
    is_named = federation.source.owners is not None and settings.data.partition in (None, "natural")
    if not is_named or len(federation.sizes) < 2 or settings.data.name or settings.privacy.is_on:
        return
    if read_follow_up(run) is not None:
        return
    plan, checkpoint = writer.plan, writer.checkpoint
    observer.waiting("training again without some clients, to score on people that the model never saw")
    unseen = _on_unseen_clients(setup, plan, checkpoint.best_round, threads)
    observer.activity("personalising the model")
    clients = sample(federation.sizes, settings.fleet.evaluators, "personalised", settings.training.seed)
    with RuntimePool(plan.model_graph, plan.manifest.model, threads=threads) as pool:
        own = _gain(personalize_each(pool, plan, federation, checkpoint.best_weights, clients))
    if own is not None:
        shared, adapted = (fairly(each, checkpoint, federation) for each in (own.shared, own.personalized))
        own = dataclasses.replace(own, shared=shared, personalized=adapted)
    write_follow_up(run, FollowUp(rounds=checkpoint.rounds_done, unseen=unseen, personalization=own))


def personalize_each(
    pool: RuntimePool, plan: Plan, federation: Federation, weights: Vector, clients: list[str]
) -> Iterator[Adapted]:
    """What each of `clients` that has validation rows makes of the shared `weights`."""
    manifest = plan.manifest

    def work(runtime: Runtime, client: str) -> Adapted | None:
        if not (validation := federation.validation(client, manifest.model)):
            return None
        train, stop = federation.client(client, manifest.model), pool.stop_if_closing
        return personalize(runtime, manifest, weights, train, validation, client=client, on_progress=stop)

    return filter(None, pool.map(work, clients))


def fairly(summary: Summary, checkpoint: Checkpoint, federation: Federation) -> Summary:
    """A score on the validation rows that builds on the best round, less its luck if those rows chose it."""
    best = checkpoint.progress.best
    return summary if best is None or federation.source.test is not None else best.without_luck(summary)


def _gain(results: Iterator[Adapted]) -> Personalization | None:
    kept = [(each.before, each.score, each.weights is not None) for each in results]
    if not kept:
        return None
    before, after, adapted = zip(*kept, strict=True)
    shared, own = (Summary.of(sum(scores[1:], scores[0])) for scores in (before, after))
    return Personalization(len(kept), sum(adapted), shared, own)


def _on_unseen_clients(setup: Setup, plan: Plan, rounds: int, threads: int | None) -> UnseenClients | None:
    """Trains for as many `rounds` as the delivered model had, and evaluates none but the last."""
    federation, manifest = setup.federation, plan.manifest
    count = math.ceil(_UNSEEN_SHARE * len(federation.sizes))
    unseen = sorted(sample(federation.sizes, count, "unseen", manifest.settings.training.seed))
    others = {name: rows for name, rows in federation.rows.items() if name not in set(unseen)}
    changes = {"training.rounds": rounds, "training.evaluate_every": rounds, "fleet.min_devices": len(others)}
    brief = dataclasses.replace(manifest, settings=with_values(manifest.settings, changes))
    without = dataclasses.replace(setup, federation=dataclasses.replace(federation, rows=others))
    with (
        tempfile.TemporaryDirectory(prefix="pocketfed-") as scratch,
        open_run(
            Path(scratch), dataclasses.replace(plan, manifest=brief), RunRecord.of("simulation", None)
        ) as run,
    ):
        try:
            simulate(without, run, Observer(), threads=threads)
        except DivergedError as fault:
            log.warning(
                "there is no score on unseen clients, since the training without them failed: %s", fault
            )
            return None
    weights, spec, metrics = run.checkpoint.weights, manifest.model, MetricSet.of(manifest)

    def score(runtime: Runtime, client: str) -> Score | None:
        # Training images that are to be augmented are not yet in the form that the model takes.
        train = None if manifest.schema.augments else federation.client(client, spec)
        sets = filter(None, (train, federation.validation(client, spec)))
        return total(Score.of(runtime, weights, rows, metrics) for rows in sets)

    with RuntimePool(plan.model_graph, spec, threads=threads) as pool:
        together = total(filter(None, pool.map(score, unseen)))
    return None if together is None else UnseenClients(tuple(unseen), Summary.of(together))
