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
