import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pocketfed.core.arrays import Examples
from pocketfed.core.errors import PocketfedError
from pocketfed.inputs.encoding import features
from pocketfed.inputs.formats.base import joined
from pocketfed.inputs.formats.table import read_records, read_table, to_csv
from pocketfed.inputs.parsing.categories import as_cell, category_code, in_order, tidy
from pocketfed.inputs.parsing.numbers import read_number, read_numbers
from pocketfed.runtime.schema import Column, Scaling, Schema

COLUMNS = (
    Column("mass_g", Scaling(1000, 500)),
    Column("depth", Scaling(0, 2)),
    Column("site", categories=("Île", "North")),
)
CLEAN = "mass_g,depth,site,kind\n1500,1.5,North,cat\n250,-3.25,Île,dog\n2000,,,cat\n"
INPUTS = [[1, 0.75, 0, 1], [-1.5, -1.625, 1, 0], [2, 0, 0, 0]]


def schema(**changes):
    return Schema(kind="table", columns=COLUMNS, label="kind", label_names=("cat", "dog"), **changes)


@pytest.fixture
def read(tmp_path):
    def read(text, **changes):
        path = tmp_path / "log.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        stored = joined(list(read_table(path, schema(**changes))), path)
        return features(stored.x, schema()).tolist(), stored.y.tolist()

    return read


GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED_FORMS = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1500", "1.500").replace("2000", "2.000"),
    "thousands commas": CLEAN.replace("1500", '"1,500"'),
    "quoted decimal commas": CLEAN.replace("1.5", '"1,5"').replace("-3.25", '"-3,25"'),
    "sep line": "sep=;\n" + GERMAN,
    "title": "Pets, by kind\nkind,,,\n\n" + CLEAN,
    "units": CLEAN.replace("kind\n", "kind\ng,mm,,\n"),
    "empty rows": CLEAN.replace("dog\n", "dog\n\n,,,\n  \n") + ",,,\n",
    "totals": CLEAN + "3750,-1.75,,Total\n",
    "footer": CLEAN + "\nSource: the vet\n",
    "comment": CLEAN.replace("dog\n", "dog\n# restarted, at noon\n"),
    "upper case": CLEAN.upper(),
    "names as words": CLEAN.replace("mass_g", "Mass (g)"),
    "spaces": CLEAN.replace(",", " , "),
    "decomposed accent": CLEAN.replace("Î", "I\u0302"),
    "other order": "\n".join(",".join(line.split(",")[::-1]) for line in CLEAN.split("\n")),
    "extra column": CLEAN.replace("\n", ",x\n"),
    "trailing separator": CLEAN.replace("cat\n", "cat,\n"),
    "words for missing": CLEAN.replace(",,,", ",#DIV/0!,N/A,"),
    "minus sign": CLEAN.replace("-", "\u2212"),
    "accounting": CLEAN.replace("-3.25", "($3.25)").replace("1.5", "150%"),
    "joined logs": CLEAN.replace("dog\n", "dog\n\ufeffmass_g,depth,site,kind\n"),
    "unlabelled row": CLEAN + "1,oops,North,\n",
    "row names": 'mass_g,depth,site,kind\n"1",1500,1.5,North,cat\n"2",250,-3.25,Île,dog\n"5",2000,,,cat\n',
    "half-written row": CLEAN + "17,2.",
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_file_as_people_save_it_reads_like_the_clean_one(read, form):
    assert read(SAVED_FORMS[form]) == (INPUTS, [0, 1, 0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("250", "heavy"), "row 3, column 'mass_g': 'heavy' is not a number"),
        ("Title\n\n" + CLEAN.replace("250", "2_50"), "row 5, column 'mass_g': '2_50' is not a number"),
        (CLEAN.replace("250", "inf"), "row 3, column 'mass_g': 'inf' is not a number"),
        (CLEAN.replace("250", "1e99"), "row 3, column 'mass_g': '1e99' is too large"),
        (CLEAN.replace("-3.25", '"-3,25"'), "row 3, column 'depth': '-3,25' does not mark its decimals"),
        (CLEAN.replace("dog", "eel"), "row 3, column 'kind': 'eel' is not among the classes"),
        (CLEAN.replace("depth", "dept"), "has no column 'depth'; did you mean 'dept'"),
        (CLEAN.replace("\n", ",Depth\n").replace("depth", "DEPTH"), "has 2 columns named 'depth'"),
        (CLEAN.replace("1.5", "1,5"), "row 2 does not have the header's 4 cells, but 5"),
        (CLEAN.replace("250,", ""), "row 3 does not have the header's 4 cells, but 3"),
        (CLEAN.replace("dog\n", "dog\n1;2;North;cat\n"), "row 4 does not have the header's 4 cells, but 1"),
        (CLEAN.replace("dog", '"dog'), "row 3 has a stray or unclosed quotation mark"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("mass_g;depth;site;kind\n1.500;2;North;cat\n", "'1.500' may have decimals or thousands"),
        ("mass_g,depth,site,kind" + ",x" * 20_000, "more than 20,000 columns"),
    ],
    ids=range(16),
)
def test_a_fault_is_named_with_its_place(read, text, message):
    with pytest.raises(PocketfedError, match=r"log\.csv: .*" + message):
        read(text)


def test_the_decimal_setting_settles_what_the_file_cannot(read):
    text = "mass_g;depth;site;kind\n1.500;2;North;cat\n"
    assert read(text, decimal=",")[0][0][0] == 1
    assert read(text, decimal=".")[0][0][0] == pytest.approx(-1.997)


def test_rows_are_numbered_across_blocks(read):
    with pytest.raises(PocketfedError, match="row 9005, column 'depth'"):
        read(CLEAN + "1,1,North,cat\n" * 9000 + "1,x,North,cat\n")


def test_a_new_category_counts_as_missing_with_one_warning(read, caplog):
    assert read(CLEAN + "1000,0,South,cat\n" * 2)[0][3] == [0, 0, 0, 0]
    assert len(caplog.messages) == 1
    assert "row 5, column 'site': 'South'" in caplog.text


def test_a_wild_reading_is_clipped(read):
    assert read(CLEAN.replace("1500", "1e30"))[0][0][0] == 10


def test_rows_from_a_program_are_read_like_a_file():
    records = [
        {"Site": "north", "depth": 1.5, "mass_g": 1500, "other": object()},
        {"mass_g": "250", "depth": np.float32(-3.25), "site": "Île"},
        {"mass_g": 2000, "depth": math.nan, "site": None},
    ]
    assert features(read_records(records, schema()), schema()).tolist() == INPUTS
    with pytest.raises(PocketfedError, match="row 1: has no column 'depth'"):
        read_records([records[0], {"mass_g": 1}], schema())


@given(st.decimals(-(10**9), 10**9, places=2), st.sampled_from(["", " ", "\xa0", "'", "mark"]), st.booleans())
def test_numbers_read_the_same_in_any_convention(number, group, comma):
    mark, other = ",." if comma else ".,"
    text = f"{number:,}".translate({ord(","): other if group == "mark" else group, ord("."): mark})
    assert read_number(text, mark) == float(number)


@given(st.lists(st.text("0123456789.,-+e_ nNaA", max_size=6), min_size=1, max_size=3), st.sampled_from(".,"))
def test_the_quick_way_to_read_numbers_agrees_with_the_careful_one(cells, mark):
    careful = [math.inf if (value := read_number(cell, mark)) is None else value for cell in cells]
    np.testing.assert_array_equal(read_numbers(cells, mark), careful)


words = (
    st.text("ab=+-@'\",;#\t 1.", min_size=1, max_size=5)
    .map(tidy)
    .filter(lambda word: category_code(word) > 0)
)
numbers = st.floats(-1e30, 1e30).map(lambda number: number + 0.0) | st.just(math.nan)


@given(st.lists(st.tuples(numbers, numbers, words, st.integers(0, 1)), min_size=1, max_size=5))
def test_a_written_table_reads_back_exactly(tmp_path_factory, rows):
    x = np.array([(mass, depth, category_code(site)) for mass, depth, site, _ in rows])
    stored = Examples(x, np.array([row[3] for row in rows]))
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(to_csv(stored, schema(), {category_code(row[2]): row[2] for row in rows}))
    (again,) = read_table(path, schema())
    assert again.x.tobytes() == x.tobytes()
    assert again.y.tolist() == stored.y.tolist()


@given(st.text('ab,;\t"\n\r1.#-', max_size=40))
def test_any_text_is_read_or_refused_in_one_line(tmp_path_factory, body):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(CLEAN + body)
    try:
        assert features(next(read_table(path, schema())).x, schema()).tolist()[:3] == INPUTS
    except PocketfedError as fault:
        assert "\n" not in str(fault)
        assert "any.csv: row " in str(fault)


def test_a_formula_is_written_as_text_and_a_negative_number_is_not():
    assert [as_cell(text) for text in ("=1+1", "@x", "-1", "-a")] == ["'=1+1", "'@x", "-1", "'-a"]


def test_words_sort_as_people_would():
    assert in_order(["b", "10", "A2", "9", "a10"]) == ("9", "10", "A2", "a10", "b")
