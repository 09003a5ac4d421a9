"""What a release has stored must open in every later one. Never make tests/stored/ again: add to it."""

import dataclasses
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

import pocketfed
from pocketfed.core.records import with_values
from pocketfed.edge_client.plans import read_trained
from pocketfed.federated.runs.follow_up import read_follow_up
from pocketfed.runtime.plan import read_manifest, read_plan, update_plan
from tests.support.brokers import wait_until
from tests.support.fleets import finishes

STORED = Path(__file__).with_name("stored")


@pytest.fixture(params=sorted(STORED.iterdir()), ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


@pytest.mark.parametrize("holder", ["simulation", "fleet", "device"])
def test_its_model_predicts(stored, holder):
    labels = [line.rpartition(",")[2] for line in (stored / "data.csv").read_text().splitlines()[1:]]
    guesses = [
        prediction.label for prediction in pocketfed.predict(stored / "data.csv", model=stored / holder)
    ]
    assert sum(guess == label for guess, label in zip(guesses, labels, strict=True)) > 0.85 * len(labels)


def test_its_fleet_resumes(stored, mosquitto, commands):
    before = pocketfed.Run(stored / "fleet").metrics()
    devices = [
        commands.start(
            "device", "--id", name, "--data", data, "--state", stored / "device", "--broker", mosquitto.url
        )
        for name, data in pocketfed.split(stored, stored / "split").clients.items()
    ]
    wait_until(lambda: all("waiting for a coordinator" in device.log() for device in devices))

    def serve():
        return pocketfed.serve(stored / "plan", stored / "fleet", broker=mosquitto.url, rounds=4).metrics()

    def have_ended():
        """With the stored heartbeat of 0.2 s, a device on a busy machine can miss the final model."""
        return all(device.poll() is not None for device in devices) or serve() is None

    after = serve()
    wait_until(have_ended, seconds=120)
    for device in devices:
        finishes(device)
    assert after[:3] == before
    assert after[3].train_loss < before[0].train_loss
    assert pocketfed.status(stored / "fleet").rounds_done == 4


def test_its_simulation_resumes_and_is_packaged(stored):
    before = pocketfed.Run(stored / "simulation").metrics()
    run = pocketfed.simulate(
        pocketfed.read_experiment(stored).changed({"training.rounds": 4}), stored / "simulation"
    )
    assert run.metrics()[:3] == before
    assert run.metrics()[3].train_loss < before[0].train_loss
    assert run.plan().keras_version == pocketfed.Run(stored / "fleet").plan().keras_version
    pocketfed.package(run.path, stored / "app")
    assert (stored / "app" / "model.tflite").stat().st_size > 0
    packaged = keras.saving.load_model(stored / "app" / "model.keras")
    for found, trained in zip(packaged.get_weights(), run.best_weights(), strict=True):
        np.testing.assert_array_equal(found, trained)


@pytest.mark.parametrize("stored", [STORED / "format-1"], indirect=True)
def test_its_simulation_resumes_with_a_model_whose_compile_it_ignored(stored):
    reference = shutil.copytree(stored, stored.with_name("reference"))
    code = stored / "model.py"
    compiled = "\n    model.compile('lion', 'hinge')\n    return model\n"
    code.write_text(code.read_text().replace("return", "model =").rstrip() + compiled)
    # As if the run had begun with this code.
    unchanged = pocketfed.read_experiment(stored).changed({"model.use_compile": False})
    pocketfed.export(unchanged, stored / "again")
    manifest = pocketfed.Run(stored / "simulation").manifest()
    digest = read_manifest(stored / "again").origin.model_code
    folder, manifest = stored / "simulation" / "plan", with_values(manifest, {"origin.model_code": digest})
    update_plan(dataclasses.replace(read_plan(folder), manifest=manifest), folder)
    found, expected = (
        pocketfed.simulate(pocketfed.read_experiment(each, {"training.rounds": 4}), each / "simulation")
        for each in (stored, reference)
    )
    assert found.manifest().format == 1
    assert found.metrics()[3].train_loss == expected.metrics()[3].train_loss


def test_its_simulation_does_not_resume_with_another_model(stored):
    code = stored / "model.py"
    code.write_text(code.read_text().replace("Dense(4", "Dense(5"))
    with pytest.raises(pocketfed.PocketfedError, match=r"code has changed; the model's layout has changed"):
        pocketfed.simulate(stored, stored / "simulation")


@pytest.mark.parametrize("stored", [STORED / "format-2"], indirect=True)
def test_its_releases_and_its_personal_model_open(stored):
    assert "adapted to this device's data" in read_trained(stored / "device").description
    assert "which is release 2" in read_trained(stored / "forever").description
    pocketfed.rollback(stored / "forever")
    assert pocketfed.Predictor(stored / "forever").round == 1
    assert read_follow_up(pocketfed.Run(stored / "simulation")).unseen.summary.count > 0


@pytest.mark.parametrize("stored", [STORED / "format-1"], indirect=True)
def test_its_sweep_goes_on(stored):
    folders = sorted((stored / "sweep").glob("learning_rate=*"))
    before = [pocketfed.Run(folder).metrics() for folder in folders]
    experiment = pocketfed.read_experiment(stored, {"training.rounds": 4, "training.target_accuracy": 0.999})
    pocketfed.sweep(experiment, {"training.learning_rate": [0.1, 0.3]}, stored / "sweep", threads=1)
    after = [pocketfed.Run(folder).metrics() for folder in folders]
    assert [len(rounds) for rounds in after] == [4, 4]
    assert [rounds[:3] for rounds in after] == before
