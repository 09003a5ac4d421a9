"""`pocketfed.package`."""

import logging
from pathlib import Path

from pocketfed.core.files import new_folder, require_vacant
from pocketfed.edge_client.plans import read_trained
from pocketfed.extras import require
from pocketfed.federated.runs.folder import Run
from pocketfed.inputs.encoding import write_description

log = logging.getLogger(__name__)


def package(run: str | Path, out: str | Path, *, quantize: bool = False) -> list[Path]:
    """Write a run's best model into the new folder `out` for apps, and return the files.

    model.tflite predicts for one example with LiteRT alone, and model.keras is the same model for Keras.
    schema.json and labels.txt say how to encode raw inputs and name the outputs. With `quantize`, the large
    tensors of model.tflite take one byte a weight.
    """
    source, out = Run(run), Path(out)
    plan, trained = source.plan(), read_trained(source.path)
    require_vacant(out)
    require("workstation")
    from pocketfed.models.compiler.compile import package_model

    with new_folder(out) as draft:
        package_model(plan.saved_keras, plan.manifest.model, trained.weights, draft, quantize=quantize)
        write_description(plan.manifest.schema, plan.manifest.model, draft)
    log.log(logging.INFO if trained.is_finished else logging.WARNING, "packaged %s", trained.description)
    return sorted(out.iterdir())
