"""The paper's presets, and `pocketfed paper` on the bundled sample of MNIST."""

import subprocess
import sys
from pathlib import Path

import pytest

from pocketfed import PocketfedError
from pocketfed.cli.main import main
from pocketfed.commands.paper import paper
from pocketfed.paper_tables.comparison import comparison_table
from pocketfed.paper_tables.presets import TABLES, cell_for, chosen_entries, rates_for

SMALL = {"data.name": "mnist-sample", "data.clients": 20, "training.target_accuracy": 0.7}


def test_every_preset_is_a_valid_experiment_with_a_folder_of_its_own():
    folders = {}
    for entry in (entry for entries in TABLES.values() for entry in entries):
        (trial,) = cell_for(entry, rates_for(entry, 1), {}, Path()).trials
        settings = trial.experiment.changed({"training.rounds": 1}).settings
        assert folders.setdefault(trial.path, settings) == settings
        assert trial.training.rounds >= max(filter(None, entry.reported or ()), default=1)
    # The C = 0.1 rows of the two tables that vary C are also in the other tables.
    assert len(folders) == 18 + 20 + 18 + 20 + 12 + 3 - 8


def test_rates_are_a_third_of_a_decade_apart_and_a_wider_grid_keeps_the_narrow_one():
    (entry,) = chosen_entries("shakespeare", ["E=5,B=10,non-iid"])
    assert rates_for(entry, 3) == [1.47, 0.682, 3.17] == rates_for(entry, 11)[:3]
    assert len(set(rates_for(entry, 11))) == 11


def test_cells_are_picked_by_any_of_the_conditions():
    entries = chosen_entries("2nn-clients", ["c=1.0, b=10", "C=0,B=full,iid"])
    assert [entry.reported for entry in entries] == [(1455,), (70,), (380,)]


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("cifar", {}, "did you mean 'cifar10'"),
        ("2nn", {"only": ["E=3"]}, "no cell of 2nn is 'E=3'"),
        ("2nn", {"rates": 1000}, "between 1 and 25"),
        ("2nn", {"rates": [float("nan")]}, "learning_rate must be"),
        ("2nn", {"action": "plan"}, "action must be"),
    ],
)
def test_mistakes_are_named(tmp_path, name, options, cause):
    with pytest.raises(PocketfedError, match=cause):
        paper(name, tmp_path / "out", **options)


def test_showing_a_table_needs_no_tensorflow_and_writes_nothing(tmp_path):
    code = "import sys; from pocketfed.cli.main import main; main(); sys.exit('tensorflow' in sys.modules)"
    command = [sys.executable, "-P", "-c", code, "paper", "cnn", "--out", "out", "--show"]
    lines = subprocess.run(
        command, cwd=tmp_path, check=True, capture_output=True, text=True
    ).stdout.splitlines()
    assert lines[1].split()[:8] == ["0.1", "1", "full", "iid", "99%", "626", "not", "run"]
    assert sum("not run" in line for line in lines) == 18
    assert not list(tmp_path.iterdir())


def test_the_estimate_comes_first_and_fedavg_beats_fedsgd(tmp_path, capsys):
    options = "--only E=1,B=10,iid --only E=1,B=full,iid --rates 0.1 --threads 1"
    options = options.split() + [f"--set={key}={value}" for key, value in SMALL.items()]
    assert main(["paper", "2nn", "--out", str(tmp_path), *options]) == 0
    printed = capsys.readouterr()
    assert printed.err.startswith("2 runs to do: about ")

    fedsgd, fedavg = paper(
        "2nn", tmp_path, only=["E=1,B=10,iid", "E=1,B=full,iid"], rates=[0.1], changes=SMALL, action="show"
    )
    ratio = fedsgd.measured[0.7] / fedavg.measured[0.7]
    assert ratio > 3
    assert f"{ratio:.1f}x" in printed.out.splitlines()[2]
    assert "1,468" not in printed.out  # That is the paper's figure for 97%, not for this target.


def test_the_central_baseline_counts_minibatches(tmp_path):
    changes = {**SMALL, "model.name": "2nn", "data.clients": 1}
    (central,) = paper("cifar10", tmp_path, only=["C=central"], rates=[0.02], changes=changes)
    assert central.measured[0.7] == pytest.approx(40 * central.result.rounds_to_target)
    assert f"{central.measured[0.7]:,.0f}" in comparison_table([central])[1]
