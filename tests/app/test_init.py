import ast
import csv

import numpy as np
import pytest

from pocketfed import PocketfedError, read_experiment
from pocketfed.cli.main import main
from pocketfed.commands.init import init
from pocketfed.inputs.federation import load_federation
from tests.support.data import readings, write_photos

ROWS = 200
RANDOM = np.random.default_rng(0)


def start(folder, columns, **options):
    columns = {"signal": RANDOM.normal(size=ROWS), "y": RANDOM.choice(["a", "b"], ROWS)} | columns
    with (folder / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    starter = init(folder, data=folder / "a.csv", **{"label": "y"} | options)
    return read_experiment(starter.experiment).settings, " ".join(starter.findings)


def test_columns_that_would_mislead_are_left_out_and_no_others(tmp_path):
    rows = np.arange(ROWS)
    misleading = {
        "n": rows % 100,
        "shuffled": RANDOM.permutation(ROWS),
        "PassengerId": RANDOM.integers(10**6, size=ROWS),
        "day": [f"2024-03-0{row % 3 + 1}" for row in rows],
        "time_ms": np.cumsum(RANDOM.integers(1, 99, ROWS)),
        "remark": [f"note {row}" for row in rows],
        "version": ["v2"] * ROWS,
        "spare": [""] * ROWS,
    }
    useful = {
        "uv_index": RANDOM.uniform(0, 11, ROWS),
        "hour": rows % 24,
        "humid": RANDOM.integers(100, size=ROWS),
        "reaction time": RANDOM.uniform(0, 2, ROWS),
        "alarm": (rows == 77).astype(int),
        "ticked": RANDOM.choice(["x", ""], ROWS),
        "sensor_id": RANDOM.integers(4, size=ROWS),
        "children": RANDOM.choice(["0", "1", "2", "3+"], ROWS),
    }
    settings, said = start(tmp_path, misleading | useful)
    assert set(settings.data.drop) == set(misleading)
    assert settings.data.categories == ("sensor_id", "children")
    assert all(f"Left out {name!r}" in said for name in misleading)


def test_a_long_table_is_judged_on_more_than_its_first_rows(tmp_path):
    late = [
        f"{row},{row % 7},{'word' if row > 30_000 and row % 3 else ''}{',' * 9},{row % 2}"
        for row in range(40_000)
    ]
    (tmp_path / "a.csv").write_text("\n".join(["n,x,late," + ",".join("abcdefghi") + ",y", *late]))
    starter = init(tmp_path, data=tmp_path / "a.csv", label="y")
    assert "1 of numbers, 1 of categories ('late')" in " ".join(starter.findings)


@pytest.mark.parametrize(
    ("labels", "chosen", "task"),
    [
        (RANDOM.integers(3, size=ROWS) * 1.0, None, "classification"),
        (RANDOM.integers(3, size=ROWS) / 2, None, "regression"),
        (RANDOM.integers(90, size=ROWS), None, "regression"),
        (RANDOM.integers(30, size=ROWS), "classification", "classification"),
        (RANDOM.integers(5, size=ROWS), "regression", "regression"),
    ],
)
def test_classes_are_told_from_quantities(tmp_path, labels, chosen, task):
    assert start(tmp_path, {"y": labels}, task=chosen)[0].model.task == task


def test_it_points_out_a_likely_client_and_spellings_that_it_merges(tmp_path):
    _, said = start(tmp_path, {"user": np.arange(ROWS) // 50, "y": RANDOM.choice(["Up", "up", "down"], ROWS)})
    assert "If 'user' says whose row it is" in said
    assert "'Up', 'up' count as one" in said


def test_the_users_words_stay_text_in_what_it_writes(tmp_path):
    hostile = '"] x = """ \\ # {0} 😀'
    columns = {hostile: np.arange(ROWS), f"{hostile}!y": RANDOM.choice([hostile, "b"], ROWS)}
    settings, _ = start(tmp_path, columns, label=f"{hostile}!y")
    assert (settings.data.drop, settings.data.label) == ((hostile,), f"{hostile}!y")
    assert "😀" not in ast.unparse(ast.parse((tmp_path / "model.py").read_text()))


def test_the_experiment_finds_its_data_after_both_have_moved(tmp_path, monkeypatch):
    (tmp_path / "old").mkdir()
    monkeypatch.chdir(tmp_path / "old")
    (tmp_path / "old" / "a.csv").write_text(readings(60))
    assert main(["init", "runs/first", "--data", "a.csv", "--label", "CLASS", "--client", "user"]) == 0
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old").rename("new")
    assert list(load_federation(read_experiment("new/runs/first")).sizes) == ["1", "2", "3"]


def test_a_refusal_names_its_cause_and_writes_nothing(tmp_path):
    (tmp_path / "a.csv").write_text(readings(60))
    (tmp_path / "dirty.csv").write_text(readings(60) + "61,1,fast,0,7,gym,1,Sitting\n")
    np.savez(tmp_path / "hot.npz", x=RANDOM.normal(size=(60, 2)), y=np.eye(3)[np.arange(60) % 3])
    for part in "train", "test":
        write_photos(tmp_path / "photos" / part, 1)
    for data, label, message in (
        ("a.csv", None, "--label which column to predict: 'row_id', 'user'"),
        ("a.csv", "klass", "did you mean 'class'"),
        ("dirty.csv", "class", "row 62, column 'pace': 'fast' is not a number"),
        ("hot.npz", None, "one-hot"),
        ("hot.npz", "y", "label has no use with arrays"),
        ("photos", None, "train and test folders"),
        ("absent.csv", "class", "No such file"),
    ):
        with pytest.raises(PocketfedError, match=message):
            init(tmp_path / "out", data=tmp_path / data, label=label)
    assert not (tmp_path / "out").exists()
    (tmp_path / "model.py").write_text("mine")
    with pytest.raises(PocketfedError, match="already exists"):
        init(tmp_path, data=tmp_path / "a.csv", label="class")
    assert (tmp_path / "model.py").read_text() == "mine"


def test_a_column_is_judged_by_what_it_holds_and_not_by_its_name(tmp_path):
    rows, level = np.arange(2 * ROWS), RANDOM.uniform(0, 50, 2 * ROWS).round(2)
    days = RANDOM.uniform(0.5, 2, (4, 100)).cumsum(axis=1).ravel().round(3)
    columns = {"signal": RANDOM.normal(size=2 * ROWS), "index": level, "step": rows % 100, "time": days}
    columns |= {"score": rows, "unit": rows // 100, "y": days + level + RANDOM.normal(size=2 * ROWS)}
    assert start(tmp_path, columns, client="unit")[0].data.drop == ("score",)


@pytest.mark.parametrize("marker", [-200, -999.9, 9999, -1])
def test_a_marker_for_missing_is_found_in_inputs_and_in_the_label(tmp_path, marker):
    def marked(values, every):
        return np.where(np.arange(ROWS) % every == 3, marker, values.round(2))

    honest = {"depth": marked(RANDOM.normal(marker, 30, ROWS), 9), "sign": RANDOM.integers(-1, 2, ROWS)}
    columns = {"gas": marked(RANDOM.uniform(5, 40, ROWS), 11), "y": marked(RANDOM.uniform(2, 9, ROWS), 10)}
    settings, said = start(tmp_path, honest | columns)
    assert settings.data.missing == {"gas": (marker,), "y": (marker,)}
    assert f"Read {marker} as missing in 'gas', 'y'" in said
    examples = load_federation(read_experiment(tmp_path)).source.examples
    assert (len(examples), examples.y.min() >= 2, examples.y.max() <= 9) == (180, True, True)


def test_a_given_marker_may_be_a_word(tmp_path):
    gas = np.where(np.arange(ROWS) % 3, RANDOM.normal(size=ROWS).round(3).astype(str), "Err")
    _, said = start(tmp_path, {"gas": gas}, missing=["ERR"])
    assert "2 of numbers" in said
    assert "Rows with missing cells: 67" in said


def test_a_rare_class_is_weighed_and_its_causes_are_noted(tmp_path):
    hot, worn = np.arange(ROWS) % 33 == 1, np.arange(ROWS) % 33 == 9
    columns = {
        "hot": 1 * hot,
        "worn": 1 * worn,
        "night": RANDOM.integers(2, size=ROWS),
        "y": 1 * (hot | worn),
    }
    settings, said = start(tmp_path, columns)
    assert "Class shares: '0' 93.5%, '1' 6.5%." in said
    assert "Note: 'hot', 'worn' together give the label away" in said
    assert settings.training.class_weight is not None


def test_a_copy_or_the_parts_of_the_label_are_noted_and_nothing_else(tmp_path):
    parts = {name: RANDOM.integers(99, size=ROWS) for name in ("members", "guests")}
    total = sum(parts.values())
    for name, columns, note in (
        ("sum", parts | {"y": total}, "'members', 'guests' together give"),
        ("copy", {"other": np.sqrt(total), "y": total}, "'other' alone nearly gives"),
        ("none", parts | {"y": total + RANDOM.normal(0, 9, ROWS)}, ""),
    ):
        (tmp_path / name).mkdir()
        said = start(tmp_path / name, columns)[1]
        assert (said.count("Note:"), note in said) == (bool(note), True)


def test_separate_dates_and_clocks_become_one_time_after_a_question(tmp_path):
    hours = np.arange(ROWS)
    columns = {
        "d": [f"{hour // 24 + 1:02}/03/2026" for hour in hours],
        "t": [f"{at % 24}.00.00" for at in hours],
    }
    with pytest.raises(PocketfedError, match=r"day or the month come first in '01/03/2026'.*--date-order"):
        start(tmp_path, columns)
    settings, said = start(tmp_path, columns, date_order="day-first")
    assert settings.data.time == ("d", "t")
    assert "From the time in 't': hour." in said
    assert "'d' only orders the rows" in said
