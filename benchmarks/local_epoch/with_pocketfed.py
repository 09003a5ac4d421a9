"""A device's own code path: `local_update` on a `Runtime`."""

import sys
from pathlib import Path

from timing import LEARNING_RATE, serve

from pocketfed.models.data.examples import Examples
from pocketfed.models.experiment.settings import TrainingSettings
from pocketfed.models.files import read_json, read_npz
from pocketfed.models.inputs.schema import Schema
from pocketfed.models.plan.local_update import local_update
from pocketfed.models.plan.model_spec import ModelSpec
from pocketfed.models.plan.runtime import Runtime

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
