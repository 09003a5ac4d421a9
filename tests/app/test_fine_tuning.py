"""From `init` on photos to a trained model, with a made-up backbone and with the real one."""

import json
import shutil

import numpy as np
import pytest

from pocketfed import PocketfedError, export, init, predict, read_experiment, simulate
from pocketfed.inputs.federation import load_federation
from pocketfed.inputs.local import LocalData
from pocketfed.runtime.local_update import local_update
from pocketfed.runtime.plan import read_plan
from pocketfed.runtime.signatures import Runtime
from tests.support.backbones import MADE_UP_FEATURES, record_front_runs, use_made_up_backbone
from tests.support.data import COLOURS, readings, write_photos


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    experiment = read_experiment(init(folder, data=write_photos(folder / "photos", 12)).experiment)
    with pytest.MonkeyPatch.context() as patch:
        use_made_up_backbone(patch)
        runs = record_front_runs(patch)
        # Export runs the front too, and has ended by the time that a pool is made.
        from pocketfed.runtime import pool

        patch.setattr(pool, "FeatureCache", lambda size, make=pool.FeatureCache: runs.clear() or make(size))
        run = simulate(experiment.changed({"training.rounds": 8}), folder / "run", threads=2)
    return folder, run, len(runs)


def test_a_simulation_runs_the_front_once_for_each_photo(simulated):
    folder, run, runs = simulated
    assert run.manifest().schema.has_validation
    assert runs == 36
    federation = load_federation(read_experiment(folder))
    assert federation.client(next(iter(federation.sizes)), run.manifest().model).x.dtype == np.uint8
    new = write_photos(folder / "new", 1, seed=1)
    assert [each.label for each in predict(new, model=run.path)] == list(COLOURS)


def test_the_plan_is_of_format_2_and_holds_the_backbone_once(simulated):
    _, run, _ = simulated
    stored = json.loads((run.path / "plan" / "manifest.json").read_text())
    assert (stored["format"], stored["front_features"]) == (2, MADE_UP_FEATURES)
    kernel = max(run.plan().initial_weights, key=np.size)
    assert run.plan().model_graph.count(kernel.transpose(3, 0, 1, 2).tobytes()) == 1


def test_on_a_device_new_photos_cost_only_themselves(simulated, tmp_path, monkeypatch):
    folder, run, _ = simulated
    plan, runs = run.plan(), record_front_runs(monkeypatch)
    schema, spec, training = plan.manifest.schema, plan.manifest.model, plan.manifest.settings.training
    data = LocalData(shutil.copytree(folder / "photos", tmp_path / "photos"))
    runtime, weights = Runtime(plan.model_graph, spec), spec.flatten(plan.initial_weights)

    def front_runs_in_a_round():
        runs.clear()
        split = data.load(schema, spec)
        assert split.train.x.dtype == split.validation.x.dtype == np.uint8
        local_update(runtime, weights, split.train, training, schema, client="a", round_number=1)
        runtime.evaluate(weights, split.validation)
        return len(runs)

    assert [front_runs_in_a_round(), front_runs_in_a_round()] == [36, 0]
    for name in COLOURS:
        shutil.copy(write_photos(tmp_path / name, 1, seed=5) / name / "0.png", data.path / name / "00.png")
    (data.path / "red" / "2.png").unlink()
    assert front_runs_in_a_round() == 3


def test_init_takes_a_choice_of_backbone(tmp_path):
    photos = write_photos(tmp_path / "photos", 2)
    assert "resnet18" in init(tmp_path / "a", data=photos, backbone="resnet").model.read_text()
    assert "keras_hub" not in init(tmp_path / "b", data=photos, backbone="none").model.read_text()
    with pytest.raises(PocketfedError, match="mobilenet, resnet or none"):
        init(tmp_path / "c", data=photos, backbone="vgg")
    (tmp_path / "a.csv").write_text(readings(60))
    with pytest.raises(PocketfedError, match="needs a folder of photos"):
        init(tmp_path / "c", data=tmp_path / "a.csv", label="power", backbone="resnet")


def test_without_a_network_export_says_what_to_do(tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    starter = init(tmp_path, data=write_photos(tmp_path / "photos", 2))
    with pytest.raises(
        PocketfedError, match=r"^\S+model.py, line \d+: cannot download hf://.*--backbone none.*$"
    ):
        export(starter.experiment, tmp_path / "plan")


@pytest.mark.long
def test_the_real_backbone_exports_with_its_front(tmp_path):
    starter = init(tmp_path, data=write_photos(tmp_path / "photos", 2))
    try:
        export(starter.experiment, tmp_path / "plan")
    except PocketfedError as fault:
        if "cannot download" not in str(fault):
            raise
        pytest.skip("needs MobileNetV3 from Hugging Face")
    plan = read_plan(tmp_path / "plan")
    assert plan.manifest.front_features == 576
    assert len(plan.model_graph) < 1.1 * sum(weight.nbytes for weight in plan.initial_weights)
