"""A device leaves out what is damaged, and nothing else."""

import io
import os
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pocketfed.core.errors import PocketfedError
from pocketfed.inputs.local import LocalData, read_test
from pocketfed.runtime.model_spec import ModelSpec
from pocketfed.runtime.schema import Column, Scaling, Schema
from tests.support.data import assert_same, load, spec_for, write_photos

COLUMNS = Column("pace", Scaling(0, 10)), Column("tilt", Scaling(0, 10))
CLASSES = "Jogging", "Walking", "Walking up"
SPEC = ModelSpec(tensors=(), task="classification", input_shape=(2,), label_shape=(), classes=3)
TABLE = Schema(kind="table", columns=COLUMNS, label="class", label_names=CLASSES), SPEC
ARRAYS = Schema(label_names=CLASSES), SPEC
HEADER = b"pace,class,tilt\n"
ROWS = b"".join(b"%d.5,Walking,%d.25\n" % (row, row) for row in range(6))


def held(path, content, plan=TABLE):
    path.write_bytes(content)
    return LocalData(path).load(*plan)


DAMAGED_ROWS = {
    "a word among numbers": b"1.5,Walking,ERR\n",
    "a cut label": b"1.5,Walk,2\n",
    "a new class": b"1.5,Rowing,2\n",
    "a cut row": b"1.5,Walk\n",
    "a lone cell": b"1.\n",
    "two rows": b"1.5,Walk2.5,Jogging,3\n",
    "two rows of the right length": b"1.2.5,Jogging,3\n",
    "two rows that end in an empty cell": b"1.5,Walking,22.5,,\n",
    "a row and a header": b"1." + HEADER,
    "an open quotation mark": b'1.5,"Walk2.5,Jogging,3\n',
    "a reopened quotation mark": b'1.5,"Walk2.5,"Jogging",3\n',
    "another decimal mark": b'"1,5",Jogging,3\n',
    "not UTF-8": b"1.5,Walking\xff\xfe,2\n",
    "NULs": b"\0" * 200_000 + b"1.5,Walking,2\n",
}


@pytest.mark.parametrize("before", [1, 6])
@pytest.mark.parametrize("form", DAMAGED_ROWS)
def test_a_damaged_row_costs_only_itself(tmp_path, caplog, form, before):
    start = HEADER + b"".join(ROWS.splitlines(keepends=True)[:before])
    clean = held(tmp_path / "clean.csv", start + ROWS)
    split = held(tmp_path / "log.csv", start + DAMAGED_ROWS[form] + ROWS)
    assert_same(split.train, clean.train)
    assert (split.omitted_rows, split.omitted_files) == (1, 0)
    (warning,) = caplog.messages
    assert f"log.csv: row {before + 2}" in warning
    if "empty cell" not in form:  # In a finished file, that is only a trailing separator.
        with pytest.raises(PocketfedError, match=r"log\.csv: "):
            read_test(tmp_path / "log.csv", *TABLE)


def test_a_quoted_cell_may_still_run_over_lines(tmp_path):
    split = held(tmp_path / "log.csv", b'pace,class,tilt,note\n1,Walking,2,"a\nb"\n3,Walking,4,c\n')
    assert (len(split.train), split.omitted_rows) == (2, 0)


@pytest.mark.parametrize(
    ("content", "kept"),
    [
        (HEADER + ROWS + b"1.5,Walking,3", 6),
        (HEADER + ROWS + b"1.5,Walking,", 6),
        (b"pace,tilt,class\n1,2,Jogging\n3,4,Walking", 1),
        (b"pace,tilt,class\n1,2,Jogging\n3,4,Jogging", 2),
        (b"pace,tilt,class,time\n1,2,Jogging,10\n3,4,Walking,1", 2),
    ],
    ids=range(5),
)
def test_a_last_cell_that_may_be_cut_waits_on_a_device_and_counts_elsewhere(tmp_path, content, kept):
    rows, split = content.count(b"\n"), held(tmp_path / "log.csv", content)
    assert (len(split.train), split.omitted_rows) == (kept, rows - kept)
    assert len(read_test(tmp_path / "log.csv", *TABLE)) == rows


@given(st.lists(st.sampled_from([*(bytes([byte]) for byte in b'1.,;"\n\r\0\xff#'), b"Walking"]), max_size=12))
def test_no_bytes_in_a_log_cost_the_rows_around_them(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "torn.csv"
    clean = held(path, HEADER + ROWS).train.x
    x = held(path, HEADER + ROWS + b"".join(pieces) + b"\n" + ROWS).train.x
    assert x[:6].tolist() == x[-6:].tolist() == clean.tolist()


def test_damaged_files_are_left_out_and_new_and_deleted_ones_followed(tmp_path):
    data = LocalData(tmp_path)
    files = {"a": HEADER + ROWS, "cut": HEADER[:7], "nuls": b"\0" * 2**20, "utf16": "pace".encode("utf-16")}
    for name, content in files.items():
        (tmp_path / f"{name}.csv").write_bytes(content)
    (tmp_path / "loop.csv").symlink_to("loop.csv")
    assert (len(data.load(*TABLE).train), data.load(*TABLE).omitted_files) == (6, 4)
    for path in list(tmp_path.iterdir()):
        path.unlink()
    with pytest.raises(PocketfedError, match="holds no data"):
        data.load(*TABLE)
    (tmp_path / "b.csv").write_bytes(HEADER + ROWS * 2)
    assert (len(data.load(*TABLE).train), data.load(*TABLE).omitted_files) == (12, 0)


@pytest.mark.parametrize("vanishes", [False, True])
def test_a_file_that_cannot_be_opened_is_tried_again(tmp_path, monkeypatch, vanishes):
    for name in "a.csv", "b.csv":
        (tmp_path / name).write_bytes(HEADER + ROWS)
    data, original = LocalData(tmp_path), io.open

    def refusing(path, *arguments, **options):
        if os.fspath(path).endswith("b.csv"):
            if not vanishes:
                raise PermissionError(13, "Permission denied")
            (tmp_path / "b.csv").unlink(missing_ok=True)
        return original(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(io, "open", refusing)
        split = data.load(*TABLE)
    assert (len(split.train), split.omitted_files) == (6, 0 if vanishes else 1)
    assert len(data.load(*TABLE).train) == (6 if vanishes else 12)


@pytest.mark.parametrize("other", [HEADER + b"1,Rowing,2\n" * 7, b"speed,class,tilt\n" + ROWS * 2])
def test_data_that_is_mostly_unfit_is_refused_until_it_is_not(tmp_path, other):
    (tmp_path / "a.csv").write_bytes(HEADER + ROWS)
    (tmp_path / "b.csv").write_bytes(other)
    data = LocalData(tmp_path)
    for _ in range(2):
        with pytest.raises(PocketfedError, match=r"b\.csv: .*most of the data is unfit"):
            data.load(*TABLE)
    (tmp_path / "c.csv").write_bytes(HEADER + ROWS * 2)
    assert len(data.load(*TABLE).train) == 18


def test_a_growing_log_is_complained_of_once_and_briefly(tmp_path, caplog):
    data = LocalData(tmp_path)
    for count in range(1, 65):
        (tmp_path / "a.csv").write_bytes(HEADER + (ROWS + b"1,,2\nERR,Walking,2\n") * count + b"1,Wal")
        assert data.load(*TABLE).omitted_rows == count + 1
    assert len(set(caplog.messages)) == len(caplog.messages) < 15
    caplog.clear()
    for number in range(100):
        (tmp_path / f"{number}.csv").write_bytes(b"\0")
    assert data.load(*TABLE).omitted_files == 100
    assert len(caplog.messages) == 21


def test_unfit_rows_of_arrays_are_left_out_by_their_own_numbers(tmp_path, caplog):
    x, y = np.arange(16.0).reshape(8, 2), np.array(["Walking"] * 8)
    x[[0, 2], 1], y[5] = np.nan, "walking"
    np.savez(tmp_path / "a.npz", x=x, y=y)
    split = LocalData(tmp_path).load(*ARRAYS)
    assert (split.train.x[:, 0].tolist(), split.omitted_rows) == ([2, 6, 8, 12, 14], 3)
    assert "a.npz: y[5] holds walking" in caplog.text


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["0.png", "1.JPG", "0.npz"])
def test_a_cut_or_corrupt_file_never_stops_the_others(tmp_path, name):
    federation = load(path=write_photos(tmp_path, 2), image_size=8, clients=1, holdout=0)
    plan, path = (federation.schema, spec_for(federation)), tmp_path / "red" / name
    if name == "0.npz":
        np.savez(path, x=np.zeros((30, 8, 8, 3), np.uint8), y=[0] * 30)
    whole, data, random = path.read_bytes(), LocalData(tmp_path), np.random.default_rng(0)
    path.write_bytes(whole[: len(whole) // 2])
    shutil.copytree(tmp_path / "blue", tmp_path / "pink")
    assert data.load(*plan).omitted_files == 3
    for _ in range(150):
        content = bytearray(whole)
        content[random.integers(-150, 150)] = random.integers(256)
        path.write_bytes(content)
        assert len(data.load(*plan).train) >= 5


def test_damaged_lines_of_a_text_are_left_out(tmp_path):
    (tmp_path / "a.txt").write_text("one\ntwo\n")
    federation = load(path=tmp_path / "a.txt", clients=1, holdout=0)
    plan = federation.schema, spec_for(federation)
    split = held(tmp_path / "b.txt", b"one\n\0\0\0\n\xff\ntwo\n", plan)
    assert_same(split.train, federation.client("0", plan[1]))
    assert split.omitted_rows == 2
