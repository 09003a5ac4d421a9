"""A new format needs only its class and its line in FORMATS, and the task is guessed in one place."""

import numpy as np
import pytest

import pocketfed
from pocketfed.core.arrays import Examples
from pocketfed.core.errors import PocketfedError
from pocketfed.inputs.encoding import encode_inputs
from pocketfed.inputs.federation import write_split
from pocketfed.inputs.formats.arrays import load_files
from pocketfed.inputs.formats.base import Format, UnlabelledBlock
from pocketfed.inputs.formats.labels import guess_task
from pocketfed.inputs.local import LocalData
from pocketfed.inputs.reading import FORMATS, read_inputs
from pocketfed.runtime.schema import Schema
from tests.support.data import assert_same, load, spec_for


class PulseFormat(Format):
    """A file holds four signed bytes, and its name starts with its class, as in high_3.pulse."""

    suffixes = (".pulse",)
    expected = "a folder of .pulse files"

    def load(self, files, root, data, task):
        names = tuple(sorted({file.name.split("_")[0] for file in files}))
        return load_files(self, Schema(kind="pulse", label_names=names), dict.fromkeys(files, root), root)

    def read(self, file, root, schema, omissions):
        (block,) = self.read_unlabelled(file, schema)
        yield Examples(block.x, np.array([schema.label_names.index(file.name.split("_")[0])]))

    def read_unlabelled(self, file, schema):
        yield UnlabelledBlock(file, [0], np.fromfile(file, np.int8)[np.newaxis])

    def features(self, x, schema):
        return x / 128


@pytest.fixture
def pulses(tmp_path, monkeypatch):
    monkeypatch.setitem(FORMATS, "pulse", PulseFormat())
    for start, person in enumerate(("ann", "bo")):
        (folder := tmp_path / "pulses" / person).mkdir(parents=True)
        for number in range(20):
            (folder / f"{('low', 'high')[number % 2]}_{number}.pulse").write_bytes(
                bytes([start, number, 64, 0])
            )
    return tmp_path / "pulses"


def test_a_new_format_gives_the_simulator_and_devices_the_same_examples(pulses, tmp_path):
    federation = load(path=pulses, per_client=True)
    schema, spec = federation.schema, spec_for(federation)
    assert (schema.label_names, list(federation.sizes)) == (("high", "low"), ["ann", "bo"])
    assert federation.is_validation.any()
    for name, split_file in write_split(federation, tmp_path / "split").clients.items():
        for path in pulses / name, split_file:
            local = LocalData(path).load(schema, spec)
            assert_same(local.train, federation.client(name, spec))
            assert_same(local.validation, federation.validation(name, spec))
    (block,) = read_inputs(pulses / "ann" / "low_16.pulse", schema)
    assert encode_inputs(block.x, schema, spec).tolist() == [[0, 0.125, 0.5, 0]]


def test_init_takes_a_new_format_and_other_formats_settings_are_refused(pulses, tmp_path):
    starter = pocketfed.init(tmp_path / "start", data=pulses, per_client=True)
    assert "Inputs: pulse of shape (4,)." in starter.findings
    assert "keras.Input((4,))" in starter.model.read_text()
    with pytest.raises(PocketfedError, match="image_size has no use with pulse"):
        load(path=pulses, image_size=8)


@pytest.mark.parametrize(
    ("y", "known", "task"),
    [
        ([0, 1, 1], {}, "classification"),
        ([0, 1, 1], {"label_per_output": True}, "binary"),
        ([0, 1.5], {}, "regression"),
        ([-1, 1], {}, "regression"),
        (range(30), {}, "classification"),
        (range(1, 31), {}, "regression"),
        (range(1, 31), {"label_per_output": False}, "classification"),
        ([[0, 1], [1, 1]], {}, "binary"),
        ([[0, 2], [1, 1]], {}, "regression"),
        ([[0, 2], [1, 1]], {"reads_tokens": True}, "tokens"),
    ],
)
def test_the_task_follows_from_the_labels_and_what_is_known_of_the_model(y, known, task):
    assert guess_task(np.array(y), **known) == task
