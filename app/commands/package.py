"""Write a run's trained model for apps: model.tflite, model.keras, schema.json and labels.txt.

A program with only LiteRT and these files gives the same answers as `pocketfed predict`.
"""

import logging
from pathlib import Path
from typing import Annotated, Any

from pocketfed.cli.options import Argument, Option
from pocketfed.cli.progress import showing_notices, size
from pocketfed.commands.predict import Threshold, checked_threshold
from pocketfed.core.files import new_folder, require_vacant
from pocketfed.edge_client.plans import read_trained
from pocketfed.extras import require
from pocketfed.federated.runs.folder import Run
from pocketfed.inputs.encoding import write_description
from pocketfed.inputs.formats.named import row_positions

log = logging.getLogger(__name__)


def package(
    run: Annotated[str | Path, Argument("RUN", "the run folder")],
    out: Annotated[str | Path, Option("DIR", "a new folder for the files")],
    *,
    quantize: Annotated[bool, Option("--quantize", "store large tensors as 8-bit integers")] = False,
    threshold: Threshold = None,
) -> list[Path]:
    """Write a run's best model into the new folder `out` for apps, and return the files.

    model.tflite predicts for one example with LiteRT alone, and model.keras is the same model for Keras.
    schema.json and labels.txt say how to encode raw inputs and name the outputs. With `quantize`, the large
    tensors of model.tflite take one byte a weight. `threshold` replaces an anomaly detector's own.
    """
    source, out = Run(run), Path(out)
    plan, trained = source.plan(), read_trained(source.path)
    threshold = checked_threshold(trained, threshold)
    require_vacant(out)
    require("workstation")
    from pocketfed.models.compiler.compile import package_model

    with new_folder(out) as draft:
        package_model(
            plan.saved_keras,
            plan.manifest.model,
            trained.weights,
            draft,
            quantize=quantize,
            positions=row_positions(plan.manifest.schema, plan.manifest.model),
        )
        write_description(plan.manifest.schema, plan.manifest.model, draft, threshold)
    log.log(logging.INFO if trained.is_finished else logging.WARNING, "packaged %s", trained.description)
    return sorted(out.iterdir())


def main(**options: Any) -> None:
    with showing_notices():
        files = package(**options)
    for path in files:
        print(f"{path}  {size(path.stat().st_size)}")
