"""Time stock TFF: `build_weighted_fed_avg` on its default execution context."""

import functools
import os
import sys
from pathlib import Path

from isolation import is_isolated
from work import MODELS, PADDING, Case, Stopwatch, times_evaluation

if not is_isolated():
    sys.exit("TFF's worker would be open to the network; run speed.py, which isolates it")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

import keras
import psutil
import tensorflow as tf

from pocketfed import tff
from pocketfed.models.training.architectures import NAMED_MODELS

EVALUATION_BATCH = 250


def loss_for(model: str) -> keras.losses.Loss:
    padding = PADDING if model == "char-lstm" else None
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=padding)


@functools.cache
def process_for(model: str, element_spec: tuple) -> tff.learning.templates.LearningProcess:
    """TFF's `from_keras_model` takes only Keras 2, so the model goes in as a function of its weights."""
    network, loss = NAMED_MODELS[model](), loss_for(model)

    @tf.function
    def predict(weights, x, training=True):
        return network.stateless_call(weights[0], seeds, x, training=training)[0]

    seeds = [variable.numpy() for variable in network.non_trainable_variables]
    functional = tff.learning.models.FunctionalModel(
        initial_weights=(tuple(network.get_weights()), ()),
        predict_on_batch_fn=predict,
        loss_fn=lambda output, label, sample_weight=None: loss(label, output),
        input_spec=element_spec,
    )
    return tff.learning.algorithms.build_weighted_fed_avg(
        functional, client_optimizer_fn=tff.learning.optimizers.build_sgdm(MODELS[model])
    )


@functools.cache
def scorer_for(model: str) -> tuple[keras.Model, object]:
    """Central evaluation is left to plain TensorFlow, as TFF's tutorials do."""
    network = NAMED_MODELS[model]()

    @tf.function(reduce_retracing=True)
    def summed_loss(x, y):
        counts = tf.cast(y != (PADDING if model == "char-lstm" else -1), tf.float32)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(y, network(x))
        return tf.reduce_sum(losses * counts), tf.reduce_sum(counts)

    return network, summed_loss


def measure(case: Case, record: Path) -> None:
    rounds = [
        [tf.data.Dataset.from_tensor_slices(pair).batch(case.batch_size) for pair in case.shuffled(index)]
        for index in range(len(case.orders))
    ]
    process, stopwatch = process_for(case.model, rounds[0][0].element_spec), Stopwatch()
    state = process.set_model_weights(
        process.initialize(), tff.learning.models.ModelWeights(tuple(case.weights), ())
    )
    for datasets in rounds:
        state = process.next(state, datasets).state
        stopwatch.round_done()

    network, summed_loss = scorer_for(case.model)
    network.set_weights(process.get_model_weights(state).trainable)
    batches = list(tf.data.Dataset.from_tensor_slices(case.test).batch(EVALUATION_BATCH))

    def evaluate() -> float:
        losses, counts = zip(*(summed_loss(x, y) for x, y in batches), strict=True)
        return float(sum(losses) / sum(counts))

    stopwatch.finish(evaluate, record, times_evaluation=times_evaluation(case.name))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    try:
        for name in sys.argv[2:]:
            measure(Case.read(folder, name), folder / f"{name}.tff.json")
    finally:
        for worker in psutil.Process().children(recursive=True):  # It would outlive us.
            worker.kill()
