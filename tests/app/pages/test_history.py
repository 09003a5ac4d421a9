import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pocketfed.core.errors import PocketfedError
from pocketfed.federated.runs.folder import METRICS, Run
from pocketfed.pages import history
from pocketfed.pages.history import History
from tests.app.pages.runs import append, make_run, metrics_line


def test_columns_agree_with_the_runs_own_reader(tmp_path):
    run = make_run(tmp_path / "run", 300)
    append(run, metrics_line(301, test_accuracy=None, spread=None))
    columns, rounds = History(run), Run(run).metrics()
    for name in "round", "test_accuracy", "test_loss", "train_loss", "drift", "bytes_up", "seconds":
        np.testing.assert_array_equal(
            columns[name], np.array([getattr(each, name) for each in rounds], float)
        )
    assert columns.latest("p10") == rounds[-2].spread.p10
    assert columns.latest("epsilon") is None


@settings(max_examples=40)
@given(st.lists(st.integers(1, 700), max_size=8))
def test_a_file_that_grows_in_any_pieces_is_read_as_its_whole_lines(tmp_path_factory, pieces):
    run, content = tmp_path_factory.mktemp("run"), b"".join(map(metrics_line, range(1, 20)))
    columns, written = History(run), 0
    for piece in pieces:
        append(run, content[written : written + piece])
        written += piece
        columns.catch_up()
        assert columns["round"].tolist() == list(range(1, content[: written + 1].count(b"\n") + 1))


@pytest.mark.parametrize("ending", [b"", b"\r\n", b"\n\n \n"])
def test_a_file_saved_by_an_editor_loses_no_round(tmp_path, ending):
    (tmp_path / METRICS).write_bytes(metrics_line(1) + metrics_line(2).rstrip() + ending)
    assert History(tmp_path)["round"].tolist() == [1, 2]


def test_only_new_lines_are_parsed(tmp_path, monkeypatch):
    run = make_run(tmp_path / "run", 50)
    columns, parse, parsed = History(run), history._figures, []
    monkeypatch.setattr(history, "_figures", lambda line: parsed.append(line) or parse(line))
    append(run, metrics_line(51))
    columns.catch_up()
    columns.catch_up()
    assert parsed == [metrics_line(51)]


@pytest.mark.parametrize("rounds", [0, 3, 5, 8])
def test_a_file_that_was_cut_back_and_written_again_is_read_afresh(tmp_path, rounds):
    run = make_run(tmp_path / "run", 5)
    columns = History(run)
    (run / METRICS).write_bytes(b"".join(metrics_line(at + 1, seconds=0.7) for at in range(rounds)))
    columns.catch_up()
    assert columns["seconds"].tolist() == [0.7] * rounds


@pytest.mark.parametrize(
    "line",
    [
        *(b"{\n", b"[]\n", b"{}\n", b"\xff\n", b"[" * 100_000 + b"\n"),
        *(metrics_line(3, seconds=value) for value in ("soon", -1, 10**400)),
        metrics_line(3, round=None),
        *(metrics_line(3, drift=value) for value in ("much", [1], float("inf"))),
        metrics_line(3, spread=7),
    ],
    ids=range(13),
)
def test_a_damaged_line_is_named(tmp_path, line):
    run = make_run(tmp_path / "run", 2)
    append(run, line)
    with pytest.raises(PocketfedError, match=r"metrics\.jsonl: line 3 is not a round's metrics"):
        History(run)
