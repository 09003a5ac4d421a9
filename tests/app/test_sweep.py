"""Sweeps of a small model, on this machine and on a loopback cluster."""

import csv
import socket
import tempfile

import distributed
import numpy as np
import psutil
import pytest

import pocketfed
from pocketfed.cli.main import main
from pocketfed.commands.sweep import sweep
from pocketfed.sweeps import archives, cluster
from pocketfed.sweeps.grid import RATE
from pocketfed.sweeps.scheduler import SweepObserver

EXPERIMENT = """
model.file = "model.py:build"
data = {path = "points.npz", clients = 4}
training = {rounds = 20, fraction = 0.5, target_accuracy = 0.9}
"""
MODEL = """
import keras
from sweep_width import WIDTH

def build():
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(WIDTH), keras.layers.Dense(3)])
"""
SLOW, GOOD, WILD = 0.0001, 0.02, 1e30
GRID = {RATE: [SLOW, GOOD, WILD]}


def write_project(folder, width=5):
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    y = random.integers(3, size=400)
    np.savez(folder / "points.npz", x=(3 * np.eye(4)[y] + random.normal(size=(400, 4))).astype("f4"), y=y)
    (folder / "experiment.toml").write_text(EXPERIMENT)
    (folder / "model.py").write_text(MODEL)
    (folder / "sweep_width.py").write_text(f"WIDTH = {width}")
    return folder


def rounds_of(result):
    return [
        [(each.test_loss, each.bytes_down) for each in trial_result.metrics]
        for trial_result in result.trial_results
    ]


class Segments(SweepObserver):
    def __init__(self, stop_after=None):
        self.started, self.stop_after = [], stop_after

    def stint_started(self, trial, rounds_done, until):
        self.started.append((trial.rates[RATE], rounds_done))

    def round_done(self, metrics):
        if metrics.round == self.stop_after:
            raise KeyboardInterrupt


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return write_project(tmp_path_factory.mktemp("project"))


@pytest.fixture(scope="module")
def swept(project):
    """A sweep that was interrupted and resumed, and the segments that the resumption took."""
    grid, resumed = {RATE: [GOOD, SLOW, WILD]}, Segments()
    with pytest.raises(KeyboardInterrupt):
        sweep(project, grid, project / "out", observer=Segments(stop_after=1))
    sweep(project, grid, project / "out", observer=resumed)
    (result,) = sweep(project, GRID, project / "out", observer=resumed)
    return result, resumed.started


def test_nothing_is_run_twice_or_past_the_target(swept):
    result, segments = swept
    slow, good, wild = result.trial_results
    assert segments == [(GOOD, 1), (SLOW, 0), (WILD, 0)]
    assert result.best is good
    assert 1 < good.rounds - 1 < result.rounds_to_target <= good.rounds == slow.rounds < 20
    assert "diverged in round 1" in wild.diverged


def test_results_csv_has_every_run(project, swept):
    with (project / "out" / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(float(row[RATE]), row["diverged"], row["best_in_cell"]) for row in rows] == [
        (SLOW, "false", "false"),
        (GOOD, "false", "true"),
        (WILD, "true", "false"),
    ]
    assert float(rows[0]["cell_rounds_to_target"]) == swept[0].rounds_to_target


def test_other_settings_or_data_are_refused(project, swept, tmp_path):
    with pytest.raises(pocketfed.PocketfedError, match=r"training\.epochs was 1, now 2"):
        sweep(pocketfed.read_experiment(project).changed({"training.epochs": 2}), GRID, project / "out")
    other = write_project(tmp_path)
    (other / "model.py").write_text(MODEL.replace("from sweep_width import WIDTH", "WIDTH = 5"))
    with pytest.raises(pocketfed.PocketfedError, match="the model's code has changed"):
        sweep(other, GRID, project / "out")


def test_the_command_prints_a_row_for_each_cell(project, capsys):
    options = "--vary training.batch_size=full,5 --set training.rounds=2 --set training.target_accuracy=1"
    assert main(["sweep", str(project), "--out", str(project / "sizes"), *options.split()]) == 0
    heading, full, five, best, _ = capsys.readouterr().out.splitlines()
    assert best.startswith("Best: training.batch_size=")
    assert heading.split()[:4] == ["batch_size", "rounds", "to", "target"]
    assert (full.split()[:2], five.split()[:2]) == (["full", ">2"], ["5", ">2"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--vary training.epochs", "KEY=A,B"),
        ("--vary training.seed=1 --seeds 2", "varied twice"),
        ("--vary training.epochs=1,,2", "must be a whole number"),
        ("--seeds 2", "not an empty folder"),
        ("--seeds 2 --cluster=", "address is empty"),
    ],
)
def test_mistakes_get_one_line(project, capsys, options, cause):
    assert main(["sweep", str(project), "--out", str(project), *options.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.fixture(scope="module")
def scheduler():
    with distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=2,
        processes=False,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # It serves HTTP even without a dashboard.
    ) as local:
        sockets = psutil.Process().net_connections()
        assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        yield local.scheduler_address


@pytest.fixture
def no_shared_disk(monkeypatch, tmp_path):
    """Workers fail if they are pointed at anything outside their own temporary folder."""
    disk = tmp_path / "worker"
    disk.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(disk))
    monkeypatch.setattr("pocketfed.commands.sweep.simulate", simulate_in_temporary_folder)
    yield
    assert not list(disk.glob("pocketfed-*"))


def simulate_in_temporary_folder(experiment, out, **options):
    settings = experiment.settings
    for path in out, experiment.locate(settings.model.file), experiment.locate(settings.data.path):
        assert path.is_relative_to(tempfile.gettempdir())
    return pocketfed.simulate(experiment, out, **options)


def test_a_cluster_gives_the_same_runs(project, swept, scheduler, no_shared_disk, monkeypatch, tmp_path):
    experiment = pocketfed.read_experiment(project).changed({"data.path": str(project / "points.npz")})
    # One round on its own first, so that a run also has to travel to the workers.
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cluster, "SEGMENT_SECONDS", 0.0)
        sweep(experiment, {RATE: [GOOD]}, tmp_path / "out", cluster=scheduler, observer=OneSegment())
    segments = Segments()
    (result,) = sweep(experiment, GRID, tmp_path / "out", cluster=scheduler, observer=segments)

    assert segments.started[0] == (GOOD, 1)
    assert result.rounds_to_target == swept[0].rounds_to_target
    for there, here in zip(rounds_of(result), rounds_of(swept[0]), strict=True):
        assert there[: len(here)] == here
    assert result.trial_results[2].diverged
    weights = (pocketfed.Run(each.best.trial.path).weights() for each in (result, swept[0]))
    assert all(np.array_equal(*pair) for pair in zip(*weights, strict=True))


class OneSegment(SweepObserver):
    def stint_started(self, trial, rounds_done, until):
        if rounds_done:
            raise KeyboardInterrupt


def test_workers_run_this_sweep_s_code_and_report_its_faults(scheduler, tmp_path):
    first, second = write_project(tmp_path / "first"), write_project(tmp_path / "second", width="1 / 0")
    sweep(first, {"training.rounds": [1]}, first / "out", cluster=scheduler)
    with pytest.raises(pocketfed.PocketfedError, match=r"on the cluster: .*model\.py, line 3: ZeroDivision"):
        sweep(second, {"training.rounds": [1]}, second / "out", cluster=scheduler)


def test_only_what_the_experiment_needs_is_sent(tmp_path, monkeypatch):
    project = write_project(tmp_path / "project")
    (project / "server.key").write_text("private")
    sources = archives.sources_of(pocketfed.read_experiment(project))
    archives.unpack(archives.pack_inputs(sources), tmp_path / "there")
    assert {path.name for path in tmp_path.glob("there/*/*")} == {"model.py", "sweep_width.py", "points.npz"}
    monkeypatch.setattr(archives, "MAX_ARCHIVE_BYTES", 1000)
    with pytest.raises(pocketfed.PocketfedError, match="is sent at most"):
        archives.pack_inputs(sources)


def test_a_missing_scheduler_is_named(project, monkeypatch, tmp_path):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.2)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(pocketfed.PocketfedError, match=f"cannot reach a Dask scheduler at '{address}'"):
            sweep(project, GRID, tmp_path / "out", cluster=address)
    assert not (tmp_path / "out").exists()


def test_a_private_sweep_given_more_rounds_ends_with_its_budget(project, tmp_path):
    class FewSegments(Segments):
        def stint_started(self, *segment):
            super().stint_started(*segment)
            assert len(self.started) == 1

    private = {"privacy.epsilon": 8, "training.fraction": 1, "training.target_accuracy": None}
    for rounds in 1, 3:
        experiment = pocketfed.read_experiment(project).changed(private | {"training.rounds": rounds})
        (result,) = sweep(experiment, {RATE: [GOOD]}, tmp_path, observer=FewSegments())
        assert result.best.rounds == 1


def test_a_cluster_is_sent_the_packages_beside_the_model(tmp_path):
    project = write_project(tmp_path / "project")
    for name in "parts/__init__.py", "parts/deep/blocks.py", "parts/key.pem", "venv/library.py":
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).touch()
    archives.unpack(archives.pack_inputs((("model.file", project / "model.py"),)), tmp_path / "sent")
    sent = {file.name for file in (tmp_path / "sent").rglob("*") if file.is_file()}
    assert sent == {"model.py", "sweep_width.py", "__init__.py", "blocks.py"}
