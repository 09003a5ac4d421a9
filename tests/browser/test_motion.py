import dataclasses

import numpy as np
import pytest

from pocketfed.commands.demo import GESTURES
from pocketfed.core.errors import PocketfedError
from pocketfed.edge_client.browser.motion import as_rows, as_table, why_not_sensed
from pocketfed.edge_client.browser.own_data import OwnData
from pocketfed.runtime.local_update import local_update
from pocketfed.runtime.plan import read_manifest, read_plan
from pocketfed.runtime.schema import Column, Scaling
from pocketfed.runtime.signatures import Runtime

MANIFEST = read_manifest(GESTURES)


def reading(*names):
    return dataclasses.replace(MANIFEST.schema, columns=tuple(Column(name, Scaling()) for name in names))


def test_columns_find_their_sensor_and_axis():
    expected = {
        "x": 1,
        "Accel Y": 2,
        "z-acc": 3,
        "linear_x": 4,
        "userAcceleration.z": 6,
        "gx": 7,
        "GYRO_Z": 9,
    }
    assert as_rows([range(10)], reading(*expected)) == [{"time": 0} | expected]


def test_a_sensor_that_phones_or_this_phone_lack_is_named():
    assert "'mag_x'" in why_not_sensed(reading("x", "mag_x"))
    with pytest.raises(PocketfedError, match="no sensor for 'gyro_x'"):
        as_rows([[0, 1, 2, 3, *[None] * 6]], reading("x", "gyro_x"))


def test_every_recording_of_the_demo_has_windows_to_train_on_and_to_validate(tmp_path):
    random = np.random.default_rng(0)
    for at, start in enumerate(random.uniform(1.7e9, 1.9e9, 30)):
        readings = np.column_stack([start + np.arange(601) / 60, random.normal(size=(601, 9))]).tolist()
        data = OwnData(tmp_path / str(at))
        data.add_recording("tilt", as_table(readings, "tilt", MANIFEST.schema))
        split = data.examples.load(MANIFEST.schema, MANIFEST.model)
        assert split.train and split.validation
        assert set(split.train.y.tolist()) == {MANIFEST.schema.label_names.index("tilt")}


def test_names_stay_inside_the_folder_and_recordings_never_replace_each_other(tmp_path):
    data = OwnData(tmp_path / "data")
    data.add("../.log.csv", b"")
    for _ in range(2):
        data.add_recording("up/down-1", b"")
    assert [path.name for path in tmp_path.iterdir()] == ["data"]
    assert sorted(str(each["label"]) for each in data.summary(None)["files"]) == ["None", *["up/down-1"] * 2]


def test_the_demo_learns_each_new_gesture_in_one_round(tmp_path):
    """A fleet rests after a few rounds without a release, so a slow learner would never be released."""
    plan, data, times = read_plan(GESTURES), OwnData(tmp_path), np.arange(601) / 60
    runtime, weights = Runtime(plan.model_graph, MANIFEST.model), MANIFEST.model.flatten(plan.initial_weights)
    for number, (label, size, speed) in enumerate([("shake", 9, 17), ("still", 0.1, 40), ("tilt", 4, 4)], 1):
        moves = [1, 3, 9] + size * np.sin(speed * times[:, None] + np.arange(3))
        readings = np.column_stack([1.7e9 + 60 * number + times, moves]).tolist()
        data.add_recording(label, as_table(readings, label, MANIFEST.schema))
        split, training = data.examples.load(MANIFEST.schema, MANIFEST.model), MANIFEST.settings.training
        update = local_update(
            runtime, weights, split.train, training, MANIFEST.schema, client="phone", round_number=number
        )
        weights = weights + update.delta
        assert runtime.evaluate(weights, split.validation)["correct"].mean() > 0.9
