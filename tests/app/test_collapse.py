"""A run on real data whose accuracy collapses delivers the model from before that."""

import csv
import runpy
from pathlib import Path

import numpy as np

import pocketfed
from pocketfed.cli.main import main
from tests.support.fleets import finishes

EXAMPLES = Path(__file__).parents[2] / "examples" / "activity"
MODEL = """
from keras import Input, Sequential
from keras.layers import Dense, Dropout

def build():
    hidden = [Dense(128, "relu"), Dropout(0.2), Dense(128, "relu"), Dropout(0.2)]
    return Sequential([Input([42]), *hidden, Dense(6)])
"""
# The rate is too high for four devices and a server with momentum.
EXPERIMENT = """
model.file = "model.py"
server.optimizer = "momentum"
fleet.heartbeat = 3
compression.level = "safe"

[data]
path = "{table}"
label = "class"
client = "user"
drop = ["UNIQUE_ID", "XAVG"]
max_clients = 4
split = "random"

[training]
rounds = 100
fraction = 1
epochs = 2
batch_size = 16
learning_rate = 0.3
learning_rate_decay = 0.99
"""


def test_devices_predict_and_package_all_get_the_best_round(
    shared_data, mosquitto, commands, tmp_path, capsys
):
    def run(*arguments):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr()

    table, project = shared_data / "wisdm" / "wisdm.csv", tmp_path / "project"
    project.mkdir()
    (project / "model.py").write_text(MODEL)
    (project / "experiment.toml").write_text(EXPERIMENT.format(table=table.as_posix()))
    run("export", project, "--out", tmp_path / "plan")
    run("split", project, "--out", tmp_path / "split")
    files = sorted((tmp_path / "split" / "clients").iterdir())
    devices = [commands.device(path.stem, path, "--broker", mosquitto.url) for path in files]
    said = run(
        "serve", tmp_path / "plan", "--broker", mosquitto.url, "--out", tmp_path / "run", "--no-page"
    ).out
    for device in devices:
        finishes(device)

    fleet = pocketfed.Run(tmp_path / "run")
    accuracies, best = [metrics.test_accuracy for metrics in fleet.metrics()], fleet.best_round()
    assert accuracies[best - 1] > max(accuracies) - 0.03 > accuracies[-1] + 0.1
    assert f"in round {best}, the best" in said
    truth = [row["class"] for row in csv.DictReader(files[0].open())]
    assert f"the model of round {best}," in run("package", fleet.path, "--out", tmp_path / "app").err
    runpy.run_path(str(EXAMPLES / "classify.py"))["main"](tmp_path / "app", files[0])
    packaged = capsys.readouterr().out.split()
    assert np.mean(np.equal(packaged, truth)) > accuracies[-1] + 0.1
    for holder in fleet.path, tmp_path / f"state-{files[1].stem}":
        answers = csv.DictReader(run("predict", holder, "--data", files[0]).out.splitlines())
        assert [row["prediction"] for row in answers] == packaged
