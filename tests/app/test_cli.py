import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import pytest

import pocketfed
from pocketfed.cli import COMMANDS
from pocketfed.cli.main import main
from pocketfed.cli.options import Argument, CommandParser, Option, PageAddress
from pocketfed.commands.demo import QUICKSTART
from tests.support.fleets import POCKETFED

GOOD = (QUICKSTART / "experiment.toml").read_text()


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_a_function(command, capsys):
    with pytest.raises(SystemExit) as end:
        main([command, "--help"])
    assert end.value.code == 0
    assert f"usage: pocketfed {command}" in capsys.readouterr().out
    assert getattr(pocketfed, "init_broker" if command == "broker" else command).__doc__


@pytest.mark.parametrize(
    ("line", "experiment", "cause"),
    [
        (
            "simulate e.toml --out r",
            GOOD.replace("epochs", "epoch"),
            "'training.epoch'; did you mean 'epochs'?",
        ),
        ("simulate e.toml --out r", GOOD.replace("= 0.1", '= "0.1"'), "learning_rate must be a number"),
        ("simulate e.toml --out r", "[model\n", "e.toml: Expected ']'"),
        ("simulate e.toml --out r", "x = " + "[" * 5000, "e.toml: "),
        ("simulate e.toml --out r --set training.rate=1", GOOD, "unknown key 'training.rate'"),
        ("simulate e.toml --out r --set training.fraction=2", GOOD, "must be between 0 and 1"),
        ("simulate missing.toml --out r", "", "missing.toml: No such file"),
        ("export e.toml --out .", GOOD, "already exists"),
        ("split e.toml --out r", GOOD.replace('name = "mnist-sample"', 'path = "gone.npz"'), "gone.npz"),
        ("serve . --broker localhost --out r", "", "is not a plan"),
        (f"serve {QUICKSTART}/plan --broker localhost --out .", "", "holds other files"),
        (f"serve {QUICKSTART}/plan --out r", "", "--broker URL or --join FILE"),
        ("device --broker localhost --id a --data gone.npz", "", "gone.npz"),
        ("device --broker localhost --data e.toml", "", "give the device an id"),
        ("device --broker mqtt://me:hunter2@localhost --id a --data e.toml", "", "POCKETFED_PASSWORD"),
        ("device --join e.toml --data e.toml", GOOD, "not valid JSON"),
        ("status .", "", "not a run folder"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_gets_one_line_and_writes_nothing(tmp_path, monkeypatch, capsys, line, experiment, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "e.toml").write_text(experiment)
    assert main(line.split()) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message
    assert "hunter2" not in message
    assert [path.name for path in tmp_path.iterdir()] == ["e.toml"]


def test_a_mistyped_command_gets_a_suggestion(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["simulat"])
    assert "did you mean 'simulate'?" in capsys.readouterr().err


def test_simulate_prints_rounds_and_no_tensorflow_noise(tmp_path):
    (tmp_path / "models.py").write_text("raise SystemExit('the user\\'s module was imported')")
    line = [*POCKETFED, "simulate", QUICKSTART, "--out", "run", "--set", "training.rounds=2"]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("TF_")}
    done = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert [text.split(":")[0] for text in done.stderr.splitlines()] == ["round 1", "round 2"]
    assert done.stdout.startswith("run: accuracy 8")


def test_options_come_from_a_commands_signature():
    def command(
        folder: Annotated[str | Path, Argument("DIR", "a folder")],
        test_size: Annotated[int, Option("N", "a count")] = 3,
        drop: Annotated[Sequence[str], Option("COLUMN", "repeated")] = (),
        task: Annotated[Literal["a", "b"] | None, Option("TASK", "a choice")] = None,
        observer=None,
    ): ...

    def entry(page: PageAddress = "here", **options): ...

    def parse(line):
        parser = CommandParser()
        parser.add_command(command, entry)
        return vars(parser.parse_args(line.split()))

    defaults = {"folder": Path("f"), "test_size": 3, "drop": [], "task": None, "page": "here", "main": entry}
    assert parse("f") == defaults
    given = {"test_size": 5, "drop": ["x", "y"], "task": "b", "page": None}
    assert parse("f --test-size 5 --drop x --drop y --task b --no-page") == defaults | given
    for mistake in "", "f --test-size 0", "f --task c", "f --page a --no-page", "f --observer x":
        with pytest.raises(SystemExit, match="2"):
            parse(mistake)
