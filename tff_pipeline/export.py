"""From an experiment to a plan."""

import dataclasses
import statistics

import numpy as np

from pocketfed.core.files import fingerprint
from pocketfed.federated.aggregators.bounds import measure
from pocketfed.federated.privacy import calibrate
from pocketfed.models.compiler.check import check_model
from pocketfed.models.compiler.compile import compile_model
from pocketfed.models.compiler.frozen_front import find_front
from pocketfed.runtime.augmentation import as_model_sees
from pocketfed.runtime.local_update import local_update
from pocketfed.runtime.manifest import BlobRef, Manifest, Origin, Scale
from pocketfed.runtime.plan import Plan
from pocketfed.runtime.signatures import Runtime
from pocketfed.tff_pipeline.server import compile_server, optimizer_slots
from pocketfed.tff_pipeline.setup import Setup

_PROBE_STEPS = 32
_PROBE_EXAMPLES = 640


def make_plan(setup: Setup) -> Plan:
    """Compile both graphs, and refuse a model that LiteRT does not train as TensorFlow does."""
    learner, federation = setup.learner, setup.federation
    largest = max(federation.sizes, key=federation.sizes.__getitem__)
    # Augmented images never come again, so there would be nothing to cache.
    front = None if federation.schema.augments else find_front(learner)
    model_graph = compile_model(learner) if front is None else front.compile()
    server_graph = compile_server(setup.fedavg)
    examples = federation.client(largest, learner.spec).take(slice(_PROBE_EXAMPLES))
    with learner.own_code():
        check_model(learner, model_graph, as_model_sees(examples, federation.schema, 0))
        saved_keras = learner.save_keras()
    code = learner.project.digest() if learner.project else None
    manifest = Manifest(
        settings=setup.settings.without_folders(),
        model=learner.spec,
        schema=federation.schema,
        scale=_probe_scale(setup, Runtime(model_graph, learner.spec), largest),
        optimizer=optimizer_slots(setup.fedavg),
        origin=Origin(code, fingerprint(learner.initial_weights), federation.fingerprint()),
        model_graph=BlobRef.of(model_graph),
        server_graph=BlobRef.of(server_graph),
        budget=calibrate(setup.settings),
        front_features=None if front is None else front.features,
    )
    return Plan(manifest, model_graph, server_graph, learner.initial_weights, saved_keras)


def _probe_scale(setup: Setup, runtime: Runtime, client: str) -> Scale:
    """What an honest update looks like, from a few steps on one client."""
    if setup.settings.privacy.epsilon is not None:  # Clipping does that job, and tells nothing of the data.
        return Scale(1.0, 1.0, 0.0, 0.0)
    federation, spec, training = setup.federation, runtime.spec, setup.settings.training
    batch = training.batch_for(federation.sizes[client])
    examples = federation.client(client, spec).take(slice(min(_PROBE_STEPS * batch, _PROBE_EXAMPLES)))
    epochs = max(1, _PROBE_STEPS * training.epochs // training.steps_for(len(examples)))
    brief = dataclasses.replace(training, epochs=min(training.epochs, epochs))
    weights = spec.flatten(setup.learner.initial_weights)
    update = local_update(runtime, weights, examples, brief, federation.schema, client=client, round_number=1)
    found = measure(update.delta, update.examples, brief, spec.trainable_size)
    # A probe that diverges teaches nothing, and zero leaves the bound to the first round.
    sizes = np.nan_to_num([found.update_size, found.statistics_size], posinf=0.0).tolist()
    return Scale(float(statistics.median(federation.sizes.values())), float(federation.sizes[client]), *sizes)
