"""The model that a device predicts with, which a new one has to match before it takes its place."""

import contextlib
import dataclasses
from pathlib import Path

from pocketfed.core.errors import PocketfedError, ResourceError
from pocketfed.edge_client.plans import LoadedPlan, read_released
from pocketfed.edge_client.state import ModelRecord, ModelWriter
from pocketfed.federated.compression.levels import PublishedModel
from pocketfed.federated.metrics import MetricSet
from pocketfed.federated.metrics.score import Score
from pocketfed.inputs.local import LocalData, LocalSplit
from pocketfed.runtime.manifest import Manifest
from pocketfed.runtime.signatures import Runtime


class ModelInUse:
    """`id` is the model's, or None while no run has released one to this device."""

    def __init__(self, writer: ModelWriter) -> None:
        self._writer, self._state = writer, writer.state
        self.id: str | None = None
        with contextlib.suppress(PocketfedError):  # A damaged one is as good as none, and is replaced.
            if self._state.has_model(finished=True):
                self.id = PublishedModel.of(read_released(self._state).weights).id

    def replace(
        self, plan: LoadedPlan, model: PublishedModel, round_number: int, threshold: float | None
    ) -> None:
        record = ModelRecord(plan=plan.ref, round=round_number, threshold=threshold)
        self._writer.keep_finished(record, model.weights, plan.blobs)
        self.id = model.id

    def score(self, plan: LoadedPlan, split: LocalSplit, data: Path) -> Score | None:
        """Its score on the validation rows, in the terms of `plan`. None if the two cannot be compared.

        A model of an earlier plan runs on its own graph, and reads the data by its own schema.
        """
        try:
            used = read_released(self._state)
            old, new = used.manifest, plan.manifest
            if _question(old) != _question(new):
                return None
            if (old.schema, old.model) != (new.schema, new.model):
                schema = dataclasses.replace(old.schema, holdout=new.schema.holdout)
                split = LocalData(data).load(schema, old.model)
            runtime = plan.runtime if old.model_graph == new.model_graph else Runtime(used.graph, old.model)
            metrics = MetricSet.of(new)
            score = Score.of(runtime, used.weights, split.validation, metrics) if split.validation else None
        except ResourceError:
            raise
        except PocketfedError:  # It is damaged, or the data no longer suits it.
            return None
        if score is None or old.schema.target is None or new.schema.target in (None, old.schema.target):
            return score
        # The loss of a quantity is in units of its variance, which each plan took from its own sample.
        assert new.schema.target is not None
        ratio = (old.schema.target.scale / new.schema.target.scale) ** 2
        return Score(metrics, {"count": score.sums["count"], "loss": score.sums["loss"] * ratio})


def _question(manifest: Manifest) -> object:
    """What a model is asked. Two that are asked different things are neither better nor worse."""
    model, schema = manifest.model, manifest.schema
    window = schema.window
    ahead = window and (
        window.horizon * (window.period or 1),
        [schema.numbers[at].name for at in window.forecast],
    )
    return (
        model.task,
        model.label_shape,
        model.classes,
        schema.kind,
        schema.label,
        schema.label_names,
        schema.is_anomaly,
        ahead,
    )
