import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pocketfed import PocketfedError
from pocketfed.core.records import format_needed
from pocketfed.inputs.federation import write_split
from pocketfed.inputs.formats.time_blocks import Role, block_roles
from pocketfed.inputs.local import LocalData
from tests.support.data import assert_same, load, readings, spec_for


def log_lines(rows=3000, people=3):
    """Random walks, and a label that changes at moments of its own."""
    random = np.random.default_rng(1)
    walks, states = random.normal(size=(rows, 5)).cumsum(axis=0), (random.random(rows) < 0.04).cumsum() % 2
    times = np.datetime64("2025-06-01T00:00:00") + np.arange(rows) * 90
    lines = [
        f"{time},p{row * people // rows},{','.join(map(str, walk.round(4)))},{('off', 'on')[state]}\n"
        for row, (time, walk, state) in enumerate(zip(times, walks, states, strict=True))
    ]
    return ["at,who,a,b,c,d,e,state\n", *lines]


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log.csv").write_text("".join(log_lines()))
    return tmp_path / "log.csv"


WAYS = {
    "times, named": {"time": "at", "client": "who"},
    "times, dealt": {"time": "at", "drop": ("who",), "clients": 5},
    "order, named": {"drop": ("at",), "client": "who"},
    "order, dealt": {"drop": ("at", "who"), "clients": 5, "partition": "shards"},
}


def recall_of_nearest_row(federation):
    spec = spec_for(federation)
    train = [federation.client(name, spec) for name in federation.rows]
    held = [each for name in federation.rows if (each := federation.validation(name, spec))]
    x, y = (np.concatenate([getattr(each, part) for each in train]) for part in "xy")
    hits = [y[np.square(each.x[:, None] - x).sum(axis=2).argmin(axis=1)] == each.y for each in held]
    return np.concatenate(hits).mean()


@pytest.mark.parametrize("way", WAYS)
def test_recalling_neighbours_scores_near_chance(log, way):
    assert recall_of_nearest_row(load(path=log, label="state", **WAYS[way])) < 0.7
    assert recall_of_nearest_row(load(path=log, label="state", split="random", **WAYS[way])) > 0.85


@pytest.mark.parametrize("way", WAYS)
def test_a_device_with_a_split_file_has_the_simulated_clients_rows(log, tmp_path, way):
    federation = load(path=log, label="state", bins=4, **WAYS[way])
    spec = spec_for(federation)
    assert federation.schema.is_time_ordered
    for name, path in write_split(federation, tmp_path / "split").clients.items():
        local = LocalData(path).load(federation.schema, spec)
        assert_same(local.train, federation.client(name, spec))
        assert_same(local.validation, federation.validation(name, spec))
        assert len(local.validation)
        assert (np.diff(federation.rows[name]) > 0).all()


@pytest.mark.parametrize("way", ["times, named", "order, named"])
def test_no_row_changes_sides_as_a_log_grows_and_is_rotated(log, tmp_path, way):
    federation = load(path=log, label="state", **WAYS[way])
    schema, spec, (header, *lines) = federation.schema, spec_for(federation), log_lines()
    (folder := tmp_path / "device").mkdir()
    device, trained, validated = LocalData(folder), set(), set()
    for start in 0, 1000:
        for end in range(start + 250, start + 1001, 250):
            (folder / "now.csv").write_text("".join([header, *lines[start:end]]))
            split = device.load(schema, spec)
            trained |= {row.tobytes() for row in split.train.x}
            validated |= {row.tobytes() for row in split.validation.x} if split.validation else set()
        if not start:  # The device's own log, as it was written, is split as its rows in the sample were.
            assert_same(split.validation, federation.validation("p0", spec))
        (folder / "now.csv").rename(folder / f"old-{start}.csv")
    assert len(validated) > 300
    assert not trained & validated


@settings(max_examples=40)
@given(st.floats(0.05, 0.9), st.floats(1e-2, 1e6), st.floats(0, 2e9))
def test_blocks_hold_their_share_behind_a_gap(holdout, block, start):
    times = start + np.linspace(0, 20 * block / holdout, 20_000)
    roles = block_roles(times, block, holdout)
    assert (roles == Role.VALIDATION).mean() == pytest.approx(holdout, rel=0.06)
    assert {Role.TRAINING, Role.VALIDATION} <= set(roles[:2001].tolist())
    assert not (roles[1:] + roles[:-1] == 1)[roles[1:] != roles[:-1]].any()


def test_rows_that_are_unordered_or_only_sorted_by_class_are_split_as_ever(tmp_path):
    header, *lines = readings(600).splitlines(keepends=True)
    for name, rows in ("mixed", lines), ("sorted", sorted(lines, key=lambda line: line.split(",")[-1])):
        (tmp_path / f"{name}.csv").write_text("".join([header, *rows]))
        schema = load(path=tmp_path / f"{name}.csv", label="class", client="user", drop=("row_id",)).schema
        assert not schema.is_time_ordered
        assert format_needed(schema) == 1


def test_settings_that_would_do_nothing_are_refused(log):
    for data, message in (
        ({"split": "random", "block": 5.0}, "data.block has no use"),
        ({"split": "blocks", "holdout": 0.0}, "holdout above 0"),
        ({"date_order": "day-first"}, "without data.time"),
        ({"time": "who"}, "row 2, column 'who': 'p0' is not a date or a time"),
    ):
        with pytest.raises(PocketfedError, match=message):
            load(path=log, label="state", **data)
