import csv
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pocketfed.core.arrays import Examples
from pocketfed.core.files import to_json
from pocketfed.inputs.encoding import features, write_description
from pocketfed.inputs.formats.base import Source
from pocketfed.inputs.formats.table_columns import cycles_in, encode_columns, fit_columns
from pocketfed.inputs.reading import read_inputs
from pocketfed.runtime.schema import Column, Scaling, Schema
from tests.support.data import load, spec_for

RANDOM = np.random.default_rng(0)


def fitted(values, owners=None):
    x = np.array(values, float)[:, None]
    source = Source(Schema(kind="table", columns=(Column("v", Scaling()),)), Examples(x, x), None, owners)
    return fit_columns(source, np.arange(len(x)), bins=16, pool_below=None)[0]


def test_glitches_do_not_flatten_a_column_and_values_beyond_the_sample_still_differ():
    values = RANDOM.uniform(10, 20, 1000)
    values[:10] = 1e7
    low, high, above, far, gap = encode_columns(
        np.array([[12], [18], [25], [40], [np.nan]]), [fitted(values)]
    )
    assert (high - low)[1:].sum() == pytest.approx(16 * 0.6, abs=1)
    assert high[0] - low[0] > 1
    assert high[0] < above[0] < far[0]
    assert not gap.any()


@settings(max_examples=60)
@given(st.lists(st.integers(-(10**6), 10**6) | st.integers(0, 3), min_size=1, max_size=80), st.integers(0, 3))
def test_no_knot_is_a_sample_value_or_follows_an_extreme(numbers, decimals):
    values = np.sort(numbers) / 10**decimals
    column = fitted(values)
    assert column.width == 17
    assert np.isfinite(encode_columns(values[:, None], [column])).all()
    assert not any(column.knots) or not set(column.knots) & set(values)
    values[0], values[-1] = values[0] - 1e9, values[-1] + 1e9
    assert fitted(values).knots == column.knots


def test_the_oldest_client_does_not_set_a_knot():
    owners = {str(person): np.arange(50) + 50 * person for person in range(10)}
    assert max(fitted(np.repeat([30, 33, 35, 38, 41, 44, 47, 50, 52, 97], 50), owners).knots) < 52


@pytest.mark.parametrize(
    ("days", "step", "cycles"),
    [(2, 600, ()), (9, 600, ("day",)), (400, 3600, ("day", "week")), (800, 86_400, ("week", "year"))],
)
def test_a_cycle_is_used_only_if_the_sample_repeats_it(days, step, cycles):
    assert cycles_in(1_700_000_000.0 + np.arange(0, days * 86_400, step)) == cycles


@pytest.fixture
def clinic(tmp_path):
    rows = [["when", "who", "job", "pulse", "y"]]
    for row in range(1200):
        job = (
            "astronaut"
            if row == 9
            else "lighthouse keeper"
            if row % 12 == 3
            else ("cook", "Nurse", "")[row % 3]
        )
        pulse = ("-200.0", "ERR", "")[row % 3] if row % 20 == 0 else f"{RANDOM.normal(70, 9):.1f}"
        rows.append([np.datetime64("2025-01-01T00:00") + 61 * row, row % 12, job, pulse, "ab"[row % 2]])
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    data = {"time": "when", "client": "who", "bins": 8, "pool_below": 5, "missing": (-200.0, "err")}
    return tmp_path / "a.csv", load(path=tmp_path / "a.csv", label="y", **data)


def test_a_value_of_few_rows_or_of_one_client_stays_out_of_the_plan(clinic, caplog):
    schema = clinic[1].schema
    assert schema.columns[1].categories == ("cook", "Nurse")
    assert b"astronaut" not in to_json(schema)
    assert "common values of 'job' (2)" in " ".join(schema.disclosures())
    rows = [{"when": "2025-01-01", "job": job, "pulse": -200} for job in ("astronaut", "pilot", None)]
    (block,) = read_inputs(rows, schema)
    inputs = features(block.x, schema)[:, schema.columns[0].width :]
    assert inputs[:, :3].tolist() == [[0, 0, 1], [0, 0, 1], [0, 0, 0]]
    assert inputs[0, 3:].tolist() == [0] * 9 + [1]
    assert not caplog.records


def test_the_example_app_encodes_from_schema_json_as_pocketfed_does(clinic, tmp_path):
    path, federation = clinic
    write_description(federation.schema, spec_for(federation), tmp_path)
    description = json.loads((tmp_path / "schema.json").read_bytes())
    encode = runpy.run_path(Path(__file__).parents[2] / "examples/activity/classify.py")["encode"]
    theirs = [encode(row, description) for row in csv.DictReader(path.read_text().splitlines())]
    ours = np.concatenate(
        [features(block.x, federation.schema) for block in read_inputs(path, federation.schema)]
    )
    assert description["format"] == 2
    assert description["columns"][0]["cycles"] == ["day", "week"]
    np.testing.assert_allclose(theirs, ours, atol=1e-5)


def test_a_time_that_only_orders_the_rows_is_not_needed_to_predict(tmp_path):
    lines = "".join(f"{row / 2},{row % 7},{'ab'[row % 2]}\n" for row in range(99))
    (tmp_path / "a.csv").write_text(f"t,v,y\n{lines}")
    (tmp_path / "new.csv").write_text("v,other\n3,x\n")
    schema = load(path=tmp_path / "a.csv", label="y", time="t", clients=2).schema
    for raw in tmp_path / "new.csv", {"v": 3}:
        (block,) = read_inputs(raw, schema)
        np.testing.assert_array_equal(block.x, [[np.nan, 3]])
