"""The simulator predicts the fleet."""

import numpy as np
import pytest

import pocketfed
from tests.support.experiments import change_in, demo_experiment, unequal_experiment
from tests.support.fleets import relative_error
from tests.support.proxy import Proxy

EXPERIMENT = demo_experiment(data__clients=20, training__fraction=0.25, training__seed=7, training__rounds=1)


def first_update_and_run(operation, out, **options):
    first = change_in(operation(EXPERIMENT, out, **options))
    return first, operation(EXPERIMENT.changed({"training.rounds": 20}), out, **options)


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    return first_update_and_run(pocketfed.simulate, tmp_path_factory.mktemp("simulated"))


@pytest.mark.parametrize("broker", ["embedded", "mosquitto"])
def test_same_cohorts_same_first_update_same_accuracy(simulated, tmp_path, request, broker):
    url = request.getfixturevalue("mosquitto").url if broker == "mosquitto" else None
    first, run = first_update_and_run(pocketfed.rehearse, tmp_path / "run", broker=url)
    expected_first, expected = simulated
    assert [metrics.cohort for metrics in run.metrics()] == [metrics.cohort for metrics in expected.metrics()]
    assert len({metrics.cohort for metrics in run.metrics()}) > 15
    assert relative_error(first, expected_first) < 1e-3
    assert run.metrics()[19].test_accuracy == pytest.approx(expected.metrics()[19].test_accuracy, abs=0.005)


def test_with_no_test_set_devices_score_the_model_on_rows_they_held_back(mosquitto, tmp_path):
    experiment = unequal_experiment(tmp_path, (40, 90, 200), model="", data__test_path=None)
    fleet = pocketfed.rehearse(experiment, tmp_path / "fleet", broker=mosquitto.url).metrics()
    simulation = pocketfed.simulate(experiment, tmp_path / "simulation").metrics()
    for real, predicted in zip(fleet, simulation, strict=True):
        assert real.test_loss == pytest.approx(predicted.test_loss, rel=1e-4)
        assert vars(real.spread) == pytest.approx(vars(predicted.spread))
        assert real.spread.lowest <= real.test_accuracy <= real.spread.highest
    assert fleet[-1].spread.deviation > 0


@pytest.mark.long
@pytest.mark.parametrize("operation", ["simulate", "rehearse"])
def test_full_mnist_reaches_97_percent_within_the_papers_87_rounds(
    shared_data, mosquitto, tmp_path, operation
):
    data = {"data__name": "mnist", "data__dir": str(shared_data / "mnist"), "data__clients": 100}
    experiment = demo_experiment(
        **data, training__fraction=0.1, training__rounds=87, training__target_accuracy=0.97
    )
    options = {"broker": mosquitto.url} if operation == "rehearse" else {}
    rounds = getattr(pocketfed, operation)(experiment, tmp_path / "run", **options).metrics()
    print(operation, "reached", rounds[-1].test_accuracy, "in round", rounds[-1].round)
    assert rounds[-1].test_accuracy >= 0.97
    assert np.all([metrics.clients == 10 and metrics.rejected == 0 for metrics in rounds])


@pytest.mark.parametrize(
    "changes",
    [
        {"compression__level": "max"},
        {"compression__level": "safe", "data__holdout": 0.2},
        {"privacy__secure_aggregation": True},
    ],
    ids=["max", "safe", "secure"],
)
def test_the_simulators_bytes_are_within_three_percent_of_what_mosquitto_carries(
    mosquitto, tmp_path, changes
):
    experiment = demo_experiment(data__clients=20, training__fraction=0.5, training__rounds=10, **changes)
    simulated = pocketfed.simulate(experiment, tmp_path / "simulation").metrics()
    with Proxy(mosquitto.port, keep=lambda seen: seen.to_broker) as proxy:
        real = pocketfed.rehearse(experiment, tmp_path / "fleet", broker=proxy.url).metrics()
    for direction in "up", "down":
        carried = sum(len(seen.payload) for seen in proxy.seen if f"/{direction}/" in seen.topic)
        predicted = sum(getattr(metrics, f"bytes_{direction}") for metrics in simulated)
        print(direction, predicted / carried)
        assert predicted == pytest.approx(carried, rel=0.03)
    assert real[0].test_loss == pytest.approx(simulated[0].test_loss, rel=1e-3)
    assert real[-1].test_accuracy == pytest.approx(simulated[-1].test_accuracy, abs=0.03)
