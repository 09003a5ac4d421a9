"""Windows against a plain reference, however a log is sampled, interrupted or divided."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pocketfed.inputs.formats.cutting import Cut, Cutter, Readings
from pocketfed.inputs.formats.resampling import Resampler, usual_period
from pocketfed.inputs.formats.windows import Windows
from pocketfed.runtime.schema import Column, Scaling, Schema
from pocketfed.runtime.window import Window

quick = settings(max_examples=60, deadline=None, derandomize=True)
START = 1.7e9


def schema_for(length, stride=1, *, horizon=0, holdout=0.0, period=0.5):
    return Schema(
        kind="signal",
        columns=(Column("a", Scaling()), Column("b", Scaling())),
        label_names=() if horizon else ("x", "y"),
        holdout=holdout,
        block=2.0 * length,
        window=Window(length=length, stride=stride, period=period, horizon=horizon, forecast=(1,)[:horizon]),
    )


@st.composite
def logs(draw, steps=(0.5,)):
    """Two clients' recordings, interleaved. Channel 0 numbers the rows, and channel 1 the recordings."""
    random, rows, number = np.random.default_rng(draw(st.integers(0, 999))), [], itertools.count()
    for client in 0, 1:
        time, label, order = draw(st.sampled_from([0.0, START])), 0, 0.0
        for size, cause in draw(
            st.lists(st.tuples(st.integers(1, 90), st.integers(0, 2)), min_size=1, max_size=4)
        ):
            time, label, recording = time + (0, 3, -8)[cause], label ^ (cause == 0), next(number)
            for _ in range(size):
                time, order = time + random.choice(steps), order + random.random()
                rows.append((order, time, recording, label, client))
    _, times, recordings, labels, clients = np.array(sorted(rows)).T
    numbers = np.arange(len(rows))
    return Readings(numbers, times, np.column_stack([numbers, recordings]), labels.astype(int), clients)


def cut(schema, log, bounds=(), **options):
    """Returns each window's readings, label and side, in a fixed order."""
    cutter, edges = Cutter(schema, **options), sorted({0, len(log), *(at % len(log) for at in bounds)})
    cuts = [found for a, b in itertools.pairwise(edges) if (found := cutter.feed(log.take(slice(a, b))))]
    if not cuts:
        return []
    whole = Cut.joined(cuts)
    columns = np.asarray(whole.examples.x), whole.examples.y, whole.is_validation, whole.rows
    return sorted(zip(*(column.tolist() for column in columns), strict=True))


@quick
@given(logs(), st.integers(2, 12), st.integers(1, 15))
def test_windows_are_those_of_each_recording_alone(log, length, stride):
    expected = []
    for recording in np.unique(log.values[:, 1]):
        own = log.take(log.values[:, 1] == recording)
        for end in range(length, len(own) + 1, stride):
            expected.append(
                (own.values[end - length : end].tolist(), own.labels[0], False, own.rows[end - 1])
            )
    assert cut(schema_for(length, stride), log) == sorted(expected)


@quick
@given(logs(steps=(0, 0.1, 0.5, 0.7, 2)), st.lists(st.integers(0, 999)), st.integers(2, 8), st.integers(0, 3))
def test_it_makes_no_difference_how_readings_arrive(log, bounds, length, horizon):
    schema = schema_for(length, 2, horizon=horizon, holdout=0.3)
    assert cut(schema, log, bounds) == cut(schema, log)


@quick
@given(logs(steps=(0.2, 0.5, 1)), st.integers(1, 999), st.integers(2, 6), st.integers(0, 3))
def test_a_growing_log_keeps_every_window_on_its_side(log, size, length, horizon):
    schema = schema_for(length, horizon=horizon, holdout=0.3)
    later = cut(schema, log)
    assert all(window in later for window in cut(schema, log.take(slice(size % len(log) + 1))))


@quick
@given(logs(), st.integers(2, 6), st.sampled_from([0.5, None]))
def test_the_two_sides_share_no_reading(log, length, period):
    windows = cut(schema_for(length, holdout=0.3, period=period), log)
    sides = [{row for x, _, side, _ in windows if side == which for row, _ in x} for which in (False, True)]
    assert not sides[0] & sides[1]


def steady(count, start=START):
    numbers = np.arange(count)
    values = np.column_stack([numbers, numbers**2 % 101]).astype(float)
    return Readings(numbers, start + numbers / 2, values, np.zeros(count, int), np.zeros(count))


def test_a_forecast_is_of_the_change_and_its_target_stays_on_its_side():
    log = steady(3000)
    windows = cut(schema_for(5, horizon=3, holdout=0.2), log)
    sides = [set(), set()]
    for x, y, side, _ in windows:
        last = int(x[-1][0])
        assert y == [log.values[last + 3, 1] - log.values[last, 1]]
        sides[side] |= set(range(last - 4, last + 4))
    assert not sides[0] & sides[1]
    assert len(sides[1]) / 3000 == pytest.approx(0.2, abs=0.02)


def test_dropping_the_start_of_a_dated_log_moves_no_reading_across():
    log, schema = steady(2000), schema_for(4, holdout=0.2)
    before = {row: side for x, _, side, _ in cut(schema, log) for row, _ in x}
    after = {row: side for x, _, side, _ in cut(schema, log.take(slice(777, None))) for row, _ in x}
    assert after.items() <= before.items()


@pytest.mark.parametrize("rate", [20, 33, 50, 100, 400])
@pytest.mark.parametrize("jitter", [0, 0.3])
def test_any_rate_gives_the_same_wave(rate, jitter):
    times = (np.arange(4 * rate) + np.random.default_rng(0).uniform(-jitter, jitter, 4 * rate)) / rate
    due, values, _ = Resampler(times[0], 0.02, hold=False).feed(times, np.sin(2 * np.pi * times)[:, None])
    assert np.allclose(np.diff(due), 0.02) and len(due) > 195
    assert np.abs(values[:, 0] - np.sin(2 * np.pi * due)).max() < (0.07 if jitter or rate != 50 else 1e-9)


def test_a_fast_device_does_not_alias():
    times = np.arange(4000) / 1000
    hum = np.cos(2 * np.pi * 150 * times)[:, None]  # Each 50th of a second finds it at 1.
    assert np.abs(Resampler(0, 0.02, hold=False).feed(times, hum)[1][1:]).max() < 0.15


def test_a_forecast_s_input_knows_nothing_of_later_readings():
    _, values, _ = Resampler(0, 1, hold=True).feed(np.array([0, 3, 4.2]), np.array([[1.0], [7], [9]]))
    assert values.ravel().tolist() == [1, 1, 1, 7, 9]


def test_the_period_ignores_gaps_and_a_coarse_clock():
    assert usual_period(np.diff([*np.round(np.arange(901) / 30, 3), 500])) == 0.03333
    assert usual_period(np.array([0, 0, 0, 1.0])) is None


def test_windows_share_their_readings_and_are_encoded_when_gathered():
    first, second = np.float32([[1], [np.nan], [5], [900]]), np.float32([[np.nan], [3]])
    both = np.concatenate([Windows.over(first, np.arange(3), 2), Windows.over(second, np.arange(1), 2)])
    assert both[1:].blocks[0] is first
    assert [block is second for block in np.concatenate([both[3:]]).blocks] == [True]
    scaled = Windows(both.blocks, both.starts, 2, (2,), (Scaling(1, 2),))
    assert np.asarray(scaled[np.array([[3, 0], [1, 2]])]).tolist() == [[[0, 1], [0, 0]], [[0, 2], [2, 10]]]
