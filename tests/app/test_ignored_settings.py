"""Nothing that a user sets is silently ignored."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest

from pocketfed import Run, read_experiment
from pocketfed.cli.main import main
from pocketfed.commands.demo import QUICKSTART
from pocketfed.core.files import to_json
from pocketfed.core.records import with_values
from pocketfed.sweeps.grid import cells_of
from tests.support.data import readings

START = 'model.name = "2nn"\ndata.path = "a.csv"\ndata.label = "power"\ndata.clients = 2\n'
SECURE = "privacy.secure_aggregation=true"


@pytest.fixture
def split(tmp_path, monkeypatch):
    def split(lines=(), changes=()):
        Path("experiment.toml").write_text(START + "\n".join(lines))
        shutil.rmtree("out", ignore_errors=True)
        return main(["split", ".", "--out", "out", *(f"--set={change}" for change in changes)])

    monkeypatch.chdir(tmp_path)
    Path("a.csv").write_text(readings(40))
    return split


@pytest.mark.parametrize(
    "command",
    [
        "init new --data a.csv --label A --label B",
        "init new --data a.csv --dec=. --decimal ,",
        "simulate . --out a --out b",
        "serve plan --out a --page 127.0.0.1:1 --page 127.0.0.1:2",
    ],
)
def test_an_option_given_twice_is_refused(split, capsys, command):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert "is given twice" in capsys.readouterr().err


@pytest.mark.parametrize("second", ["training.seed=2", "training={rounds=3}"])
def test_a_key_set_to_two_values_is_refused(split, capsys, second):
    assert split(changes=["training.seed=1", second]) == 1
    assert "'training.seed' two values" in capsys.readouterr().err
    assert split(changes=["training.seed=1", "training.seed = 1"]) == 0


@pytest.mark.parametrize(
    "lines",
    [
        ["data.alpha=0.1"],
        ["data.alpha=0.5", 'data.partition="shards"'],
        ["data.shards_per_client=3"],
        ["data.max_test_examples=5"],
        ["server.momentum=0.9"],
        ["training.proximal=0.1", 'training.batch_size="full"'],
        ["training.target_accuracy=0.9"],
        ["training.target_accuracy=0.9", 'model.task="regression"'],
        ["fleet.bounds=true", SECURE],
        ["fleet.quorum=0.9", SECURE],
        ["fleet.evaluators=5", "privacy.epsilon=1"],
        ["fleet.evaluators=5", "data.holdout=0"],
        ["privacy.delta=1e-5"],
    ],
    ids=" ".join,
)
def test_a_key_with_no_effect_is_refused(split, capsys, lines):
    assert (split(lines), split(changes=lines), split(lines[1:])) == (1, 1, 0)
    assert capsys.readouterr().err.count(f"{lines[0].partition('=')[0]} has no effect") == 2


def test_a_change_may_give_a_key_its_effect_or_take_it_away(split):
    assert split(["server.momentum=0.5"], ["server.optimizer=adam"]) == 0
    assert split(["server.momentum=0.5", 'server.optimizer="adam"'], ["server.optimizer=sgd"]) == 0
    assert read_experiment(".").changed({"server.optimizer": "sgd", "server.momentum": 0.9, "fleet": {}})


def test_a_sweep_may_vary_what_a_key_depends_on(tmp_path):
    grid = {"server.optimizer": ["sgd", "adam"], "server.momentum": [0.5, 0.8]}
    assert len(cells_of(read_experiment(QUICKSTART), grid, tmp_path)) == 4


def test_a_stored_run_that_holds_such_a_key_resumes_without_it(tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1", tmp_path / "stored")
    run = Run(stored / "simulation")
    manifest = run.manifest()
    manifest = dataclasses.replace(manifest, settings=with_values(manifest.settings, {"data.alpha": 0.1}))
    (run.path / "plan" / "manifest.json").write_bytes(to_json(manifest))
    assert main(["simulate", str(stored), "--out", str(run.path), "--set", "training.rounds=4"]) == 0
    assert len(run.metrics()) == 4


@pytest.mark.parametrize(
    ("y", "outputs"), [(np.arange(40) / 7, 1), (np.arange(40) % 2, 2)], ids=["quantity", "unscored"]
)
def test_a_target_accuracy_that_the_run_cannot_measure_is_refused(tmp_path, capsys, y, outputs):
    np.savez(tmp_path / "a.npz", x=np.arange(40.0).reshape(40, 1), y=y)
    layers = f"[keras.Input((1,)), keras.layers.Dense({outputs})]"
    (tmp_path / "model.py").write_text(f"import keras\ndef build(): return keras.Sequential({layers})\n")
    data = f'path = "a.npz"\nclients = 2\nholdout = {0.2 if outputs == 1 else 0}'
    (tmp_path / "experiment.toml").write_text(f'[model]\nfile = "model.py"\n[data]\n{data}\n')
    options = ["--out", str(tmp_path / "run"), "--set", "training.target_accuracy=0.9"]
    assert main(["simulate", str(tmp_path), *options]) == 1
    assert "training.target_accuracy has no effect" in capsys.readouterr().err
