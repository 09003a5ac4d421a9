"""The aggregator and the metric of docs/extending.md work unchanged in the simulator and on a fleet."""

import re
from pathlib import Path

import numpy as np
import pytest

import pocketfed
from pocketfed.broker.coordinator import service
from pocketfed.federated import metrics
from pocketfed.inputs.federation import load_federation
from pocketfed.runtime.signatures import Runtime
from pocketfed.tff_pipeline import simulator
from tests.support.experiments import unequal_experiment
from tests.support.fleets import recompute
from tests.support.network import Network

PAGE = Path(__file__).parents[2] / "docs" / "extending.md"


def test_one_more_aggregator_and_one_more_metric(tmp_path, monkeypatch):
    added = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)[:2]), added)
    monkeypatch.setattr(metrics, "METRICS", [*metrics.METRICS, added["Confidence"]])
    for module in service, simulator:
        monkeypatch.setattr(module, "aggregator_for", added["MedianAggregator"])
    changes = {"data__test_path": None, "training__rounds": 1}
    experiment = unequal_experiment(tmp_path, (30, 50, 90), model="", **changes)
    run, files = (
        pocketfed.simulate(experiment, tmp_path / "run"),
        pocketfed.split(experiment, tmp_path / "split").clients,
    )
    plan, network = run.plan(), Network(tmp_path)
    coordinator = network.coordinator(plan)
    for name, path in files.items():
        network.device(name, path)
    network.run(lambda: coordinator.commits)

    median = np.median([next(recompute(plan, files, [[name]])) for name in files], axis=0)
    spec, federation = plan.manifest.model, load_federation(experiment)
    rows = np.concatenate([federation.validation(name, spec).x for name in files])
    confidence = Runtime(plan.model_graph, spec).infer(median, rows).max(axis=1).mean()
    for checkpoint in run.checkpoint(), coordinator.commits[0]:
        np.testing.assert_allclose(checkpoint.weights, median, atol=1e-7)
        assert checkpoint.latest().scores["confidence"] == pytest.approx(confidence, rel=1e-5)
