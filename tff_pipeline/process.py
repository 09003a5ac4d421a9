"""FedAvg as a `tff.learning.templates.LearningProcess` that can be stepped from Python."""

from collections import OrderedDict
from typing import Any

import numpy as np
import tensorflow as tf

from pocketfed.core.errors import PocketfedError
from pocketfed.federated.aggregator import invite, quota_for
from pocketfed.runtime.augmentation import as_model_sees
from pocketfed.runtime.local_update import epochs_of
from pocketfed.tff_pipeline.fedavg import ServerState
from pocketfed.tff_pipeline.in_process import local_function, local_round
from pocketfed.tff_pipeline.setup import Setup
from pocketfed.tff_pipeline.tff_import import tff


class FedAvgProcess(tff.learning.templates.LearningProcess):
    """Its computations run in this process, with no worker and no port, and clients train in TensorFlow.

    Model weights are a list in the order of Keras's `get_weights()`.
    """

    def __init__(self, setup: Setup) -> None:
        if setup.settings.privacy.is_on or setup.settings.compression.level != "none":
            raise PocketfedError(
                "the learning process is plain FedAvg; use `simulate` for privacy or compression"
            )
        self._setup = setup
        fedavg, spec, initial = setup.fedavg, setup.learner.spec, setup.learner.initial_weights

        @tff.tensorflow.computation
        def initial_state() -> Any:
            return tf.nest.map_structure(
                tf.constant, ServerState(spec.flatten(initial), fedavg.initial_optimizer, 0)
            )

        @tff.federated_computation
        def initialize() -> Any:
            return tff.federated_eval(initial_state, tff.SERVER)

        @tff.tensorflow.computation(fedavg.state_type)
        def get_weights(state: ServerState) -> list[tf.Tensor]:
            places = spec.layout()
            return [
                tf.reshape(state.weights[places[at]], value.shape) if at in places else tf.constant(value)
                for at, value in enumerate(initial)
            ]

        @tff.tensorflow.computation(fedavg.state_type, get_weights.type_signature.result)
        def set_weights(state: ServerState, weights: list[tf.Tensor]) -> ServerState:
            return state._replace(
                weights=tf.concat([tf.reshape(weights[at], [-1]) for at in spec.layout()], 0)
            )

        # TFF's stand-ins for these two would start its worker.
        no_hparams = tff.tensorflow.computation(lambda state: OrderedDict(), fedavg.state_type)
        keep_state = tff.tensorflow.computation(
            lambda state, _: state, fedavg.state_type, no_hparams.type_signature.result
        )
        super().__init__(
            local_function(initialize, initial_state),
            local_round(fedavg.next),
            local_function(get_weights),
            local_function(set_weights),
            get_hparams_fn=local_function(no_hparams),
            set_hparams_fn=local_function(keep_state),
        )

    def cohort(self, round_number: int) -> list[str]:
        """The clients that `simulate` picks for a round, counted from 1, when none drops out."""
        settings, clients = self._setup.settings, self._setup.federation.sizes
        goal = quota_for(settings, eligible=len(clients)).goal
        return invite(clients, goal, seed=settings.training.seed, round_number=round_number, attempt=0)

    def client_data(self, client: str, round_number: int) -> tf.data.Dataset:
        """What `next` takes for a client: one element for each of its epochs, shuffled as on a device."""
        federation, training = self._setup.federation, self._setup.settings.training
        examples, schema = federation.client(client, self._setup.learner.spec), federation.schema
        datasets = []
        for epoch in epochs_of(len(examples), training, client=client, round_number=round_number):
            rows = as_model_sees(examples, schema, epoch.seed).take(epoch.order)
            datasets.append(
                OrderedDict(x=np.asarray(rows.x), y=np.asarray(rows.y), seed=np.int32(epoch.seed))
            )
        return tf.data.Dataset.from_tensor_slices(
            tf.nest.map_structure(lambda *parts: np.stack(parts), *datasets)
        )
