"""A device's own code path: `local_update` on a `Runtime`."""

import sys
from pathlib import Path

from timing import LEARNING_RATE, serve

from pocketfed.core.arrays import Examples
from pocketfed.core.files import read_json, read_npz
from pocketfed.core.settings import TrainingSettings
from pocketfed.runtime.local_update import local_update
from pocketfed.runtime.model_spec import ModelSpec
from pocketfed.runtime.schema import Schema
from pocketfed.runtime.signatures import Runtime

folder = Path(sys.argv[1])
spec = read_json(ModelSpec, folder / "spec.json", newest_format=1)
runtime = Runtime((folder / "model.tflite").read_bytes(), spec)
weights = spec.flatten(list(read_npz(folder / "weights.npz").values()))
data = read_npz(folder / "data.npz")
examples = Examples(data["x"], data["y"])
training = TrainingSettings(batch_size=spec.batch_size, learning_rate=LEARNING_RATE)
serve(
    lambda: local_update(runtime, weights, examples, training, Schema(), client="timed", round_number=1).loss
)
