"""Runs the tutorial's own commands on small generated data."""

import contextlib
import csv
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from pocketfed import Run
from pocketfed.cli.main import main
from tests.support.backbones import MADE_UP_FEATURES, use_made_up_backbone
from tests.support.brokers import free_port
from tests.support.data import readings, write_photos

ROOT = Path(__file__).parents[2]
_, SIGNALS, TABLES, PHOTOS = re.split(r"(?m)^## ", (ROOT / "docs" / "tutorial.md").read_text())
# These run in this process, which saves importing TensorFlow for each.
NEEDS_TENSORFLOW = re.compile(r"(?m)^pocketfed ((?:simulate|export|rehearse|package) .*)\n")


@pytest.fixture
def follow(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(
        "PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}{os.pathsep}/usr/sbin"
    )

    def follow(section):
        script = "".join(re.findall(r"(?s)```sh\n(.*?)```", section)).replace("18830", str(free_port()))
        for at, part in enumerate(NEEDS_TENSORFLOW.split(script)):
            if at % 2:
                assert main(shlex.split(part)) == 0
                continue
            shell = subprocess.Popen(["bash", "-ec", part], start_new_session=True)
            try:
                assert shell.wait(180) == 0, part
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGKILL)

    return follow


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.mark.long
def test_a_sensor_log(follow, needs_mosquitto, capsys):
    follow(SIGNALS)

    simulation, fleet = Run("runs/wrist/simulation"), Run("runs/wrist/fleet")
    assert min(run.metrics()[-1].test_accuracy for run in (simulation, fleet)) > 0.95
    readings, answers = table("new.csv"), table("answers.csv")
    assert len(answers) > 500
    assert np.mean([row["prediction"] == readings[int(row["row"]) - 2]["activity"] for row in answers]) > 0.95
    capsys.readouterr()
    exec(re.search(r"(?s)```python\n(.*?)```", SIGNALS)[1], {})
    assert capsys.readouterr().out.split()[::2] == [row["prediction"] for row in answers]
    # The example does not resample, so on this uneven log its windows are not quite the same.
    ours, theirs = (
        Counter(row["prediction"] for row in answers),
        Counter(Path("app-answers.txt").read_text().split()),
    )
    assert theirs == pytest.approx(ours, abs=10)


def test_a_table(follow):
    header, rows = readings(240).split("\n", 1)
    attributes = "".join(f'@attribute "{name}" numeric\n' for name in header.split(",")[:-1])
    arff = f'@relation made_up\n\n{attributes}@attribute class{{ "Walking" }}\n\n@data\n'
    arff += rows.replace(",,", ",?,")
    Path("WISDM_ar_v1.1_transformed.arff").write_text(arff, newline="\r\n")
    follow(TABLES)

    assert Run("runs/activity/simulation").metrics()[-1].test_accuracy > 0.95
    answers = [row["prediction"] for row in table("runs/activity/answers.csv")]
    assert np.mean(np.equal(answers, [row["class"] for row in table("wisdm.csv")])) > 0.95
    assert Path("runs/activity/app-answers.txt").read_text().split() == answers


def test_fine_tuning(follow, monkeypatch):
    use_made_up_backbone(monkeypatch)
    write_photos(Path("photos"), 12)
    follow(PHOTOS)

    assert Run("runs/photos/fleet").manifest().model.size == MADE_UP_FEATURES * 3 + 3
    answers = table("runs/photos/answers.csv")
    assert np.mean([row["prediction"] == Path(row["file"]).parent.name for row in answers]) > 0.8
    ours = sorted((row["prediction"], float(row["confidence"])) for row in answers)
    theirs = sorted(line.split() for line in Path("runs/photos/app-answers.txt").read_text().splitlines())
    assert [(name, pytest.approx(float(chance), abs=2e-3)) for name, chance in theirs] == ours
