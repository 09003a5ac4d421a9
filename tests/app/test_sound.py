import runpy
from pathlib import Path

import pocketfed
from pocketfed.core.experiment import as_experiment
from pocketfed.inputs.federation import load_federation
from pocketfed.inputs.local import LocalData
from tests.support.data import assert_same, spec_for
from tests.support.sounds import tone, write_tones

EXAMPLE = Path(__file__).parents[2] / "examples" / "sound" / "classify.py"


def test_sound_goes_from_init_to_a_packaged_model_that_takes_raw_samples(tmp_path, capsys):
    data = write_tones(tmp_path / "data", takes=10)
    starter = pocketfed.init(tmp_path, data=data, name_pattern="{label}_{client}_*")
    experiment = as_experiment(starter.experiment).changed({"training.rounds": 3})
    federation, shares = load_federation(experiment), pocketfed.split(experiment, tmp_path / "split").clients
    spec = spec_for(federation)
    assert list(shares) == ["ann", "bo"]
    assert_same(LocalData(shares["bo"]).load(federation.schema, spec).train, federation.client("bo", spec))

    pocketfed.simulate(experiment, tmp_path / "run", threads=1)
    predictor = pocketfed.Predictor(tmp_path / "run")
    answers = predictor(write_tones(tmp_path / "new", takes=1, rate=44100, seed=1))
    assert [answer.label for answer in answers] == ["high", "high", "low", "low"]
    assert [answer.label for answer in predictor([tone(400), tone(1800)])] == ["low", "high"]

    pocketfed.package(tmp_path / "run", tmp_path / "package")
    capsys.readouterr()
    recordings = str(data / "low_bo_0.wav"), str(data / "high_ann_1.wav")
    runpy.run_path(str(EXAMPLE))["main"](str(tmp_path / "package"), *recordings)
    assert capsys.readouterr().out.split() == ["low", "high"]
