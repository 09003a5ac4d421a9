"""Evaluation in the simulator, where every client's data is at hand."""

import dataclasses

import numpy as np

from pocketfed.core.arrays import Vector
from pocketfed.federated.aggregator import Limits
from pocketfed.federated.evaluation import Evaluation, combined
from pocketfed.inputs.federation import Federation
from pocketfed.runtime.manifest import Manifest
from pocketfed.runtime.pool import RuntimePool
from pocketfed.runtime.signatures import Runtime, Score


class Scorer:
    """Where clients hold no rows back, each one's accuracy is estimated from its mix of classes."""

    def __init__(self, federation: Federation, manifest: Manifest, pool: RuntimePool) -> None:
        self._federation, self._manifest, self._pool = federation, manifest, pool
        test = federation.test(manifest.model)
        self._test = [] if test is None else [test]
        self._mix = None
        mix = None if test is None or manifest.schema.holds_back else federation.label_mix()
        if test is not None and mix is not None and manifest.model.task in ("classification", "binary"):
            counts, classes = np.array(list(mix.values()), np.float64), np.unique(test.y)
            if test.y.ndim == 1 and np.array_equal(classes, np.arange(counts.shape[1])):
                self._mix = counts / counts.sum(axis=1, keepdims=True)
                self._test = [test.take(test.y == label) for label in classes]

    def evaluate(
        self, weights: Vector, as_received: Vector, clients: list[str], limits: Limits
    ) -> Evaluation:
        """The server scores its exact `weights`, and `clients` the model as it reaches them."""

        def score(runtime: Runtime, client: str) -> Score | None:
            held_back = self._federation.held_back(client, self._manifest.model)
            return runtime.evaluate(as_received, held_back) if held_back else None

        parts = self._pool.evaluate_each(weights, self._test)
        scores = {c: found for c, found in zip(clients, self._pool.map(score, clients), strict=True) if found}
        on_server = combined(parts) if parts else None
        evaluation = Evaluation.of(self._manifest, limits, on_server, scores, asked=len(clients))
        if self._mix is None:
            return evaluation
        estimates = np.einsum("kc,c", self._mix, [part.accuracy or 0.0 for part in parts])
        return dataclasses.replace(evaluation, client_accuracies=tuple(estimates.tolist()))
