"""Traces an experiment's model on its data, and builds the TFF process."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from pocketfed.core.arrays import Array
from pocketfed.core.errors import PocketfedError
from pocketfed.core.experiment import Experiment
from pocketfed.core.settings import Settings
from pocketfed.federated.metrics import MetricSet
from pocketfed.inputs.federation import Federation
from pocketfed.models.training.class_weights import balanced
from pocketfed.models.training.learner import Learner, build_learner
from pocketfed.models.training.losses import NEED_RAW_LABELS
from pocketfed.tff_pipeline.fedavg import FedAvg


@dataclass(frozen=True, eq=False)
class Setup:
    experiment: Experiment
    settings: Settings  # The experiment's, with what it leaves to the data and the model filled in.
    federation: Federation
    learner: Learner
    fedavg: FedAvg


def set_up(experiment: Experiment, federation: Federation, weights: Sequence[Array] | None = None) -> Setup:
    """`weights` take the place of the model's initial ones."""
    settings = experiment.settings
    if settings.fleet.min_devices is None:
        fleet = dataclasses.replace(settings.fleet, min_devices=len(federation.sizes))
        settings = dataclasses.replace(settings, fleet=fleet)
    training, schema = settings.training, federation.schema
    if training.class_weight == "balanced":
        by_name = balanced(federation.label_mix(), schema.label_names)
        training = dataclasses.replace(training, class_weight=by_name)
    learner = build_learner(
        settings.model,
        training,
        folder=experiment.folder,
        sample=federation.sample(),
        schema=schema,
        weights=weights,
    )
    settings = dataclasses.replace(settings, training=learner.training)
    if schema.label_scalings and learner.spec.loss in NEED_RAW_LABELS:
        raise PocketfedError(
            f"the loss {learner.spec.loss} needs labels in their own units, but they are scaled to a mean "
            "of 0; use mean_absolute_error, mean_squared_error or huber"
        )
    _check_privacy(settings, learner)
    if learner.spec.task == "regression" and settings.training.target_accuracy is not None:
        raise PocketfedError("training.target_accuracy has no effect in regression; remove it")
    MetricSet(learner.spec, federation.schema, settings.training.targets).check_targets()
    return Setup(experiment, settings, federation, learner, FedAvg(learner, settings))


def _check_privacy(settings: Settings, learner: Learner) -> None:
    """This combination shows only once the model is built."""
    if settings.privacy.epsilon is not None and learner.spec.size > learner.spec.trainable_size:
        raise PocketfedError(
            "batch normalisation cannot go with privacy.epsilon, since noise would wreck its statistics; "
            "use GroupNormalization or LayerNormalization, or freeze the layer"
        )
