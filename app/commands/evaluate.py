"""Score a trained model on labelled data, beside its baseline, with no network and no TensorFlow."""

import json
import logging
from pathlib import Path
from typing import Annotated

from pocketfed.cli.options import Argument, Option
from pocketfed.cli.progress import print_table, showing_notices
from pocketfed.cli.scores import caption, confusion_table, figures_table, rows_table
from pocketfed.core.records import plain
from pocketfed.edge_client.plans import read_trained
from pocketfed.edge_client.state import find_state
from pocketfed.federated.metrics import MetricSet
from pocketfed.federated.metrics.score import Score
from pocketfed.federated.metrics.summary import Summary
from pocketfed.inputs.local import read_test
from pocketfed.runtime.signatures import Runtime

log = logging.getLogger(__name__)


def evaluate(
    data: Annotated[str | Path, Option("PATH", "a file or a folder, with labels")],
    *,
    model: Annotated[
        str | Path | None,
        Argument(
            "MODEL", "a run folder or a device's state folder (default: this device's last finished model)"
        ),
    ] = None,
    fleet: Annotated[
        str | None, Option("NAME", "without MODEL, whose model to use (default: default)")
    ] = None,
) -> Summary:
    """Return a trained model's scores on all the labelled examples at `data`, beside their baselines.

    `model` and `fleet` are as for `Predictor`.
    """
    trained = read_trained(find_state(fleet) if model is None else Path(model))
    log.log(logging.INFO if trained.is_finished else logging.WARNING, "using %s", trained.description)
    manifest = trained.manifest
    examples = read_test(data, manifest.schema, manifest.model)
    runtime = Runtime(trained.graph, manifest.model)
    return Summary.of(Score.of(runtime, trained.weights, examples, MetricSet.of(manifest)))


def main(
    data: Path,
    model: Path | None,
    fleet: str | None,
    as_json: Annotated[bool, Option("--json", "print one JSON object")] = False,
) -> None:
    with showing_notices():
        summary = evaluate(data, model=model, fleet=fleet)
    if as_json:
        verdict = {"beats_baseline": summary.beats_baseline, "warnings": summary.warnings}
        print(json.dumps({"format": 1, **plain(summary), **verdict}))
        return
    for table in filter(
        None, (figures_table({"Model": summary}), rows_table(summary), confusion_table(summary))
    ):
        print_table(table)
        print()
    print(caption(summary))
    print("; ".join([summary.text(), *summary.warnings]))
