"""Small datasets, and stand-ins for a model's spec, for tests of what reads them."""

import numpy as np
from PIL import Image

from pocketfed.core.data_settings import DataSettings
from pocketfed.core.experiment import Experiment
from pocketfed.core.settings import ModelSettings, Settings, TrainingSettings
from pocketfed.inputs.federation import load_federation
from pocketfed.runtime.model_spec import ModelSpec

COLOURS = {"blue": (30, 60, 200), "green": (40, 190, 60), "red": (210, 40, 40)}


def load(*, task=None, seed=0, **data):
    data = {key: str(value) if key in ("path", "test_path", "dir") else value for key, value in data.items()}
    model, training = ModelSettings(name="2nn", task=task), TrainingSettings(seed=seed)
    return load_federation(Experiment(Settings(model=model, data=DataSettings(**data), training=training)))


def spec_for(federation):
    sample, schema = federation.sample(), federation.schema
    shapes = {"tensors": (), "input_shape": sample.x.shape[1:], "label_shape": sample.y.shape[1:]}
    if schema.kind == "text":
        return ModelSpec(task="tokens", input_dtype="int32", classes=258, vocabulary=258, **shapes)
    if schema.target is not None:
        return ModelSpec(task="regression", **shapes)
    return ModelSpec(
        task="classification", classes=len(schema.label_names) or int(sample.y.max()) + 1, **shapes
    )


def readings(rows, *, people=3, seed=0):
    """CSV text in which `class` follows from `pace` and `power` from `pace` and `place`."""
    random, lines = np.random.default_rng(seed), ["row_id,user,pace,tilt,firmware,place,power,class"]
    for row in range(rows):
        kind, indoors = random.integers(3), random.integers(2)
        pace = 2000 + 900 * kind + random.normal(0, 100)
        tilt = "" if row % 11 == 0 else f"{random.normal():.4f}"
        cells = [row + 1, row % people + 1, f"{pace:.2f}", tilt, 7, ("park", "gym")[indoors]]
        cells += [f"{pace / 10 + 50 * indoors:.1f}", ("Sitting", "Walking", "Jogging")[kind]]
        lines.append(",".join(map(str, cells)))
    return "\n".join(lines) + "\n"


def write_photos(folder, each, *, seed=0):
    """A folder for each of COLOURS, with noisy pictures of that colour in mixed sizes."""
    random = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for number in range(each):
            pixels = random.normal(colour, 25, (*random.integers(20, 60, 2), 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.{('png', 'JPG')[number % 2]}")
    return folder


def assert_same(left, right):
    assert (left is None) == (right is None)
    if left is not None:
        for ours, theirs in (left.x, right.x), (left.y, right.y):
            np.testing.assert_array_equal(ours, theirs, strict=True)
