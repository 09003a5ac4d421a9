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
    weights, graph, scale = manifest.model.size, size(manifest.model_graph.size), manifest.scale
    print(f"{arguments.out}: {weights:,} weights travel in each round, and a graph of {graph} once")
    print("Besides the model and the settings, the plan tells every device these facts about your data:")
    counts = f"{scale.typical_client:,.0f} and {scale.largest_client:,.0f}"
    facts = [*manifest.schema.disclosures(), "A hash of all of it."]
    if not manifest.uses_dp:
        facts.append(f"The median and the largest client's number of examples ({counts}).")
        facts.append("The size of one trial update.")
    for fact in facts:
        print(f"  - {fact}")
