"""`pocketfed.export`."""

from pathlib import Path

from pocketfed.models.experiment.file import Experiment
from pocketfed.models.files import require_vacant
from pocketfed.models.plan.folder import write_plan
from pocketfed.models.plan.manifest import Manifest
from pocketfed.models.privacy.ledger import start_ledger
from pocketfed.models.privacy.mechanism import announce
from pocketfed.models.runs.observer import Observer
from pocketfed.workstation import prepare


def export(
    experiment: str | Path | Experiment, out: str | Path, *, observer: Observer | None = None
) -> Manifest:
    """Compile an experiment into the plan folder `out`, which `serve` runs without TensorFlow."""
    require_vacant(Path(out))
    setup = prepare(experiment, observer or Observer())
    from pocketfed.tff_pipeline.export import make_plan

    plan = make_plan(setup)
    write_plan(plan, Path(out))
    if plan.manifest.budget is not None:
        start_ledger(Path(out))
    announce(plan.manifest)
    return plan.manifest
