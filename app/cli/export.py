"""Compile an experiment into a plan: .tflite graphs of built-in ops, checked against TensorFlow."""

import argparse

from pocketfed.cli.arguments import add_experiment, chosen_experiment
from pocketfed.cli.progress import showing_progress, size
from pocketfed.operations.export import export


def configure(parser: argparse.ArgumentParser) -> None:
    add_experiment(parser, out="PLAN", out_help="a new folder for the plan")


def run(arguments: argparse.Namespace) -> None:
    experiment = chosen_experiment(arguments)
    with showing_progress() as progress:
        manifest = export(experiment, arguments.out, observer=progress)
    model, scale = manifest.model, manifest.scale
    print(
        f"{arguments.out}: {model.size:,} weights in each round; a graph of {size(manifest.model_graph.size)}, once"
    )
    print("Besides the model and the settings, the plan tells every device:")
    sizes = f"The median and the largest client's example count ({scale.typical_client:,.0f}, {scale.largest_client:,.0f})"
    for fact in (
        *manifest.schema.disclosures(),
        f"{sizes}, the size of one trial update, and a hash of the data.",
    ):
        print(f"  - {fact}")
