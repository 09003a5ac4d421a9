"""Manifests for vectors of any layout, for tests of what does not run a graph."""

import dataclasses

from pocketfed.federated.privacy import calibrate
from pocketfed.runtime.model_spec import TensorSpec
from tests.support.fleets import demo_plan


def manifest_of(*sizes, statistics=0, **changes):
    manifest = private_plan(**changes).manifest
    tensors = [TensorSpec(f"t{at}", (size,), "trainable") for at, size in enumerate(sizes)]
    tensors += [TensorSpec("s", (statistics,), "statistic")] * bool(statistics)
    return dataclasses.replace(manifest, model=dataclasses.replace(manifest.model, tensors=tuple(tensors)))


def private_plan(**changes):
    """The demo's plan with the budget that its changed settings call for, if any."""
    plan = demo_plan(**changes)
    budget = calibrate(plan.manifest.settings)
    return dataclasses.replace(plan, manifest=dataclasses.replace(plan.manifest, budget=budget))
