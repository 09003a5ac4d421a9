"""Scores as a user meets them, on a table in which each person's readings have an offset of their own."""

import csv
import json
import subprocess
import sys

import numpy as np
import pytest

import pocketfed
from pocketfed.cli.main import main
from pocketfed.federated.personalization import personalize
from pocketfed.federated.runs.follow_up import FOLLOW_UP, read_follow_up
from pocketfed.inputs.federation import load_federation
from pocketfed.runtime.signatures import Runtime
from tests.support.scores import by_scikit_learn

MODEL = """
import keras

def build():
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(16, "relu"), keras.layers.Dense(3)])
"""
EXPERIMENT = """
[model]
file = "model.py"
[data]
path = "people.npz"
[training]
rounds = 12
fraction = 1
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("people"), np.random.default_rng(0)
    people, y = np.arange(1200) % 4, random.choice(3, 1200, p=[0.5, 0.3, 0.2])
    x = random.normal(size=(1200, 3)) * 0.3
    x[:, 0] += y + np.array([-0.6, -0.2, 0.2, 0.6])[people]
    np.savez(folder / "people.npz", x=np.float32(x), y=y, client=people.astype(str))
    np.savez(folder / "noise.npz", x=np.float32(x), y=random.permutation(y))
    (folder / "model.py").write_text(MODEL)
    (folder / "experiment.toml").write_text(EXPERIMENT)
    return folder


@pytest.fixture(scope="module")
def run(folder):
    return pocketfed.simulate(folder, folder / "run", threads=1)


def reference(run, folder):
    plan, federation = run.plan(), load_federation(pocketfed.read_experiment(folder))
    sets = [federation.validation(name, plan.manifest.model) for name in federation.sizes]
    x, y = np.concatenate([each.x for each in sets]), np.concatenate([each.y for each in sets])
    return by_scikit_learn(
        y, Runtime(plan.model_graph, plan.manifest.model).infer(run.checkpoint().weights, x)
    )


def test_a_simulation_and_a_fleet_record_scikit_learns_figures_and_like_bytes(run, folder, mosquitto):
    fleet = pocketfed.rehearse(folder, folder / "fleet", broker=mosquitto.url, page=None)
    for each in run, fleet:
        assert each.metrics()[-1].figures == reference(each, folder)
    for key in "bytes_up", "bytes_down":  # A busy machine adds heartbeats to some rounds.
        simulated, real = (np.median([getattr(m, key) for m in each.metrics()]) for each in (run, fleet))
        assert simulated == pytest.approx(real, rel=0.03)


def test_the_last_line_names_unseen_clients_and_the_gain_and_resuming_repeats_neither(run, folder, capsys):
    found, written = read_follow_up(run), (run.path / FOLLOW_UP).stat().st_mtime_ns
    assert (len(found.unseen.clients), found.unseen.summary.count) == (1, 300)
    own = found.personalization
    assert own.personalized.figures["accuracy"] > own.shared.figures["accuracy"] + 0.1
    assert main(["simulate", str(folder), "--out", str(run.path)]) == 0
    line = capsys.readouterr().out
    assert run.scores().text() in line
    assert f"on 1 client never trained on: {found.unseen.summary.text()}" in line
    assert "personalised: accuracy" in line
    assert "does not beat" not in line
    assert (run.path / FOLLOW_UP).stat().st_mtime_ns == written


def test_a_run_that_learns_nothing_says_so_and_does_not_stop_at_a_low_target(folder, tmp_path, capsys):
    changes = "data.path=noise.npz", "data.clients=4", "training.rounds=3", "training.target.accuracy=0.3"
    options = [word for change in changes for word in ("--set", change)]
    assert main(["simulate", str(folder), "--out", str(tmp_path / "run"), *options]) == 0
    out, err = capsys.readouterr()
    assert "does not beat its baseline (the commonest class)" in out
    assert "the baseline meets the target too" in out
    assert err.count("(baseline ") == 3
    page = pocketfed.report(tmp_path / "run", tmp_path / "report", images=False).page.read_text()
    for text in "does not beat its baseline", "30% not reached", "Confusion matrix", 'class="baseline"':
        assert text in page


def test_evaluate_gives_the_same_figures_without_tensorflow(run, folder, capsys):
    data = folder / "people.npz"
    blocked = "import sys; sys.modules.update(dict.fromkeys(['tensorflow', 'keras', 'matplotlib', 'jinja2']))"
    command = [sys.executable, "-c", f"{blocked}; from pocketfed.cli.main import main; sys.exit(main())"]
    printed = json.loads(subprocess.check_output([*command, "evaluate", run.path, "--data", data, "--json"]))
    chances = np.array([each.outputs for each in pocketfed.predict(data, model=run.path)])
    assert printed["figures"] == by_scikit_learn(np.load(data)["y"], chances)
    assert printed["beats_baseline"] is True
    assert main(["evaluate", str(run.path), "--data", str(folder / "noise.npz")]) == 0
    assert "does not beat its baseline" in capsys.readouterr().out.splitlines()[-1]


def test_a_personalised_model_that_is_worse_is_not_returned(run, folder):
    plan, federation = run.plan(), load_federation(pocketfed.read_experiment(folder))
    spec, weights = plan.manifest.model, run.checkpoint().best_weights
    train, validation = federation.client("0", spec), federation.validation("0", spec)
    mislabelled = type(train)(train.x, (train.y + 1) % 3)
    good, bad = (
        personalize(Runtime(plan.model_graph, spec), plan.manifest, weights, rows, validation, client="0")
        for rows in (train, mislabelled)
    )
    assert (good.weights is None, bad.weights is None) == (False, True)
    assert bad.score.figures == bad.before.figures


def test_compare_scores_all_four_on_the_same_rows(run, folder, tmp_path):
    found = pocketfed.compare(folder, tmp_path, threads=1)
    np.testing.assert_array_equal(found.run.checkpoint().weights, run.checkpoint().weights)
    assert {each.count for each in found.scores.values()} == {run.scores().count}
    accuracy = {
        row["model"]: float(row["accuracy"]) for row in csv.DictReader(found.table.read_text().splitlines())
    }
    assert accuracy["federated"] == pytest.approx(run.scores().figures["accuracy"])
    # No one model can know whose offset a row has.
    assert accuracy["baseline"] < min(accuracy["federated"], accuracy["central"])
    assert max(accuracy["federated"], accuracy["central"]) < min(
        accuracy["each client alone"], accuracy["personalised"]
    )
    assert found.figure.read_bytes().startswith(b"\x89PNG")
