"""Compile an experiment into a plan: .tflite graphs of built-in ops, checked against TensorFlow."""

from pathlib import Path
from typing import Annotated

from pocketfed.cli.options import Changes, ExperimentSource, Option, read_changed
from pocketfed.cli.progress import showing_progress, size
from pocketfed.core.files import require_vacant
from pocketfed.federated.privacy import announce
from pocketfed.federated.round_metrics import Observer
from pocketfed.federated.runs.ledger import start_ledger
from pocketfed.runtime.manifest import Manifest
from pocketfed.runtime.plan import write_plan
from pocketfed.workstation import prepare


def export(
    experiment: ExperimentSource,
    out: Annotated[str | Path, Option("PLAN", "a new folder for the plan")],
    *,
    observer: Observer | None = None,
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


def main(experiment: Path, out: Path, changes: Changes = ()) -> None:
    chosen = read_changed(experiment, changes)
    with showing_progress() as progress:
        manifest = export(chosen, out, observer=progress)
    weights, graph, scale = manifest.model.size, size(manifest.model_graph.size), manifest.scale
    print(f"{out}: {weights:,} weights travel in each round, and a graph of {graph} once")
    print("Besides the model and the settings, the plan tells every device these facts about your data:")
    counts = f"{scale.typical_client:,.0f} and {scale.largest_client:,.0f}"
    facts = [*manifest.schema.disclosures(), "A hash of all of it."]
    if not manifest.uses_dp:
        facts.append(f"The median and the largest client's number of examples ({counts}).")
        facts.append("The size of one trial update.")
    for fact in facts:
        print(f"  - {fact}")
