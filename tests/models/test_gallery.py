"""Every model in examples/models exports as it is written, and learns its data."""

import json
import runpy
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest

from pocketfed.cli.main import main

GALLERY = Path(__file__).parents[2] / "examples" / "models"
NAMES = sorted(path.stem for path in GALLERY.glob("*.toml"))


@pytest.fixture(scope="module")
def gallery(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gallery") / "models"
    shutil.copytree(GALLERY, folder, ignore=shutil.ignore_patterns("data"))
    runpy.run_path(str(folder / "make_data.py"), run_name="__main__")
    return folder


@pytest.mark.long
@pytest.mark.parametrize("name", NAMES)
def test_exports(gallery, name, tmp_path):
    assert main(["export", str(gallery / f"{name}.toml"), "--out", str(tmp_path / "plan")]) == 0
    assert (tmp_path / "plan" / "model.tflite").is_file()


@pytest.mark.long
@pytest.mark.parametrize("name", NAMES)
def test_learns(gallery, name, tmp_path):
    experiment = gallery / f"{name}.toml"
    assert main(["simulate", str(experiment), "--out", str(tmp_path / "run")]) == 0
    last = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    if name == "forecaster":
        with np.load(gallery / tomllib.loads(experiment.read_text())["data"]["path"]) as data:
            repeating_the_last_reading = np.mean((data["y"] - data["x"][:, -1, :1]) ** 2)
        assert last["test_loss"] < repeating_the_last_reading / 2
    else:
        # ConvMixer trains on crops, but is scored on whole padded pictures that are shrunk. Chance is 0.25.
        assert last["test_accuracy"] > (0.75 if name == "convmixer" else 0.9)
