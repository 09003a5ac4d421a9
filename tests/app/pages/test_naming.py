from pathlib import Path

import pytest

from pocketfed.pages.naming import run_names

E, B, SPLIT, ROUNDS = "training.epochs", "training.batch_size", "data.partition", "training.rounds"
RATE = "training.learning_rate"


@pytest.mark.parametrize(
    ("runs", "names"),
    [
        ({"only": {E: "1"}}, ["only"]),
        ({"a/run": {}, "b/run": {}, "b/other": {}}, ["a/run", "b/run", "other"]),
        ({"run1": {E: "1", B: "10"}, "run2": {E: "2", B: "10"}}, ["run1 (E=1)", "run2 (E=2)"]),
        ({"E1-iid": {E: "1", SPLIT: "iid"}, "e5-shards": {E: "5", SPLIT: "shards"}}, ["E1-iid", "e5-shards"]),
        ({"epochs=1": {E: "1", B: "full"}, "E5": {E: "5", B: "10"}}, ["epochs=1 (B=full)", "E5 (B=10)"]),
        (
            {"rate=1.0": {RATE: "1"}, "learning_rate=1e-05": {RATE: "1e-05"}},
            ["rate=1.0", "learning_rate=1e-05"],
        ),
        ({"E10": {E: "1"}, "E5": {E: "5"}}, ["E10 (E=1)", "E5 (E=5)"]),
        ({"a": {E: "1", ROUNDS: "9"}, "b": {E: "5", ROUNDS: "3"}}, ["a (E=1)", "b (E=5)"]),
        ({"a": {ROUNDS: "9"}, "b": {ROUNDS: "3"}}, ["a (rounds=9)", "b (rounds=3)"]),
        ({"a": {}, "b": {"privacy.epsilon": "8"}}, ["a", "b (epsilon=8)"]),
    ],
)
def test_a_name_adds_what_the_folder_does_not_tell(runs, names):
    assert run_names([Path(folder) for folder in runs], list(runs.values())) == names


def test_of_many_differences_the_telling_ones_are_kept():
    settings = [{f"data.k{key}": str(run == 0) for key in range(9)} | {E: str(run + 1)} for run in range(3)]
    names = run_names([Path(name) for name in "abc"], settings)
    assert names[2] == "c (k0=False, k1=False, k2=False, E=3)"
