"""The TFF process, against Keras, against NumPy, and against the simulator's faster client step."""

import os
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import pocketfed
from pocketfed import tff
from pocketfed.broker.coordinator.backend import RunningMean
from pocketfed.inputs.federation import load_federation
from pocketfed.models.training.architectures import two_nn
from pocketfed.runtime.litert import ServerStep
from pocketfed.tff_pipeline.server import TffServer, compile_server, optimizer_slots
from pocketfed.workstation import prepare
from tests.support.experiments import change_in, flat, unequal_experiment
from tests.support.fleets import relative_error


def test_fedsgd_over_unequal_clients_is_one_step_of_central_gradient_descent(tmp_path):
    experiment = unequal_experiment(tmp_path, training__batch_size="full", training__rounds=1)
    run = pocketfed.simulate(experiment, tmp_path / "run")
    federation, spec = load_federation(experiment), run.manifest().model
    clients = [federation.client(name, spec) for name in federation.sizes]
    x, y = np.concatenate([c.x for c in clients]), np.concatenate([c.y for c in clients])

    model = two_nn()
    model.set_weights(start := run.plan().initial_weights)
    model.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    loss = model.train_on_batch(x, y)

    assert len(y) == 340
    assert relative_error(change_in(run), flat(model.get_weights()) - flat(start)) < 1e-4
    assert run.metrics()[0].train_loss == pytest.approx(loss, rel=1e-5)


def sockets_and_children():
    links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    children = [path.read_text() for path in Path("/proc/self/task").glob("*/children")]
    return {link for link in links if "socket:" in link}, set("".join(children).split())


def test_the_simulator_follows_the_pure_tff_process_and_neither_opens_a_port(tmp_path):
    settings = {"training__epochs": 2, "training__fraction": 0.75, "training__learning_rate_decay": 0.7}
    experiment = unequal_experiment(
        tmp_path,
        model="keras.layers.BatchNormalization(), keras.layers.Dropout(0.3),",
        training__proximal=0.1,
        training__learning_rate=0.02,
        server__optimizer="momentum",
        **settings,
    )
    before, during = sockets_and_children(), []

    class Watch(pocketfed.Observer):
        def round_done(self, metrics):
            during.append(sockets_and_children())

    run = pocketfed.simulate(experiment, tmp_path / "run", observer=Watch())
    process = pocketfed.learning_process(experiment)
    assert isinstance(process, tff.learning.templates.LearningProcess)
    state = process.initialize()
    start = flat(process.get_model_weights(state))
    for metrics in run.metrics():
        cohort = process.cohort(metrics.round)
        output = process.next(state, [process.client_data(client, metrics.round) for client in cohort])
        state = output.state
        assert tuple(sorted(cohort)) == metrics.cohort
        assert output.metrics["train_loss"] == pytest.approx(metrics.train_loss, rel=1e-4)
    assert relative_error(change_in(run), flat(process.get_model_weights(state)) - start) < 1e-4

    state = process.set_hparams(process.set_model_weights(state, run.weights()), process.get_hparams(state))
    np.testing.assert_array_equal(flat(process.get_model_weights(state)), flat(run.weights()))
    assert all(
        found <= had
        for now in [*during, sockets_and_children()]
        for found, had in zip(now, before, strict=True)
    )

    @tff.federated_computation(*process.next.type_signature.parameter)
    def two_rounds(state, data):
        return process.next(process.next(state, data).state, data)

    assert two_rounds.type_signature.result.is_equivalent_to(process.next.type_signature.result)
    with pytest.raises(TypeError, match="a client's data must be"):
        process.next(state, [tf.data.Dataset.range(3)])


def reference_steps(name, weights, means):
    """The update rules as published: Polyak's momentum, Kingma and Ba's Adam, Zaheer et al.'s Yogi."""
    first, second = 0.0, 1e-6 if name == "yogi" else 0.0
    for step, mean in enumerate(means, 1):
        if name in ("sgd", "momentum"):
            first = mean + (name == "momentum") * 0.9 * first
            weights = weights + first
        else:
            first = 0.9 * first + 0.1 * mean
            gap = mean**2 - second
            second = second + 0.01 * (gap if name == "adam" else np.sign(gap) * mean**2)
            rate = 0.01 * np.sqrt(1 - 0.99**step) / (1 - 0.9**step)
            weights = weights + rate * first / (np.sqrt(second) + 1e-3)
        yield weights


@pytest.mark.parametrize("name", ["sgd", "momentum", "adam", "yogi"])
def test_tff_and_the_coordinator_take_the_same_published_step(tmp_path, name):
    experiment = unequal_experiment(
        tmp_path, model="keras.layers.BatchNormalization(),", server__optimizer=name
    )
    fedavg = prepare(experiment, pocketfed.Observer()).fedavg
    size, cut, random = fedavg.spec.size, fedavg.spec.trainable_size, np.random.default_rng(0)
    updates, counts = random.normal(0, 0.01, (3, 4, size)).astype(np.float32), [1, 20, 300, 4000]
    means, start = np.average(np.float64(updates), axis=1, weights=counts), np.zeros(size, np.float32)

    in_tff, in_litert = TffServer(fedavg), ServerStep(compile_server(fedavg))
    optimizer = {slot.name: np.full(slot.size, slot.initial, np.float32) for slot in optimizer_slots(fedavg)}
    weights, tff_state = start, (start, optimizer)
    for reports, expected in zip(updates, reference_steps(name, start, means), strict=True):
        tff_sum, running_sum = in_tff.accumulator(size), RunningMean(size)
        for update, count in zip(reports, counts, strict=True):
            tff_sum.add(update, count)
            running_sum.add(update, count)
        tff_mean, mean = np.float32(tff_sum.mean()), np.float32(running_sum.mean())
        tff_state = in_tff.step(*tff_state, tff_mean)
        weights, optimizer = in_litert.apply(weights, optimizer, mean)
        assert relative_error(mean, tff_mean) < 1e-6
        assert relative_error(weights, tff_state[0]) < 1e-5
        assert relative_error(weights[:cut], expected[:cut]) < 1e-5
    assert size - cut == 24
    assert relative_error(weights[cut:], means.sum(axis=0)[cut:]) < 1e-6, "statistics bypass the optimizer"
