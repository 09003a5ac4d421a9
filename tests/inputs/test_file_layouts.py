"""Tables as loggers and other programs write them, from `init` to a device."""

import gzip
import json

import numpy as np
import pytest

from pocketfed.commands.init import init
from pocketfed.commands.split import split
from pocketfed.core.data_settings import DataSettings
from pocketfed.core.errors import PocketfedError
from pocketfed.core.experiment import as_experiment
from pocketfed.inputs.federation import load_federation
from pocketfed.inputs.local import LocalData
from pocketfed.inputs.parsing.file_names import likely_pattern
from pocketfed.inputs.reading import kind_of, read_inputs
from tests.support.data import assert_same, load, spec_for

VALUES = [[row * 37 % 41 + 0.25, row * 13 % 17 - 8.0] for row in range(41)]
LABELS = [("été", "hiver")[row % 2] for row in range(41)]
NAMES = ("heat", "wind", "season")


def table(line="{a},{b},{y}", header="heat,wind,season\n"):
    pairs = enumerate(zip(VALUES, LABELS, strict=True), 1)
    return header + "".join(line.format(n=n, a=a, b=b, y=y) + "\n" for n, ((a, b), y) in pairs)


JSON_LINES = table('{{"season": "{y}", "heat": {a}, "wind": {b}}}', "")
LAYOUTS = {
    "a.txt": (table(), {}),
    "a.LOG": (table().replace(",", "|"), {}),
    "aligned.dat": (table("  {a:8}\t {b}  {y} ", "A title of five words\n# heat wind  season\n"), {}),
    "r.txt": (table('"{n}" {a} {b} "{y}"', '"heat" "wind" "season"\n'), {}),
    "r.tsv": (table("{n}\t{a}\t{b}\t{y}", "heat\twind\tseason\n"), {}),
    "r.csv": (table('"r{n}",{a},{b},"{y}"'), {}),
    "resaved.csv": (table("{n},{a},{b},{y}", "heat,wind,season,\n,,,\n"), {}),
    "unitless.csv": (table(header="heat,wind,season\n-,-,-\n"), {}),
    "bare.data": (table(header=""), {"columns": NAMES}),
    "bare.txt": (table("{a} {b} {y}", "Some notes\n"), {"columns": NAMES}),
    "ended.txt": (table("{a},{b},{y};", ""), {"columns": NAMES}),
    "renamed.csv": (table(header="T,W,S\n"), {"columns": NAMES}),
    "latin.csv": (table(), {"encoding": "cp1252"}),
    "unicode.txt": (table().replace(",", "\t"), {"encoding": "utf-16"}),
    "a.csv.gz": (table(), {}),
    "a.jsonl": (JSON_LINES, {}),
    "json.log": (JSON_LINES, {}),
    "a.json": (JSON_LINES, {}),
}


def write(folder, name, text, encoding="utf-8"):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text.encode(encoding)) if name.endswith(".gz") else text.encode(encoding))
    return path


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_reads_alike_in_the_sample_on_a_device_and_for_predict(tmp_path, name):
    (text, options), data = LAYOUTS[name], tmp_path / "data"
    write(data, name, text, options.get("encoding", "utf-8"))
    write(data, "README.txt", "What these files are.\n")
    with pytest.raises(PocketfedError, match="--label"):
        init(tmp_path, data=data, **options)
    experiment = as_experiment(init(tmp_path, data=data, label="season", **options).experiment)
    federation = load_federation(experiment.changed({"data.clients": 1}))
    schema, spec, examples = federation.schema, spec_for(federation), federation.source.examples
    assert examples.x.tolist() == VALUES
    assert [schema.label_names[y] for y in examples.y] == LABELS
    assert np.concatenate([block.x for block in read_inputs(data, schema)]).tolist() == VALUES
    assert (
        sum(map(len, filter(None, [(held := LocalData(data).load(schema, spec)).train, held.validation])))
        == 41
    )
    share = split(experiment.changed({"data.clients": 1}), tmp_path / "split").clients["0"]
    assert_same(LocalData(share).load(schema, spec).train, federation.client("0", spec))


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("a.csv", table(header=""), {"label": "season"}, "no header; name its 3 columns with --columns"),
        ("a.csv", "3,1,0\n4,0,1\n", {"label": "1"}, "no header"),
        (
            "a.csv",
            table(header=""),
            {"label": "a", "columns": ("a", "b")},
            "3 cells, but data.columns names 2",
        ),
        ("a.csv", table("{n},{a},5,{y}", "id,heat,season\n"), {"label": "season"}, "3 cells, but 4"),
        ("a.csv", table(), {"label": "season", "encoding": "ascii"}, "not ascii text"),
        ("a.csv", table(), {"label": "season", "encoding": "rot13"}, "must be an encoding"),
        ("a.csv", table(), {"label": "season", "label_from": "file"}, "keep one"),
        ("a.csv", table(), {"name_pattern": "{label}{client}"}, "must look like"),
        ("a.csv", table(), {"name_pattern": "{label}_*"}, r"a\.csv: its name does not fit"),
        ("a.jsonl", JSON_LINES + "[1]\n", {"label": "season"}, "row 42 is not one JSON object"),
        ("a.json", '[\n{"a": 1, "b": 2},\n{"a": 1, "b": 2}\n]\n', {"label": "a"}, "neither JSON Lines"),
        ("a.json", '{"users": ["a"], "user_data": {"a": {"x": [[1], [1, 2]], "y": [0, 1]}}}', {}, "LEAF"),
        ("a.xlsx", "PK", {"label": "a"}, "an Excel workbook.*CSV"),
        ("a.parquet", "PAR1", {}, "a Parquet file.*to_csv"),
    ],
    ids=range(14),
)
def test_what_cannot_be_read_is_named_with_the_remedy(tmp_path, name, text, options, message):
    for data in write(tmp_path / "data", name, text), tmp_path / "data":
        with pytest.raises(PocketfedError, match=message):
            init(tmp_path, data=data, **options)


def test_another_encoding_is_never_guessed(tmp_path):
    with pytest.raises(PocketfedError, match="--encoding"):
        init(tmp_path, data=write(tmp_path, "a.csv", table(), "cp1252"), label="season")


def test_prose_stays_prose_and_a_setting_makes_prose_of_a_table(tmp_path):
    lines = [
        f"On day {day}, we walked{' on and' * (day % 5)} on{', slowly' * (day % 3)}.\n" for day in range(30)
    ]
    assert kind_of(write(tmp_path, "a.txt", "".join(lines)), has_label=False) == "text"
    assert load(path=write(tmp_path, "b.txt", table()), sequence_length=9, clients=1).schema.kind == "text"


def test_a_headerless_file_to_predict_from_needs_no_label(tmp_path):
    federation = load(
        path=write(tmp_path, "a.csv", table(header="")), label="season", columns=NAMES, clients=1
    )
    (block,) = read_inputs(write(tmp_path, "b.csv", table("{a},{b}", "")), federation.schema)
    assert (block.x.tolist(), block.rows[0]) == (VALUES, 1)


def test_nested_json_gives_a_column_for_each_value(tmp_path):
    path = write(
        tmp_path, "a.jsonl", table('{{"s": {{"t": [{a}, {b}]}}, "y": "{y}"}}', "") + '{"y": "été"}\n'
    )
    federation = load(path=path, label="y", clients=1)
    assert [column.name for column in federation.schema.columns] == ["s.t.0", "s.t.1"]
    np.testing.assert_array_equal(federation.source.examples.x, [*VALUES, [np.nan] * 2])


def test_rotated_logs_are_read_oldest_first_and_once(tmp_path):
    header, *lines = table().splitlines(keepends=True)
    for at, name in enumerate(["log.csv.10.gz", "log.csv.2.gz", "log.csv.1", "log.csv"]):
        write(tmp_path, name, header + "".join(lines[at * 11 : at * 11 + 11]))
    (tmp_path / "log.csv.1.gz").write_bytes(b"\x1f\x8b")
    federation = load(path=tmp_path, label="season", per_client=True)
    assert (federation.source.examples.x.tolist(), list(federation.rows)) == (VALUES, ["log"])
    (tmp_path / "log.csv.3.gz").write_bytes(gzip.compress(table().encode())[:-20])
    assert LocalData(tmp_path).load(federation.schema, spec_for(federation)).omitted_files == 1


def test_a_file_that_expands_without_end_is_refused(tmp_path):
    with pytest.raises(PocketfedError, match="expands to over 250 times its size"):
        load(path=write(tmp_path, "a.csv.gz", table() + f"#{'a' * 100_000}\n" * 400), label="season")


@pytest.mark.parametrize(
    ("names", "options", "clients"),
    [
        (["sit_down.csv", "sit_down_2.csv", "sit_up01.csv", "sit_up (2).csv"], {"label_from": "file"}, None),
        (
            ["a/sit_down/1.csv", "b/sit_down/1.csv", "a/sit_up/1.csv", "b/sit_up/1.csv"],
            {"label_from": "folder"},
            None,
        ),
        (
            ["a-sit_down.csv", "b-sit_down.csv", "a-sit_up.csv", "b-sit_up.csv"],
            {"name_pattern": "{client}-{label}"},
            "ab",
        ),
    ],
    ids=["file", "folder", "pattern"],
)
def test_labels_come_from_names(tmp_path, names, options, clients):
    for name in names:
        write(tmp_path / "data", name, table("{a},{b}", "heat,wind\n"))
    experiment = init(tmp_path, data=tmp_path / "data", **options).experiment
    federation = load_federation(as_experiment(experiment))
    schema, spec = federation.schema, spec_for(federation)
    assert schema.label_names == ("sit_down", "sit_up")
    assert clients is None or list(federation.rows) == list(clients)
    assert set(LocalData(tmp_path / "data" / names[-1]).load(schema, spec).train.y) == {1}
    name, share = next(iter(split(experiment, tmp_path / "split").clients.items()))
    assert_same(LocalData(share).load(schema, spec).train, federation.client(name, spec))


def test_only_a_first_part_that_stands_alone_is_taken_for_the_label(tmp_path):
    crossed = [tmp_path / f"{word}_{who}_1.wav" for word in ("yes", "no") for who in ("ann", "bo")]
    assert likely_pattern(crossed) == "{label}_*"
    assert likely_pattern([tmp_path / f"{name}_1.wav" for name in ("sit_down", "sit_up", "run_fast")]) is None
    with pytest.raises(PocketfedError, match="keep one"):
        DataSettings(path="a", per_client=True, name_pattern="{client}_*")


def test_leaf_users_are_clients(tmp_path):
    users = {name: {"x": VALUES[at::2], "y": [0, 1] * 10} for at, name in enumerate(["ann", "bo"])}
    users["ann"]["y"].append(2)
    write(tmp_path, "all.json", json.dumps({"users": list(users), "user_data": users}))
    write(tmp_path, "notes.json", "{}")
    federation = load(path=tmp_path)
    held = {name: federation.source.examples.x[rows].tolist() for name, rows in federation.rows.items()}
    assert held == {name: each["x"] for name, each in users.items()}


def test_row_names_are_found_where_the_last_column_is_mostly_empty(tmp_path):
    rows = (f'"{n}",{a},"{LABELS[n - 1]}",{b if n % 9 == 0 else ""}\n' for n, (a, b) in enumerate(VALUES, 1))
    data = write(tmp_path, "r.csv", '"heat","season","wind"\n' + "".join(rows))
    source = load_federation(as_experiment(init(tmp_path, data=data, label="season").experiment)).source
    assert source.schema.label_names == ("hiver", "été")
    assert source.examples.x[:, 0].tolist() == [a for a, _ in VALUES]
