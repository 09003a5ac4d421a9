"""What unedited `init` and `simulate` learn from tables that are awkward in the usual ways."""

import csv

import numpy as np
import pytest

import pocketfed

RANDOM = np.random.default_rng(3)


def write(path, columns):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def error_on_new_rows(folder, columns, new, **options):
    """Returns the mean squared error over the label's variance."""
    pocketfed.init(folder, data=write(folder / "a.csv", columns), label="y", **options)
    pocketfed.simulate(pocketfed.read_experiment(folder, {"training.rounds": 60}), folder / "run", threads=1)
    answers = [each.label for each in pocketfed.predict(write(folder / "b.csv", new), model=folder / "run")]
    return np.square(answers - new["y"]).mean() / new["y"].var()


def test_the_hour_and_a_column_with_glitches_and_markers_are_learned(tmp_path):
    def plant(start, rows):
        hours, load = start + np.arange(rows), RANDOM.uniform(100, 200, rows).round(2)
        y = 10 * np.sin(2 * np.pi * hours / 24).clip(0) + load / 8
        return {"at": np.datetime64("2026-03-01T00:00") + 60 * hours, "load": load, "y": y.round(3)}

    sample = plant(0, 600)
    sample["load"][5::100], sample["y"][7::12] = RANDOM.uniform(1e6, 1e7, 6), -999
    assert error_on_new_rows(tmp_path, sample, plant(600, 168)) < 0.05


def test_clients_with_levels_of_their_own_do_not_pull_the_model_about(tmp_path):
    def visits(rows):
        person, dose = np.repeat(np.arange(12), rows), RANDOM.normal(size=12 * rows)
        y = 12 * np.sin(2.0 * (person % 4)) + 3 * dose
        return {"person": person, "age": 40 + 3 * (person % 4), "dose": dose.round(3), "y": y.round(3)}

    assert error_on_new_rows(tmp_path, visits(60), visits(10), client="person") < 0.25


def test_a_run_that_began_split_row_by_row_resumes_so(tmp_path):
    walks = RANDOM.normal(size=(2, 300)).cumsum(axis=1).round(3)
    write(tmp_path / "a.csv", {"a": walks[0], "y": walks[1]})
    (tmp_path / "model.py").write_text(
        "import keras\ndef build(): return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])"
    )
    (tmp_path / "experiment.toml").write_text(
        '[model]\nfile = "model.py"\n[data]\npath = "a.csv"\nlabel = "y"\nclients = 2\n[training]\nrounds = 1'
    )
    experiment = pocketfed.read_experiment(tmp_path)
    pocketfed.simulate(experiment.changed({"data.split": "random"}), tmp_path / "run", threads=1)
    run = pocketfed.simulate(experiment.changed({"training.rounds": 2}), tmp_path / "run", threads=1)
    assert (run.metrics()[-1].round, run.manifest().format, run.manifest().schema.block) == (2, 1, None)
    with pytest.raises(pocketfed.PocketfedError, match="data has changed"):
        pocketfed.simulate(experiment.changed({"data.split": "blocks"}), tmp_path / "run", threads=1)
