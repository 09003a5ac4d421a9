import re
import subprocess
import sys

import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from pocketfed.cli.main import main
from pocketfed.commands.report import report
from pocketfed.federated.runs.folder import Run
from tests.app.pages.runs import HOSTILE, PRIVATE, append, make_run, metrics_line


def summary(page):
    """The summary table, as a dictionary for each run."""
    table = re.search(r'id="summary".*?</table>', page.read_text("utf-8"), re.DOTALL)[0]
    heading, *rows = (
        [re.sub("<.*?>", "", cell) for cell in re.findall(r"<t[hd]\b.*?</t[hd]>", row)]
        for row in table.split("<tr")[1:]
    )
    return [dict(zip(heading, row, strict=True)) for row in rows]


def test_the_command_writes_a_page_and_pictures_without_tensorflow(tmp_path):
    make_run(tmp_path / "run", 1, mix={"a": [1, 2]}, **PRIVATE)
    script = (
        "import sys; sys.modules['tensorflow'] = None; import pocketfed.cli.main as m; sys.exit(m.main())"
    )
    done = subprocess.run([sys.executable, "-c", script, "report", "run"], cwd=tmp_path, capture_output=True)
    assert (done.stdout, done.stderr) == (b"report/index.html, with 4 PNGs beside it\n", b"")
    assert Image.open(tmp_path / "report" / "epsilon-rounds.png").width == 1080
    assert (
        re.findall(r'(?:src|href)="(?!data:)|url\(', (tmp_path / "report" / "index.html").read_text()) == []
    )


def test_the_summary_has_each_runs_figures(tmp_path):
    first = make_run(tmp_path / "first", 4, settings={"training.target_accuracy": 0.6})
    append(first, metrics_line(5, test_accuracy=0.65) + metrics_line(6, test_accuracy=None, test_loss=None))
    second = make_run(tmp_path / "second", 1, settings={"training.epochs": 5}, **PRIVATE)
    rows = summary(report([Run(first), str(second)], tmp_path / "out", images=False).page)
    assert rows[0] == {
        "Run": "first (E=2)",
        "Kind": "fleet",
        "Rounds": "6",
        "Accuracy": "65.00%",
        "Best": "70.00%",
        "Target": "60% in round 3",
        "Test loss": "0.8944",
        "Epsilon": "\N{EN DASH}",
        "Uploaded": "6 MB",
        "Downloaded": "12 MB",
        "Time": "3 s",
    }
    assert [rows[1][key] for key in ("Run", "Epsilon", "Uploaded")] == ["second (E=5)", "2.5", "\N{EN DASH}"]


def test_a_folder_stands_for_its_thirty_runs_and_each_is_drawn_once(tmp_path):
    for at in range(30):
        make_run(tmp_path / f"r{at}", at, mix={"a": [1, at % 2]})
    page = report([tmp_path, tmp_path / "r7"], tmp_path / "out", images=False).page
    assert [row["Rounds"] for row in summary(page)] == [str(at) for at in range(30)]
    assert page.read_text().count('class="card mix"') == 2


def test_a_very_long_run_makes_a_small_page(tmp_path):
    run = make_run(tmp_path / "run", 0)
    line = metrics_line(1)
    append(run, b"".join(line.replace(b'"round": 1', b'"round": %d' % at) for at in range(1, 100_001)))
    page = report(run, tmp_path / "out", images=False).page
    assert (summary(page)[0]["Rounds"], summary(page)[0]["Uploaded"]) == ("100,000", "100 GB")
    assert page.stat().st_size < 150_000


@pytest.mark.filterwarnings("error::UserWarning")
def test_names_stay_text_in_pictures(tmp_path, monkeypatch):
    drawn, save = [], Figure.savefig

    def recording(figure, *arguments, **options):
        save(figure, *arguments, **options)
        drawn.append({text.get_text() for text in figure.findobj(Text)})

    monkeypatch.setattr(Figure, "savefig", recording)
    only_drift = dict.fromkeys(["test_accuracy", "test_loss", "train_loss", "spread"])
    mix = {"mix": {r"$\bad{$": [1, 2]}, "labels": (HOSTILE, "猫")}
    runs = [make_run(tmp_path / name, **mix, **only_drift) for name in "ab"]
    report(runs, tmp_path / "out", names=[HOSTILE, "_hidden"])
    assert {HOSTILE, "_hidden"} <= drawn[0]
    assert {HOSTILE, r"$\bad{$", "猫"} <= drawn[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("missing", "missing: No such file"),
        ("empty", "empty is not a run folder"),
        ("run/metrics.jsonl", "is not a run folder"),
        ("run --name a --name b", "one name for each run: 1, not 2"),
        ("run --accuracy-from 90", "below 1, not 90"),
        ("run --accuracy-from nan", "below 1, not nan"),
        ("run --target 90", "as in 0.9, 90% or f1=0.8, not '90'"),
        ("run --target 0,9", "not '0,9'"),
        ("run --target nan", "not 'nan'"),
        ("run --target speed=1", "cannot be for 'speed'"),
        ("run --target rmse=2", "no run has measured rmse"),
        ("run --out run/run.json", "it is a file"),
        ("run --out run/run.json/inner", "Not a directory"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, monkeypatch, capsys, arguments, cause):
    make_run(tmp_path / "run")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["report", "--no-images", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not (tmp_path / "report").exists()
