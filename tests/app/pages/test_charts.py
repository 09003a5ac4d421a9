import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pocketfed.pages.charts import (
    ACCURACY,
    BYTES,
    PERCENT,
    PLAIN,
    ROUNDS,
    SECONDS,
    TIME,
    TRAFFIC,
    WHOLE,
    Axis,
    Series,
    chart,
    charts,
    outline,
    pens,
)
from pocketfed.pages.history import History
from tests.app.pages.runs import PRIVATE, append, make_run, metrics_line


def series(*paths):
    return [Series(path.name, pen, History(path)) for path, pen in zip(paths, pens(len(paths)), strict=True)]


def read_off(axis, places):
    """What a reader would make of these places on a linear axis."""
    return np.interp(places, [place for place, _ in axis.marks()], [value for value, _ in axis.ticks])


@pytest.mark.parametrize(
    ("axis", "labels"),
    [
        (Axis.linear("", PERCENT, 0.83, 0.942), "80%|85%|90%|95%"),
        (Axis.linear("", PERCENT, 0.1, 1), "0%|20%|40%|60%|80%|100%"),
        (Axis.linear("", WHOLE, 0, 1), "0|1"),
        (Axis.linear("", SECONDS, 0, 10_000), "0 h|0.5 h|1 h|1.5 h|2 h|2.5 h|3 h"),
        (Axis.logarithmic("", BYTES, 2e5, 5e7), "100 kB|1 MB|10 MB|100 MB"),
        (Axis.logarithmic("", SECONDS, 1, 900), "1 s|10 s|100 s|1,000 s"),
    ],
)
def test_ticks_are_round(axis, labels):
    assert "|".join(label for _, label in axis.ticks) == labels


@given(
    st.sampled_from([PLAIN, WHOLE, PERCENT, BYTES, SECONDS]), st.lists(st.floats(-1e100, 1e100), min_size=1)
)
def test_an_axis_holds_its_values_with_a_few_distinct_labels(unit, values):
    low, high = min(values), max(values)
    for make in [Axis.linear] + [Axis.logarithmic] * (low > 1e-100):
        axis = make("", unit, low, high)
        assert 2 <= len({label for _, label in axis.ticks}) == len(axis.ticks) <= 7
        assert (abs(axis.place(np.array(values)) - 0.5) <= 0.500001).all()


def test_amounts_are_in_a_fitting_unit():
    texts = [BYTES.text(value) for value in (0, 999, 999_900, 95_800_000)]
    assert texts == ["0 B", "999 B", "999.9 kB", "95.8 MB"]


def test_a_long_line_is_thinned_without_losing_a_spike():
    y = np.random.default_rng(0).random(100_000)
    y[[123, 77_777]] = 5, -5
    kept = outline(np.linspace(0, 1, len(y)), y)
    assert {0, 123, 77_777, 99_999} <= set(kept) and len(kept) <= 602


@pytest.mark.parametrize(("cost", "expected"), [(ROUNDS, [3, 5]), (TRAFFIC, [9e6, 15e6]), (TIME, [1.5, 2.5])])
def test_rounds_that_were_not_scored_still_count_as_cost(tmp_path, cost, expected):
    run = make_run(tmp_path / "run", 0)
    for number, accuracy in enumerate([None, None, 0.4, None, 0.8], 1):
        append(run, metrics_line(number, test_accuracy=accuracy))
    drawn = chart(series(run), ACCURACY, cost)
    assert read_off(drawn.x, drawn.lines[0].x) == pytest.approx(expected)
    assert read_off(drawn.y, drawn.lines[0].y) == pytest.approx([0.4, 0.8])


def test_runs_of_very_different_cost_share_a_log_axis(tmp_path):
    runs = series(make_run(tmp_path / "a"), make_run(tmp_path / "b", bytes_up=1000, bytes_down=1000))
    assert chart(runs, ACCURACY, TRAFFIC).x.log
    assert not chart(runs, ACCURACY, ROUNDS).x.log


def test_a_private_run_is_left_out_of_the_charts_of_cost(tmp_path):
    drawn = charts(series(make_run(tmp_path / "open"), make_run(tmp_path / "private", **PRIVATE)))
    assert [[line.name for line in each.lines] for each in drawn[:3]] == [
        ["open", "private"],
        ["open"],
        ["open"],
    ]


def test_a_floor_and_a_target_set_the_accuracy_axis(tmp_path):
    drawn = chart(series(make_run(tmp_path / "run")), ACCURACY, target=0.9, floor=0.6)
    assert (drawn.y.ticks[0][1], drawn.floored) == ("60%", True)
    assert (read_off(drawn.y, drawn.target[0]), drawn.target[1]) == (pytest.approx(0.9), "target 90%")


@pytest.mark.parametrize(
    ("changes", "main", "others"),
    [
        ({}, "accuracy", "test-loss training-loss drift spread clients"),
        (PRIVATE, None, "accuracy test-loss epsilon"),
        ({"test_accuracy": None, "spread": None}, "test-loss", "training-loss drift"),
        ({"test_accuracy": None, "test_loss": None, "spread": None}, "training-loss", "drift"),
        (PRIVATE | {"test_accuracy": None, "test_loss": None}, None, "epsilon"),
    ],
)
def test_what_was_measured_is_drawn(tmp_path, changes, main, others):
    expected = [f"{main}-{cost}" for cost in ("rounds", "bytes", "time") if main]
    expected += [f"{other}-rounds" for other in others.split()]
    assert [each.slug for each in charts(series(make_run(tmp_path / "run", **changes)))] == expected


def test_forty_runs_all_look_different():
    assert len({(pen.colour, pen.dashes) for pen in pens(40)}) == 40
