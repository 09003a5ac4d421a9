"""A run knows its model by all that the model's code reads, and projects never share modules."""

import compileall
import hashlib
import json
import os
import shutil
import sys
import types

import numpy as np
import pytest

import pocketfed
from pocketfed.cli.main import main
from pocketfed.models.training.project import _syntax

MODEL = """
import json, os, sys
from pathlib import Path

import keras
import numpy as np
from parts.scales import IN_PACKAGE
from tree import Scaled  # Also the name of a package that TFF has imported.

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "common"))
import elsewhere

def build():
    from loose import in_build

    with open(HERE / "log.txt", "a") as log:
        print("built", file=log)
    factors = [IN_PACKAGE, in_build.VALUE, elsewhere.VALUE, float(os.getenv("MODEL_SCALE", "1"))]
    factors += [json.loads((HERE.parent / "config.json").read_text())["scale"]]
    factors += [np.loadtxt(HERE / "scale.txt")]
    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), Scaled(float(np.prod(factors)))])
"""
LAYER = """
import keras

@keras.saving.register_keras_serializable()
class Scaled(keras.layers.Layer):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def call(self, x):
        import in_call

        return x * self.factor * in_call.VALUE * 1
"""
HELPERS = {
    "project/tree.py": LAYER,
    "project/parts/scales.py": "IN_PACKAGE = 1",
    "project/loose/in_build.py": "VALUE = 1",
    "project/in_call.py": "VALUE = 1",
    "project/scale.txt": "1",
    "common/elsewhere.py": "VALUE = 1",
    "config.json": '{"scale": 1}',
}
EXPERIMENT = 'model.file = "model.py"\ndata = {path = "points.npz", clients = 2}\ntraining.rounds = 1'


def write_project(root):
    files = {
        "project/model.py": MODEL,
        "project/experiment.toml": EXPERIMENT,
        "project/parts/__init__.py": "",
    }
    for name, text in (files | HELPERS).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    x = np.random.default_rng(0).normal(size=(40, 2)).astype("f4")
    np.savez(root / "project/points.npz", x=x, y=(x[:, 0] > 0).astype(int))
    return root


def simulate(root, *more):
    return main(["simulate", str(root / "project"), "--out", str(root / "run"), *more])


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    root = write_project(tmp_path_factory.mktemp("begun"))
    assert simulate(root) == 0
    return root


@pytest.fixture
def root(begun, tmp_path):
    return shutil.copytree(begun, tmp_path / "moved")


@pytest.mark.parametrize("name", [*HELPERS, "MODEL_SCALE"])
def test_a_change_to_anything_that_the_model_reads_is_a_different_run(root, name, monkeypatch, capsys):
    if name in HELPERS:
        compileall.compile_dir(root, quiet=1)
        before = (root / name).stat()
        (root / name).write_text(HELPERS[name].replace("1", "2"))
        os.utime(root / name, ns=(before.st_atime_ns, before.st_mtime_ns))  # So the bytecode seems current.
    else:
        monkeypatch.setenv(name, "2")
    assert simulate(root) == 1
    assert "the model's code has changed" in capsys.readouterr().err


def test_comments_formatting_and_what_it_does_not_read_change_nothing(root, monkeypatch):
    for name, text in HELPERS.items():
        if not name.endswith(".txt"):
            (root / name).write_text(f"\n{text}\n" + "# A note.\n" * name.endswith(".py"))
    (root / "project/random.py").write_text("raise SystemExit")
    monkeypatch.setenv("UNRELATED", "2")
    assert simulate(root, "--set", "training.rounds=2") == 0
    assert len(pocketfed.Run(root / "run").metrics()) == 2


def test_a_second_project_gets_its_own_modules_and_leaves_the_programs(begun, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "in_call", ours := types.SimpleNamespace(VALUE=1))
    library, path = sys.modules["tree"], sys.path[:]
    (write_project(tmp_path) / "project/in_call.py").write_text("VALUE = 3")
    assert simulate(tmp_path) == 0
    first, second = (pocketfed.Run(root / "run").metrics()[0].train_loss for root in (begun, tmp_path))
    assert first != pytest.approx(second, rel=0.01)
    assert (sys.modules["in_call"], sys.modules["tree"], sys.path) == (ours, library, path)
    assert not {"parts", "loose", "elsewhere"} & set(sys.modules)


def test_a_run_that_knew_only_the_models_file_resumes_and_then_knows_the_rest(root):
    path = root / "run/plan/manifest.json"
    manifest = json.loads(path.read_text())
    manifest["origin"]["model_code"] = hashlib.sha256(_syntax(MODEL.encode()).encode()).hexdigest()
    path.write_text(json.dumps(manifest))
    assert simulate(root) == 0
    (root / "project/in_call.py").write_text("VALUE = 2")
    assert simulate(root) == 1
