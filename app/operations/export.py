"""`pocketfed.export`."""

from pathlib import Path

from pocketfed.core.experiment import Experiment
from pocketfed.core.files import require_vacant
from pocketfed.federated.privacy import announce
from pocketfed.federated.round_metrics import Observer
from pocketfed.federated.runs.ledger import start_ledger
from pocketfed.runtime.manifest import Manifest
from pocketfed.runtime.plan import write_plan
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
    if plan.manifest.uses_dp:
        start_ledger(Path(out))
    announce(plan.manifest)
    return plan.manifest
