from pathlib import Path

import pytest

from pocketfed.pages.report_page import run_names

E, B, SPLIT, ROUNDS = "training.epochs", "training.batch_size", "data.partition", "training.rounds"


@pytest.mark.parametrize(
    ("runs", "names"),
    [
        ({"only": {E: "1"}}, ["only"]),
        ({"a/run": {}, "b/run": {}, "b/other": {}}, ["a/run", "b/run", "other"]),
        ({"run1": {E: "1", B: "10"}, "run2": {E: "2", B: "10"}}, ["run1 (E=1)", "run2 (E=2)"]),
        (
            {"a": {E: "1", SPLIT: "iid"}, "b": {E: "1", SPLIT: "shards"}},
            ["a (partition=iid)", "b (partition=shards)"],
        ),
        ({"a": {E: "1", ROUNDS: "9"}, "b": {E: "5", ROUNDS: "3"}}, ["a (E=1)", "b (E=5)"]),
        ({"a": {ROUNDS: "9"}, "b": {ROUNDS: "3"}}, ["a (rounds=9)", "b (rounds=3)"]),
        ({"a": {}, "b": {"privacy.epsilon": "8"}}, ["a", "b (epsilon=8)"]),
    ],
)
def test_a_name_is_the_folder_and_the_settings_that_differ(runs, names):
    assert run_names([Path(folder) for folder in runs], list(runs.values())) == names


def test_of_many_differences_the_first_four_are_kept():
    settings = [{f"data.k{key}": str(run == 0) for key in range(9)} | {E: str(run + 1)} for run in range(3)]
    names = run_names([Path(name) for name in "abc"], settings)
    assert names[2] == "c (k0=False, k1=False, k2=False, k3=False)"
