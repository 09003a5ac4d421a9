"""However a table is cut into chunks, appends and parsers, it gives the same rows."""

import io
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pocketfed.core.errors import PocketfedError
from pocketfed.inputs.formats.table import read_table
from pocketfed.inputs.local import LocalData
from pocketfed.inputs.parsing import csv_layout, csv_values, text_cursor
from pocketfed.inputs.parsing.csv_layout import Cursor
from pocketfed.inputs.parsing.files import Omissions
from pocketfed.runtime.model_spec import ModelSpec
from pocketfed.runtime.schema import Column, Markers, Scaling, Schema
from tests.support.data import assert_same

COLUMNS = Column("pace", Scaling()), Column("steps", Scaling()), Column("site", categories=("hall", "Île"))
SPEC = ModelSpec(tensors=(), task="classification", input_shape=(4,), label_shape=(), classes=2)
HEADER = "pace,steps,site,note,class\n"
ROW = ["1.5", "7", "hall", "x", "up"]
ODD_CELLS = [
    *(
        "",
        " ",
        "nan",
        "-nan",
        "inf",
        "1e99",
        "-0.0",
        "-0",
        "+3",
        "1_0",
        "0x1",
        "1.000",
        "2.",
        "1e3",
        "٣",
        "9" * 20,
    ),
    *(
        '"2"',
        '"1,5"',
        '"a"b',
        ' "a"',
        '"a""b"',
        '"',
        '"a\nb"',
        '""',
        " 4 ",
        "\x1c5",
        "5\0",
        "\xa06",
        "#",
        "\udcff",
    ),
    *("Île", "HALL ", "down", "Total", "NA", "-200", "pace", "1,2", "\t", "1d2"),
]


def schema(**changes):
    return Schema(kind="table", columns=COLUMNS, label="class", label_names=("down", "up"), **changes)


def rows(count, start=0):
    return "".join(f"{row % 50}.5,{row % 7},hall,x,up\n" for row in range(start, start + count))


def paces(blocks):
    return [pace for block in blocks for pace in block.x[:, 0].tolist()]


@st.composite
def tables(draw):
    separator, lines = draw(st.sampled_from(",;\t ")), [list(ROW) for _ in range(12)]
    for row, place, cell in draw(
        st.lists(st.tuples(*map(st.sampled_from, (range(12), range(5), ODD_CELLS))), max_size=3)
    ):
        lines[row][place] = cell
    if extra := draw(
        st.sampled_from([None, None, [""], [""] * 5, HEADER.strip().split(","), ROW[:2], ROW * 2])
    ):
        lines.insert(draw(st.integers(0, 12)), extra)
    text = "".join(separator.join(cells) + "\n" for cells in [HEADER.strip().split(","), ROW, ROW, *lines])
    return text.encode(errors="surrogateescape")


@settings(max_examples=250)
@given(tables(), st.booleans(), st.booleans())
def test_the_fast_path_agrees_with_the_careful_one(tmp_path_factory, content, tolerant, has_markers):
    path = tmp_path_factory.getbasetemp() / "chunked.csv"
    path.write_bytes(content)
    plan = schema(missing=(Markers("steps", ("-200",)),) * has_markers)

    def outcome():
        cursor = Cursor(Omissions(tolerant))
        cursor.text.chunk_bytes, cursor.text.is_finished = 48, True
        try:
            blocks = list(read_table(path, plan, cursor=cursor))
        except PocketfedError as fault:
            return str(fault)
        return [(block.x.tobytes(), block.y.tolist()) for block in blocks], cursor.omissions

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv_layout, "_CHUNK_BYTES_A_COLUMN", 0)
        fast = outcome()
        patch.setattr(csv_values, "parse_clean", lambda *_: None)
        assert fast == outcome()


@pytest.mark.parametrize("separator", ", \t;")
def test_clean_chunks_take_the_fast_path_with_words_times_and_quotes(tmp_path, monkeypatch, separator):
    parsed, original = [], csv_values.parse_clean
    monkeypatch.setattr(csv_values, "parse_clean", lambda *each: parsed.append(original(*each)) or parsed[-1])
    text = HEADER + rows(12_000).replace(",x,", ',"2026-01-01 00:01:00",')
    (tmp_path / "a.csv").write_text(text.replace(",", separator))
    plan = Schema(
        kind="table", columns=(*COLUMNS, Column("note", cycles=())), label="class", label_names=("up",)
    )
    x = np.concatenate([block.x for block in read_table(tmp_path / "a.csv", plan)])
    assert [chunk is not None for chunk in parsed] == [False, True]
    assert x[:, 0].tolist() == [row % 50 + 0.5 for row in range(12_000)]
    assert set(x[:, 3]) == {1767225660}


@settings(max_examples=60)
@given(
    st.lists(st.integers(1, 900), max_size=5),
    st.sampled_from(["utf-8-sig", "utf-16"]),
    st.sampled_from([None, 3.0]),
)
def test_a_log_that_grows_by_any_bytes_reads_as_it_would_at_once(tmp_path_factory, cuts, encoding, block):
    text = (
        f'A title\n{HEADER}{rows(9)}1.5,2,Île,"a\nb",down\nERR,1,hall,x,up\n{rows(9)}{rows(9)}3.5,1,hall,x,up'
    )
    content, path = text.replace("\n", "\r\n").encode(encoding), tmp_path_factory.mktemp("log") / "a.csv"
    path.touch()
    data, plan = LocalData(path), (schema(holdout=0.3, encoding=encoding, block=block), SPEC)
    for end in sorted(cuts):
        with path.open("ab") as file:
            file.write(content[file.tell() : end])
        try:
            data.load(*plan)
        except PocketfedError:
            assert end < 400
    with path.open("ab") as file:
        file.write(content[file.tell() :])
    grown, whole = data.load(*plan), LocalData(path).load(*plan)
    assert_same(grown.train, whole.train)
    assert_same(grown.validation, whole.validation)
    assert grown.omitted_rows == whole.omitted_rows == 1


def test_appended_rows_are_all_that_is_decoded_or_copied(tmp_path, monkeypatch):
    path, decoded, original = tmp_path / "a.csv", [], text_cursor.TextCursor._with_newlines
    path.write_text(HEADER + rows(2000))
    data, splits = LocalData(path), []
    data.load(schema(), SPEC)
    monkeypatch.setattr(
        text_cursor.TextCursor,
        "_with_newlines",
        lambda self, text: decoded.append(text) or original(self, text),
    )
    for _ in range(2):
        with path.open("a") as file:
            file.write(rows(10))
        splits.append(data.load(schema(), SPEC).train)
    assert "".join(decoded) == rows(10) * 2
    assert list(map(len, splits)) == [2010, 2020]
    assert np.shares_memory(splits[0].x, splits[1].x)


@pytest.mark.parametrize("change", ["truncated", "replaced", "rewritten", "mended"])
def test_a_file_that_did_not_just_grow_is_read_afresh(tmp_path, change):
    path = tmp_path / "a.csv"
    path.write_text(HEADER + rows(5000))
    data = LocalData(path)
    data.load(schema(), SPEC)
    body = {"truncated": rows(5), "mended": rows(2500) + "9" + rows(2500)[1:]}.get(change, rows(6000, 1))
    if change == "replaced":
        path.rename(tmp_path / "old")
    path.write_text(HEADER + body)
    os.utime(path, (1, 1))
    assert_same(data.load(schema(), SPEC).train, LocalData(path).load(schema(), SPEC).train)


def test_a_cursor_keeps_an_unended_row_for_later(tmp_path):
    path, cursor = tmp_path / "a.csv", Cursor()
    path.write_text(HEADER + rows(2) + "9.5,1,hall,x,up")
    assert paces(read_table(path, schema(), cursor=cursor)) == [0.5, 1.5]
    assert paces(read_table(path, schema(), cursor=cursor.finished())) == [9.5]
    with path.open("a") as file:
        file.write("\n" + rows(1))
    assert cursor.can_resume(path)
    assert paces(read_table(path, schema(), cursor=cursor)) == [9.5, 0.5]


def test_a_pipe_gives_each_row_before_the_next_is_asked_for(tmp_path):
    lines = (HEADER + rows(3)).encode().splitlines(keepends=True)

    class Pipe(io.BufferedIOBase):
        def read1(self, size):
            return lines.pop(0) if lines else b""

    blocks = read_table(tmp_path / "standard input", schema(), cursor=Cursor(stream=Pipe()))
    assert [(paces([block]), len(lines)) for block in blocks] == [([0.5], 2), ([1.5], 1), ([2.5], 0)]
