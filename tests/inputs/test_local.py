import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pocketfed.core.errors import PocketfedError
from pocketfed.inputs import local
from pocketfed.inputs.local import LocalData
from pocketfed.inputs.validation import row_keys, validation_mask
from pocketfed.runtime.model_spec import ModelSpec
from pocketfed.runtime.schema import Schema
from tests.support.data import assert_same, load, readings, spec_for

ARRAYS = Schema(), ModelSpec(tensors=(), task="classification", input_shape=(2,), label_shape=(), classes=3)


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    sample = tmp_path_factory.mktemp("sample") / "sample.csv"
    sample.write_text(readings(100))
    federation = load(path=sample, label="class", client="user", drop=("row_id",))
    return federation.schema, spec_for(federation)


def rows_of(examples):
    return {row.tobytes() for row in examples.x}


def test_a_growing_folder_never_trains_on_a_former_validation_row(tmp_path, plan):
    (tmp_path / "b.csv").write_text(readings(100, seed=1))
    data = LocalData(tmp_path)
    before = data.load(*plan)
    (tmp_path / "b.csv").unlink()
    header, *lines = readings(150, seed=1).splitlines(keepends=True)
    (tmp_path / "march").mkdir()
    (tmp_path / "march" / "renamed.CSV").write_text(header + "".join(reversed(lines)))
    (tmp_path / "a.tsv").write_text(readings(50, seed=2).replace(",", "\t"))
    for stray in "just-opened.csv", "notes.txt":
        (tmp_path / stray).touch()
    (tmp_path / "._a.csv").write_bytes(b"\xff")
    after = data.load(*plan)
    assert (len(before.train) + len(before.validation), len(after.train) + len(after.validation)) == (
        100,
        200,
    )
    assert rows_of(before.validation) < rows_of(after.validation)
    assert not rows_of(after.validation) & rows_of(after.train)
    assert_same(after.train, LocalData(tmp_path).load(*plan).train)


def test_only_changed_files_are_read_again(tmp_path, plan, monkeypatch):
    read, original = [], local.read_stored
    monkeypatch.setattr(
        local, "read_stored", lambda file, *rest: read.append(file.name) or original(file, *rest)
    )
    (tmp_path / "a.csv").write_text(readings(20))
    data = LocalData(tmp_path)
    assert data.load(*plan) is data.load(*plan)
    (tmp_path / "b.csv").write_text(readings(20, seed=1))
    data.load(*plan)
    (tmp_path / "b.csv").write_text(readings(30, seed=1))
    split = data.load(*plan)
    assert read == ["a.csv", "b.csv", "b.csv"]
    assert len(split.train) + len(split.validation) == 50


def test_a_faulty_file_is_named_and_counts_once_it_is_mended(tmp_path, plan, caplog):
    (tmp_path / "a.csv").write_text(readings(20))
    data = LocalData(tmp_path)
    trained = len(data.load(*plan).train)
    (tmp_path / "b.csv").write_text(readings(20, seed=1).replace(",7,", ",seven,", 1))
    assert data.load(*plan).omitted_rows == 1
    assert "b.csv: row 2, column 'firmware': 'seven' is not a number" in caplog.text
    (tmp_path / "b.csv").write_text(readings(20, seed=1))
    assert len(data.load(*plan).train) > trained
    assert data.load(*plan).omitted_rows == 0


def test_a_device_that_has_seen_one_class_numbers_it_as_the_plan_does(tmp_path, plan):
    lines = [line for line in readings(60).splitlines() if line.endswith(("class", "Walking"))]
    (tmp_path / "a.csv").write_text("\n".join(lines))
    assert set(LocalData(tmp_path).load(*plan).train.y) == {plan[0].label_names.index("Walking")}


def test_a_large_table_takes_a_small_multiple_of_its_numbers(tmp_path, plan):
    header, body = readings(1000).split("\n", 1)
    peaks = []
    for copies in 10, 40:
        (tmp_path / "a.csv").write_text(f"{header}\n{body * copies}")
        tracemalloc.start()
        LocalData(tmp_path).load(*plan)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    encoded_row = 4 * (plan[1].input_shape[0] + 1)
    assert (peaks[1] - peaks[0]) / 30_000 < 4 * encoded_row


def test_missing_and_unsuitable_data_are_refused(tmp_path, plan):
    with pytest.raises(PocketfedError, match="nowhere: No such file"):
        LocalData(tmp_path / "nowhere")
    with pytest.raises(PocketfedError, match="a CSV or TSV file"):
        LocalData(tmp_path).load(*plan)
    (tmp_path / "a.csv").write_text(readings(0))
    with pytest.raises(PocketfedError, match="holds no labelled examples"):
        LocalData(tmp_path).load(*plan)
    with pytest.raises(PocketfedError, match=r"an \.npz file"):
        LocalData(tmp_path / "a.csv").load(*ARRAYS)


def test_links_that_lead_in_a_circle_count_each_file_once(tmp_path):
    np.savez(tmp_path / "a.npz", X=np.ones((3, 2)), Y=[0, 1, 2])
    (tmp_path / "again").symlink_to(tmp_path)
    assert len(LocalData(tmp_path).load(*ARRAYS).train) == 3


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.ones((2, 2))}, "one named y"),
        ({"x": np.ones((2, 2)), "y": [0]}, "x has 2 rows but y has 1"),
        ({"x": np.ones((2, 3)), "y": [0, 1]}, r"shape \(3,\), but the model needs \(2,\)"),
        ({"x": [[1, 1], [1, np.nan], [np.inf, 1]], "y": [0, 1, 2]}, r"x\[1\] holds nan"),
        ({"x": np.ones((3, 2)), "y": [0, 3, 4]}, r"y\[1\] holds 3"),
        ({"x": np.ones((2, 2)), "y": [0.5, 1.5]}, r"y\[0\] holds 0.5"),
        ({"x": np.ones((2, 2)), "y": ["a", "b"]}, r"y\[0\] holds a, but must be one of the plan's classes"),
        ({"x": np.array([{}, {}]), "y": [0, 1]}, "allow_pickle"),
    ],
)
def test_arrays_that_do_not_fit_are_named(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(PocketfedError, match=r"a\.npz: .*" + message):
        LocalData(tmp_path).load(*ARRAYS)


def held(x, schema):
    return validation_mask(row_keys(np.asarray(x), schema), schema)


@given(st.lists(st.integers(0, 5), min_size=1), st.lists(st.integers(0, 9)))
def test_appending_rows_changes_no_earlier_verdict(first, more):
    schema = Schema(holdout=0.3)
    assert held(first + more, schema)[: len(first)].tolist() == held(first, schema).tolist()


@pytest.mark.parametrize("x", [np.arange(5000), np.arange(5000) % 2], ids=["distinct", "two values"])
def test_the_validation_share_is_the_one_asked_for(x):
    for value in 0, 1:
        assert held(x, Schema(holdout=0.2))[value::2].mean() == pytest.approx(0.2, abs=0.025)


def test_copies_of_an_image_stay_on_one_side():
    verdicts = held(np.arange(200) % 100, Schema(kind="images", holdout=0.5))
    assert verdicts.any()
    assert verdicts[:100].tolist() == verdicts[100:].tolist()
