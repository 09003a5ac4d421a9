import dataclasses

import numpy as np
import pytest
import tensorflow as tf

import pocketfed
from pocketfed import tff
from pocketfed.federated.aggregators import secure
from pocketfed.federated.privacy import Mechanism
from pocketfed.inputs.federation import load_federation
from pocketfed.runtime.local_update import local_update
from pocketfed.runtime.signatures import Runtime
from tests.support.experiments import change_in, demo_experiment, flat, unequal_experiment
from tests.support.fleets import relative_error, sample


def without_times(run):
    return [dataclasses.replace(metrics, seconds=0, bytes_up=0, bytes_down=0) for metrics in run.metrics()]


class Interrupt(pocketfed.Observer):
    def round_done(self, metrics):
        if metrics.round == 2:
            raise KeyboardInterrupt


def test_a_resumed_run_goes_on_as_if_never_stopped_and_a_changed_one_is_refused(tmp_path):
    experiment = unequal_experiment(tmp_path, model="", server__optimizer="adam", training__fraction=0.5)
    longer = experiment.changed({"training.rounds": 5})
    whole = pocketfed.simulate(longer, tmp_path / "whole", threads=1)
    with pytest.raises(KeyboardInterrupt):
        pocketfed.simulate(experiment, tmp_path / "run", observer=Interrupt())
    with (tmp_path / "model.py").open("a") as file:
        file.write("# A comment changes nothing.\n")
    resumed = pocketfed.simulate(longer, tmp_path / "run", threads=3)
    np.testing.assert_array_equal(flat(resumed.weights()), flat(whole.weights()))
    assert without_times(resumed) == without_times(whole)

    with pytest.raises(pocketfed.PocketfedError, match=r"training\.batch_size was 10, now 2"):
        pocketfed.simulate(longer.changed({"training.batch_size": 2}), tmp_path / "run")
    (tmp_path / "model.py").write_text((tmp_path / "model.py").read_text().replace("tanh", "relu"))
    with pytest.raises(pocketfed.PocketfedError, match="the model's code has changed"):
        pocketfed.simulate(longer, tmp_path / "run")
    assert without_times(resumed) == without_times(whole)


def test_dropouts_follow_the_fleets_rules(tmp_path):
    rules = {"fleet__simulated_dropout": 0.4, "fleet__over_selection": 0.5, "fleet__quorum": 0.75}
    experiment = unequal_experiment(
        tmp_path, [5] * 20, model="", training__fraction=0.2, training__rounds=150, **rules
    )
    rounds = pocketfed.simulate(experiment, tmp_path / "run").metrics()
    assert {metrics.clients for metrics in rounds} == {3, 4}
    # Of six invited, at least three stay with probability 0.821.
    assert len(rounds) / sum(metrics.attempts for metrics in rounds) == pytest.approx(0.821, abs=0.08)


def test_drift_and_spread_equal_their_definitions(tmp_path):
    experiment = demo_experiment(data__partition="shards", data__holdout=0.2, training__rounds=1)
    run = pocketfed.simulate(experiment, tmp_path / "run")
    plan, federation, (metrics,) = run.plan(), load_federation(experiment), run.metrics()
    spec, training = plan.manifest.model, plan.manifest.settings.training
    runtime, start = Runtime(plan.model_graph, spec), flat(plan.initial_weights)
    deltas, accuracies = [], []
    for name in federation.sizes:
        examples, held = federation.client(name, spec), federation.validation(name, spec)
        deltas.append(
            local_update(
                runtime, start, examples, training, federation.schema, client=name, round_number=1
            ).delta
        )
        accuracies.append(np.mean(runtime.infer(flat(run.weights()), held.x).argmax(1) == held.y))
    sizes = list(federation.sizes.values())
    distances = ((np.float64(deltas) - np.average(deltas, axis=0, weights=sizes)) ** 2).sum(axis=1)
    assert metrics.drift == pytest.approx(np.sqrt(np.average(distances, weights=sizes)), rel=1e-4)
    assert (metrics.spread.lowest, metrics.spread.deviation) == pytest.approx(
        (min(accuracies), np.std(accuracies))
    )


def test_it_stops_at_the_target_and_the_central_baseline_has_one_client(tmp_path):
    experiment = demo_experiment(training__target_accuracy=0.92)
    *earlier, last = pocketfed.simulate(experiment, tmp_path / "run", central=True).metrics()
    assert last.clients == 1
    assert last.test_accuracy >= 0.92 > max((metrics.test_accuracy for metrics in earlier), default=0)
    assert last.round < 12


@pytest.mark.parametrize(
    "changes",
    [{}, {"privacy__epsilon": 8.0, "training__learning_rate": 1e30, "training__epochs": 3}],
    ids=["plain", "private"],
)
def test_divergence_is_named(tmp_path, changes):
    experiment = unequal_experiment(tmp_path, **{"training__learning_rate": 1e6} | changes)
    with pytest.raises(pocketfed.DivergedError, match="lower the learning rate"):
        pocketfed.simulate(experiment, tmp_path / "run")


def test_it_takes_tffs_client_data(tmp_path):
    x, y = np.float32(sample().examples.x / 255), np.int32(sample().examples.y)
    clients = tff.simulation.datasets.TestClientData(
        {"one": (x[:300], y[:300]), "two": (x[300:999], y[300:999])}
    )
    (tmp_path / "experiment.toml").write_text('[model]\nname = "2nn"\n[training]\nfraction = 1\nrounds = 3\n')
    test = tf.data.Dataset.from_tensor_slices({"x": x[-500:], "y": y[-500:]})
    last = pocketfed.simulate(tmp_path, tmp_path / "run", clients=clients, test=test).metrics()[-1]
    assert last.cohort == ("one", "two")
    assert last.test_accuracy > 0.8
    with pytest.raises(pocketfed.PocketfedError, match="must be one example, as a pair"):
        pocketfed.simulate(tmp_path, tmp_path / "other", clients=clients, test=test.map(lambda e: e["x"]))


def test_honest_clients_as_unequal_as_shakespeares_roles_are_never_rejected(shared_data, tmp_path):
    (tmp_path / "model.py").write_text(
        "import keras\nfrom keras.layers import Dense, Embedding\n"
        "def build():\n"
        "    return keras.Sequential([keras.Input((80,), dtype='int32'), Embedding(258, 8), Dense(258)])\n"
    )
    (tmp_path / "experiment.toml").write_text(
        f'[model]\nfile = "model.py"\n[data]\nname = "shakespeare"\ndir = "{shared_data / "shakespeare"}"\n'
        "max_test_examples = 50\n[training]\nlearning_rate = 1.47\nfraction = 0.05\nrounds = 12\n"
    )
    run = pocketfed.simulate(tmp_path, tmp_path / "run")
    assert run.manifest().scale.largest_client > 20 * run.manifest().scale.typical_client
    assert [(metrics.rejected, metrics.attempts) for metrics in run.metrics()] == [(0, 1)] * 12


def test_a_private_simulation_adds_the_stated_noise_and_stops_with_its_budget(tmp_path):
    private = {
        "privacy__epsilon": 1.0,
        "privacy__clip": 0.01,
        "training__fraction": 0.25,
        "training__rounds": 4,
    }
    experiment = unequal_experiment(tmp_path, **private)
    first, second = (pocketfed.simulate(experiment, tmp_path / name) for name in ("first", "second"))
    expected = first.manifest().budget.noise_multiplier * 0.01 * 4**0.5  # One client a round is expected.
    assert np.std(change_in(first)) == pytest.approx(expected, rel=0.01)
    assert abs(np.corrcoef(change_in(first), change_in(second))[0, 1]) < 0.015, "the seed must not decide it"
    rounds = pocketfed.simulate(experiment.changed({"training.rounds": 9}), first.path).metrics()
    assert [(metrics.round, metrics.cohort, metrics.bytes_up) for metrics in rounds] == [
        (n, None, None) for n in (1, 2, 3, 4)
    ]
    assert 0.99 < rounds[-1].epsilon <= 1
    assert first.record().label_mix == ()


def test_tffs_private_round_equals_the_plain_one_when_nothing_is_clipped_or_added(tmp_path, monkeypatch):
    monkeypatch.setattr(Mechanism, "noise", lambda self: np.zeros(self.size))
    experiment = unequal_experiment(tmp_path, [20] * 3, model="", server__optimizer="momentum")
    private = experiment.changed({"privacy.epsilon": 1.0, "privacy.clip": 100.0})
    changes = [
        change_in(pocketfed.simulate(each, tmp_path / str(at)))
        for at, each in enumerate([private, experiment])
    ]
    assert relative_error(*changes) < 1e-4


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"model": "keras.layers.BatchNormalization(),", "privacy__epsilon": 1.0},
            "batch normalisation cannot go",
        ),
        ({"privacy__secure_aggregation": True, "privacy__threshold": 5}, "needs at least 5 devices a round"),
    ],
)
def test_privacy_that_cannot_work_is_refused_before_anything_is_written(tmp_path, changes, cause):
    with pytest.raises(pocketfed.PocketfedError, match=cause):
        pocketfed.simulate(unequal_experiment(tmp_path, **changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.long
def test_max_does_not_diverge_on_shards_under_heavy_server_momentum(shared_data, tmp_path):
    data = {"name": "mnist", "dir": str(shared_data / "mnist"), "partition": "shards"}
    training = {"rounds": 100, "evaluate_every": 100}
    experiment = demo_experiment(server__optimizer="momentum", compression__level="max").changed(
        {"data": data, "training": training}
    )
    assert pocketfed.simulate(experiment, tmp_path / "run").metrics()[-1].test_accuracy > 0.88


def test_an_update_too_large_for_the_secure_sum_is_scaled_down_as_on_a_fleet(tmp_path, monkeypatch):
    monkeypatch.setattr(secure, "first_limit", lambda manifest: 0.5)
    experiment = unequal_experiment(tmp_path, model="", training__rounds=1, privacy__secure_aggregation=True)
    simulated, rehearsed = (
        run(experiment, tmp_path / run.__name__) for run in (pocketfed.simulate, pocketfed.rehearse)
    )
    assert 0 < np.abs(change_in(simulated)).max() <= 4 * 0.5 / 340
    assert relative_error(change_in(simulated), change_in(rehearsed)) < 1e-4
    assert (
        simulated.checkpoint().progress.limits.secure == rehearsed.checkpoint().progress.limits.secure > 0.5
    )
