"""Logs from `init` to `predict` and `package`: windows, forecasts and anomalies."""

import csv
import io
import itertools
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pocketfed
from pocketfed import PocketfedError, Predictor, read_experiment
from pocketfed.cli.main import main
from pocketfed.inputs.federation import load_federation, write_split
from pocketfed.inputs.local import LocalData
from pocketfed.runtime.model_spec import ModelSpec
from pocketfed.runtime.track_record import TrackRecord
from tests.support.brokers import Mosquitto
from tests.support.fleets import Commands

EXAMPLES = Path(__file__).parents[2] / "examples" / "signals"
START = 1_750_000_000


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*map(list, columns.values()), strict=True)])
    return path


def wave(count, length, seed=0):
    return (
        np.sin(np.arange(count) * 2 * np.pi / length) + np.random.default_rng(seed).normal(0, 0.05, count)
    ).round(3)


def motion(path, period=0.02):
    """Two people, whose rows alternate, each at three activities."""
    gait = np.repeat(["slow", "fast", "slow"], 1500)
    values = np.where(gait == "slow", wave(4500, 40), wave(4500, 9))
    times = (START + np.arange(4500) * period).round(3)
    return write(path, who=["a", "b"] * 4500, at=times.repeat(2), x=values.repeat(2), gait=gait.repeat(2))


def started(folder, **options):
    pocketfed.init(folder, **options)
    return load_federation(read_experiment(folder))


def spec_for(federation):
    sample = federation.sample()
    classes = len(federation.schema.label_names) or None
    task = "classification" if classes else "regression"
    return ModelSpec(
        tensors=(), task=task, input_shape=sample.x.shape[1:], label_shape=sample.y.shape[1:], classes=classes
    )


def same(ours, theirs):
    return ours is theirs is None or (np.array_equal(ours.x, theirs.x) and np.array_equal(ours.y, theirs.y))


def trained(folder, rounds, **options):
    pocketfed.init(folder, **options)
    return pocketfed.simulate(read_experiment(folder, {"training.rounds": rounds}), folder / "run", threads=1)


def example(name, run, log, monkeypatch, capsys):
    pocketfed.package(run.path, log.parent / "app")
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, str(log.parent / "app"), str(log)])
    capsys.readouterr()
    runpy.run_path(str(EXAMPLES / name))
    return [line.split() for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(
    ("period", "window", "length"),
    [(0.02, None, 128), (0.1, None, 32), (60, None, None), (60, 10, 10), (0.02, 1, None)],
)
def test_init_proposes_windows_for_a_fast_log(tmp_path, period, window, length):
    log = motion(tmp_path / "log.csv", period)
    schema = started(tmp_path, data=log, label="gait", client="who", window=window).schema
    assert (schema.window and (schema.window.length, schema.window.period)) == (length and (length, period))


def test_without_times_a_wave_is_a_signal_and_a_drift_is_not(tmp_path):
    label, drift = np.repeat(["p", "q"] * 2, 1000), np.random.default_rng(0).normal(size=4000).cumsum()
    for name, values in ("wave", wave(4000, 20)), ("drift", drift):
        log = write(tmp_path / f"{name}.csv", x=values, kind=label)
        assert (
            started(tmp_path / name, data=log, label="kind").schema.kind
            == ("table", "signal")[name == "wave"]
        )


@pytest.mark.parametrize("case", ["clients", "forecast", "anomaly", "file", "folder"])
def test_a_device_cuts_its_split_file_as_the_simulator_does(tmp_path, case):
    log = motion(tmp_path / "log.csv")
    for number, kind in itertools.product(range(4), ("slow", "fast")):
        write(tmp_path / "logs" / kind / f"{kind}_{number}.csv", x=wave(900, len(kind) * 5, number))
    options = {
        "clients": {"data": log, "label": "gait", "client": "who"},
        "forecast": {"data": log, "label": "x", "client": "who", "horizon": 4},
        "anomaly": {"data": log, "client": "who", "task": "anomaly"},
    }.get(case, {"data": tmp_path / "logs", "label_from": case, "window": 32})
    federation = started(tmp_path / "start", **options)
    spec = spec_for(federation)
    assert federation.schema.window and federation.is_validation.any()
    for name, path in write_split(federation, tmp_path / "split").clients.items():
        local = LocalData(path).load(federation.schema, spec)
        assert same(local.train, federation.client(name, spec))
        assert same(local.validation, federation.validation(name, spec))


def test_a_device_reads_only_what_was_appended(tmp_path):
    federation = started(tmp_path, data=motion(tmp_path / "log.csv"), label="gait", client="who")
    schema, spec, log = federation.schema, spec_for(federation), tmp_path / "growing.csv"
    text = write_split(federation, tmp_path / "split").clients["a"].read_bytes()
    log.write_bytes(text[:50_003])
    device = LocalData(log)
    first = device.load(schema, spec).train.x.blocks[0]
    for start, end in itertools.pairwise([50_003, 50_010, 77_777, len(text)]):
        with log.open("ab") as file:
            file.write(text[start:end])
        grown = device.load(schema, spec)
    assert grown.train.x.blocks[0] is first
    assert same(grown.train, federation.client("a", spec))
    assert same(grown.validation, federation.validation("a", spec))
    log.write_bytes(b"".join(text.splitlines(keepends=True)[:100]))
    with pytest.raises(PocketfedError, match="nowhere are there 128 readings in a row"):
        device.load(schema, spec)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "forecast"}, "--horizon"),
        ({"horizon": 5, "label": "y"}, "no column 'y'"),
        ({"label": "gait", "window": 2000}, "nowhere are there 2,000 readings"),
        ({"label": "gait", "task": "anomaly"}, "no use in anomaly detection"),
        ({"label": "gait", "window": 10**7}, "window must be between"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, options, message):
    with pytest.raises(PocketfedError, match=message):
        pocketfed.init(tmp_path, data=motion(tmp_path / "log.csv"), client="who", **options)


def test_a_log_from_r_needs_no_label_to_show_its_header(tmp_path):
    rows = (f'"{at + 1}",{value},{-value}\n' for at, value in enumerate(wave(900, 20)))
    (tmp_path / "log.txt").write_text('"up","down"\n' + "".join(rows))
    schema = started(tmp_path, data=tmp_path / "log.txt", horizon=2).schema
    assert ([column.name for column in schema.columns], schema.window.forecast) == (["up", "down"], (0, 1))


def test_whole_times_are_read_alike_throughout_a_long_log(tmp_path):
    times = START * 1000 + 20 * np.arange(40_000)
    log = write(tmp_path / "log.csv", at=times, x=wave(40_000, 20))
    federation = started(tmp_path, data=log, task="anomaly")
    read = np.concatenate([each.x[:, 0] for logs in federation.source.logs.values() for each in logs])
    assert np.array_equal(read, times / 1000)


def weather(path, count=1500, seed=0):
    warm, wet = 20 + 5 * wave(count, 24, seed), 1000 + 50 * wave(count, 15, seed + 1)
    return write(path, at=START + 3600 * np.arange(count), warm=warm, wind=wave(count, 7), wet=wet)


@pytest.fixture(scope="module")
def forecaster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forecast")
    return trained(folder, 15, data=weather(folder / "log.csv"), label="warm,wet", horizon=6)


def test_a_forecast_beats_the_last_value_in_each_column(forecaster, tmp_path, monkeypatch, capsys):
    log = weather(tmp_path / "later.csv", 300, seed=5)
    values, answers = np.loadtxt(log, delimiter=",", skiprows=1)[:, [1, 3]], Predictor(forecaster.path)(log)
    now, forecasts = np.array([each.row - 2 for each in answers[:-6]]), [each.label for each in answers]
    assert ((forecasts[:-6] - values[now + 6]).std(0) < 0.3 * (values[now] - values[now + 6]).std(0)).all()
    assert np.allclose(
        np.float64(example("forecast.py", forecaster, log, monkeypatch, capsys)), forecasts, atol=0.01
    )
    assert main(["evaluate", str(forecaster.path), "--data", str(log)]) == 0
    assert "the last value" in capsys.readouterr().out
    summary = forecaster.checkpoint().progress.best.summary
    assert summary.baseline_name == "the last value"
    assert summary.baselines["rmse"] == pytest.approx((values[6:] - values[:-6]).std(0).mean(), rel=0.05)


def test_live_readings_get_the_answers_of_the_file(forecaster, tmp_path, monkeypatch, capsys):
    log, predictor = weather(tmp_path / "later.csv", 80), Predictor(forecaster.path)
    expected, lines = [each.label for each in predictor(log)], log.read_bytes().splitlines(keepends=True)
    readings = list(csv.DictReader(log.read_text().splitlines()))
    assert np.allclose([each.label for row in readings for each in predictor.feed(row)], expected)
    assert np.allclose([each.label for each in predictor(readings)], expected)

    log.write_bytes(b"".join(lines[:33]))
    following = predictor.follow(log)
    answers = [next(following)]
    for line in lines[33:60]:
        with log.open("ab") as file:
            file.write(line)
        answers.append(next(following))
    assert np.allclose([each.label for each in answers], expected[:28])
    log.rename(tmp_path / "rotated.csv")
    log.write_bytes(b"".join(lines[:1] + lines[40:]))
    assert next(following).row == 33


def test_standard_input_is_answered_before_it_ends(forecaster, tmp_path):
    lines = weather(tmp_path / "later.csv", 32).read_bytes()
    command = [sys.executable, "-m", "pocketfed", "predict", forecaster.path, "--data", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(lines)
        process.stdin.flush()
        assert [process.stdout.readline().split(b",")[1] for _ in range(2)] == [b"row", b"33"]
    assert process.returncode == 0


def test_a_forecast_that_overshoots_is_damped():
    record, one = TrackRecord(horizon=2, outputs=3), np.ones(3)
    weights = [record.weigh(time, time * one, np.array([8.0, 1, -2])) for time in range(5)]
    assert weights[-1].tolist() == [0.25, 1, 0]


def machine(path, count, seed, *, broken=0):
    """In a broken row each value is usual by itself, but the two do not go together."""
    random = np.random.default_rng(seed)
    load = random.normal(size=count)
    heat = np.where(np.arange(count) < broken, -load, load) + random.normal(0, 0.1, count)
    return write(path, load=load.round(3), heat=heat.round(3), line=random.choice(["p", "q"], count))


def test_unusual_rows_are_found_without_labels(tmp_path, monkeypatch, capsys):
    run = trained(tmp_path, 15, data=machine(tmp_path / "log.csv", 3000, 0), task="anomaly")
    log = machine(tmp_path / "later.csv", 1100, 1, broken=100)
    answers = Predictor(run.path)(log)
    flagged = np.array([each.label == "anomaly" for each in answers])
    assert flagged[:100].mean() > 0.6 and 0 < flagged[100:].mean() < 0.03
    verdicts, scores = zip(*example("detect.py", run, log, monkeypatch, capsys), strict=True)
    assert list(verdicts) == [each.label for each in answers]
    assert np.allclose(np.float64(scores), [each.score for each in answers], rtol=1e-3)
    assert main(["predict", str(run.path), "--data", str(log), "--threshold", "0"]) == 0
    assert {row["prediction"] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))} == {"anomaly"}


def test_a_fleet_delivers_the_threshold_for_windows(tmp_path, monkeypatch, capsys, needs_mosquitto):
    times = (START + np.arange(6000) * 0.05).round(2)
    pocketfed.init(tmp_path, data=write(tmp_path / "log.csv", at=times, x=wave(6000, 12)), task="anomaly")
    experiment = read_experiment(tmp_path, {"training.rounds": 6, "data.clients": 2})
    pocketfed.export(experiment, tmp_path / "plan")
    with Mosquitto.open_to_all(tmp_path) as broker, Commands(tmp_path) as commands:
        files = pocketfed.split(experiment, tmp_path / "split").clients
        devices = [commands.device(name, path, "--broker", broker.url) for name, path in files.items()]
        run = pocketfed.serve(tmp_path / "plan", out=tmp_path / "run", broker=broker.url)
        assert [device.wait(60) for device in devices] == [0, 0]
    log = write(
        tmp_path / "later.csv", at=times[:1200], x=np.concatenate([wave(600, 12, 1), wave(600, 4, 2)])
    )
    predictor = Predictor(tmp_path / "state-0")
    assert predictor.threshold == pytest.approx(
        run.metrics()[run.best_round() - 1].scores["threshold"], rel=1e-5
    )
    answers = predictor(log)
    assert np.mean([(each.label == "anomaly") == (each.row > 601) for each in answers]) > 0.9
    assert main(["evaluate", str(tmp_path / "state-0"), "--data", str(log)]) == 0
    assert "contrast" in capsys.readouterr().out
    verdicts = [verdict for verdict, _ in example("detect.py", run, log, monkeypatch, capsys)]
    assert verdicts == [each.label for each in answers]


def test_the_best_round_is_not_the_one_that_copies_everything(tmp_path):
    pocketfed.init(tmp_path, data=machine(tmp_path / "log.csv", 1000, 0), task="anomaly", drop=["line"])
    (tmp_path / "model.py").write_text(
        "import keras\ndef build(): return keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])\n"
    )
    changes = {"training.rounds": 60, "training.learning_rate": 0.5, "server.optimizer": "sgd"}
    run = pocketfed.simulate(read_experiment(tmp_path, changes), tmp_path / "run", threads=1)
    best, last = run.metrics()[run.best_round() - 1], run.metrics()[-1]
    assert last.test_loss < best.test_loss / 10
    assert best.scores["contrast"] > 5 * last.scores["contrast"]


def test_under_privacy_there_are_scores_but_no_threshold(tmp_path):
    log = machine(tmp_path / "log.csv", 300, 0)
    pocketfed.init(tmp_path, data=log, task="anomaly")
    changes = {"training.rounds": 1, "privacy.secure_aggregation": True}
    run = pocketfed.simulate(read_experiment(tmp_path, changes), tmp_path / "run", threads=1)
    assert {each.label for each in Predictor(run.path)(log)} == {"unknown"}
    assert {each.label for each in Predictor(run.path, threshold=1)(log)} == {"normal", "anomaly"}
