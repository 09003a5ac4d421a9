import numpy as np
import pytest

from pocketfed.core.arrays import Examples
from pocketfed.core.errors import PocketfedError
from pocketfed.core.records import plain, read_record
from pocketfed.inputs.federation import federation_from, write_split
from pocketfed.inputs.local import LocalData, read_test
from pocketfed.runtime.schema import Schema
from tests.support.data import assert_same, load, readings, spec_for, write_photos


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    """The [data] table for each kind of data."""
    folder, random = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    (folder / "a.csv").write_text(readings(120))
    (folder / "test.csv").write_text(readings(30, seed=1).replace("gym", "=roof()"))
    (folder / "a.txt").write_text("".join(f"line {number} {'x' * number}\n" for number in range(40)))
    x, y = random.normal(5, 3, (60, 4, 2)), random.integers(3, size=60)
    np.savez(folder / "a.npz", x=x, y=y, client=np.array(["../up", ".dot", "a b"]).repeat(20))
    np.savez(folder / "named.npz", x=x, y=np.array([b"no", b"yes", b"Yes"])[y])
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        (folder / f"{name}.bin").write_bytes(random.integers(10, size=(8, 3073), dtype=np.uint8).tobytes())
    table = {"path": folder / "a.csv", "label": "class", "client": "user", "drop": ("ROW_ID",)}
    return {
        "table": table,
        "table with a test set": table | {"test_path": folder / "test.csv", "holdout": 0.1},
        "regression": table | {"label": "power", "partition": "shards", "clients": 4},
        "arrays": {"path": folder / "a.npz", "scaling": "standard"},
        "named arrays": {"path": folder / "named.npz", "test_path": folder / "named.npz", "clients": 2},
        "images": {"path": write_photos(folder / "photos", 8), "image_size": 8, "clients": 2},
        "text": {"path": folder / "a.txt", "sequence_length": 16, "clients": 2},
        "mnist": {"name": "mnist-sample", "partition": "dirichlet", "imbalance": 1.0, "max_clients": 3},
        "cifar": {"name": "cifar10", "dir": folder, "clients": 2, "holdout": 0.3},
    }


@pytest.mark.parametrize(
    "kind",
    [
        "table",
        "table with a test set",
        "regression",
        "arrays",
        "named arrays",
        "images",
        "text",
        "mnist",
        "cifar",
    ],
)
def test_devices_get_from_the_split_exactly_what_the_simulator_has(kinds, kind, tmp_path):
    federation = load(**kinds[kind])
    schema, spec = read_record(Schema, plain(federation.schema)), spec_for(federation)
    assert schema == federation.schema
    split = write_split(federation, tmp_path / "split")
    assert sorted(split.clients.values()) == sorted((tmp_path / "split" / "clients").glob("[!.]*"))
    for name, size in federation.sizes.items():
        local = LocalData(split.clients[name]).load(schema, spec)
        assert len(local.train) == size
        assert_same(local.train, federation.client(name, spec))
        assert_same(local.validation, federation.validation(name, spec))
    assert_same(split.test and read_test(split.test, schema, spec), federation.test(spec))
    assert (
        federation.is_validation.any()
        == schema.has_validation
        == (split.test is None or "holdout" in kinds[kind])
    )


def test_only_training_rows_inform_the_scaling_and_categories(kinds):
    federation = load(**kinds["table with a test set"])
    spec = spec_for(federation)
    x = np.concatenate([federation.client(name, spec).x for name in federation.sizes])
    np.testing.assert_allclose([x[:, 0].mean(), x[:, 0].std()], [0, 1], atol=1e-6)
    assert federation.schema.columns[3].categories == ("gym", "park")
    assert "'place' (2)" in " ".join(federation.schema.disclosures())


def test_a_quantity_is_scaled_by_the_training_rows(kinds):
    federation = load(**kinds["regression"])
    y = np.concatenate([federation.client(name, spec_for(federation)).y for name in federation.sizes])
    np.testing.assert_allclose([y.mean(), y.std()], [0, 1], atol=1e-6)
    assert federation.label_mix() is None


def test_neither_the_seed_nor_the_order_of_columns_moves_a_row_across(kinds, tmp_path):
    turned = [",".join(line.split(",")[::-1]) for line in readings(120).splitlines()]
    (tmp_path / "a.csv").write_text("\n".join(turned))
    other = load(**kinds["table"] | {"path": tmp_path / "a.csv", "partition": "iid", "clients": 5}, seed=9)
    assert other.is_validation.tolist() == load(**kinds["table"]).is_validation.tolist()


def test_each_entry_of_a_folder_can_be_a_client(tmp_path):
    for person in "ann", "bo":
        write_photos(tmp_path / "photos" / person, 2)
    photos = load(path=tmp_path / "photos", per_client=True, image_size=8, holdout=0)
    assert photos.label_mix() == {"ann": [2, 2, 2], "bo": [2, 2, 2]}
    (tmp_path / "logs" / "bo").mkdir(parents=True)
    for name, rows in ("ann", 10), ("bo/1", 20), ("bo/2", 5):
        (tmp_path / "logs" / f"{name}.csv").write_text(readings(rows))
    assert load(path=tmp_path / "logs", label="class", per_client=True, holdout=0).sizes == {
        "ann": 10,
        "bo": 25,
    }


def test_listed_classes_keep_their_order_and_may_be_absent_from_the_sample(kinds):
    federation = load(**kinds["table"], classes=("walking", "Rowing", "sitting", "jogging"), holdout=0)
    assert np.sum(list(federation.label_mix().values()), axis=0)[:2].tolist() == [
        readings(120).count("Walk"),
        0,
    ]


def test_a_client_whose_every_row_is_a_validation_row_is_left_out(kinds, caplog):
    federation = load(**kinds["table"] | {"partition": "iid", "clients": 120})
    assert len(federation.sizes) == 120 - federation.is_validation.sum()
    assert "clients left out" in caplog.text


def test_the_sample_has_even_the_rarest_label():
    y = np.zeros(5000, int)
    y[4321] = 7
    federation = federation_from(
        {"a": Examples(np.ones((5000, 2)), y), "empty": Examples(y[:0], y[:0])}, None
    )
    assert federation.sizes == {"a": 5000}
    assert len(federation.sample()) < 500
    assert set(federation.sample().y) == {0, 7}


def test_the_fingerprint_follows_the_data_and_its_division(kinds):
    changes = {}, {"seed": 1}, {"max_test_examples": 10}, {"holdout": 0.1}, {"partition": "shards"}
    prints = [load(name="mnist-sample", **change).fingerprint() for change in (*changes, {})]
    assert len(set(prints)) == len(changes)


def test_only_pictures_of_bytes_are_scaled_unasked(tmp_path):
    for shape, dtype, largest in ((9, 9), np.uint8, 1), ((81,), np.uint8, 255), ((9, 9), np.float32, 255):
        np.savez(tmp_path / "a.npz", x=np.full((4, *shape), 255, dtype), y=[0, 1, 0, 1])
        assert load(path=tmp_path / "a.npz", clients=1, holdout=0).sample().x.max() == largest


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("table", {"label": None}, "data.label must name"),
        ("table", {"label": "clas"}, "did you mean 'class'"),
        ("table", {"drop": ("nope",)}, "has no column 'nope'"),
        ("table", {"client": "class"}, "must be different columns"),
        ("table", {"client": "tilt"}, "row 2, column 'tilt': '' names no client"),
        ("table", {"clients": 5}, "the data names 3 clients"),
        ("table", {"classes": ("Walking", "Sitting")}, "'Jogging', which data.classes lacks"),
        ("table", {"label": "firmware"}, "2 to 10,000 classes, but the data has 1"),
        ("table", {"image_size": 8}, "data.image_size has no use with a table"),
        ("table", {"client": None, "per_client": True}, "needs a folder"),
        ("table", {"task": "regression"}, "row 2, column 'class': .* is not a number"),
        ("regression", {"partition": "dirichlet"}, "needs labels that are classes"),
        ("text", {"partition": "shards"}, "a single label for each example"),
        ("images", {"partition": "natural"}, "who holds each row"),
        ("mnist", {"label": "x"}, "data.label goes with data.path"),
        ("mnist", {"name": None}, "either name or path"),
    ],
)
def test_settings_that_do_not_fit_the_data_are_explained(kinds, kind, change, message):
    with pytest.raises(PocketfedError, match=message):
        load(**kinds[kind] | change)
