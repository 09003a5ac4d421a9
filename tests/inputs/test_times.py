import math
from datetime import UTC, datetime, timedelta, timezone

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pocketfed.core.errors import PocketfedError
from pocketfed.inputs.parsing.times import TimeReader, is_timestamp

SPELLINGS = [
    *("%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%SZ", "%Y/%m/%d %H.%M.%S", "%Y%m%dT%H%M%S", "%Y-%m-%d_%H-%M-%S"),
    *("%d/%m/%Y %H:%M:%S", "%d.%m.%y, %H:%M:%S", "%m/%d/%Y %I:%M:%S %p", "%d-%b-%Y %H:%M:%S UTC"),
    *("%A, %B %d, %Y at %I:%M:%S %p", "%a, %d %b %Y %H:%M:%S +0000", "%a %b %d %H:%M:%S UTC %Y"),
]
moments = st.datetimes(datetime(1991, 1, 1), datetime(2060, 1, 1), timezones=st.just(UTC))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(moments, min_size=1, max_size=6), st.sampled_from(SPELLINGS))
def test_each_spelling_gives_the_time_that_was_written(times, spelling):
    cells = [time.strftime(spelling) for time in times]
    reader = TimeReader("month-first" if spelling.startswith("%m") else "day-first")
    assert reader.read(cells).tolist() == [time.replace(microsecond=0).timestamp() for time in times]
    assert all(map(is_timestamp, cells))


@settings(max_examples=50, deadline=None, derandomize=True)
@given(moments, st.integers(-48, 56))
def test_zones_fractions_and_unix_times(time, quarters):
    local = time.astimezone(timezone(timedelta(minutes=15 * quarters)))
    unix = [f"{time.timestamp():.6f}", *(str(int(time.timestamp() * unit)) for unit in (1e3, 1e6, 1e9))]
    assert TimeReader().read([local.isoformat(), *unix]) == pytest.approx(time.timestamp(), abs=2e-3)
    wall = local.replace(tzinfo=UTC).timestamp()
    assert TimeReader(wall_clock=True).read([local.isoformat()]) == pytest.approx(wall, abs=1e-5)


def test_a_date_and_a_time_of_day_add_up():
    days = TimeReader().read(["10.03.04", "13.03.04", "14.3.2004"])
    clocks = TimeReader().read(["18.00.00", "0.30.00", "12:05 am"])
    expected = [(10, 18, 0), (13, 0, 30), (14, 0, 5)]
    assert (days + clocks).tolist() == [datetime(2004, 3, *at, tzinfo=UTC).timestamp() for at in expected]


def test_an_ambiguous_date_gets_a_question_unless_the_column_answers_it():
    with pytest.raises(PocketfedError, match=r"day or the month come first in '03/04/2026'.*date_order"):
        TimeReader().read(["03/04/2026"])
    reader = TimeReader("day-first")
    march_4 = datetime(2026, 3, 4, tzinfo=UTC).timestamp()
    assert reader.read(["03/04/2026", "03/14/2026"])[0] == reader.read(["3/4/26"])[0] == march_4
    with pytest.raises(PocketfedError, match="turn out to be day-first"):
        reader.read(["14/03/2026", "15/03/2026"])


def test_what_is_no_time():
    wrong = [
        "2026-02-30",
        "2026-13-01",
        "25:00",
        "13:00 pm",
        "soon",
        "1 foo 2026",
        "2026-01-01" + " " * 99 + "x",
    ]
    assert TimeReader().read(wrong).tolist() == [math.inf] * len(wrong)
    blank, missing, elapsed = TimeReader().read(["", "NA", "12.5"])
    assert math.isnan(blank) and math.isnan(missing) and elapsed == 12.5
    assert not any(map(is_timestamp, ["12.50", "20260105", "1-2", "192.168.0.1", "may"]))
