"""The plan that a device follows, kept by hash in memory and in its state folder."""

import contextlib
from dataclasses import dataclass

from pocketfed.broker.protocol.transfer import Blob
from pocketfed.models.data.examples import Vector
from pocketfed.models.files import from_json
from pocketfed.models.plan.manifest import PLAN_FORMAT, BlobRef, Manifest
from pocketfed.models.plan.runtime import Runtime
from pocketfed.models.runs.device_state import DeviceState, KeptModel


@dataclass(frozen=True)
class LoadedPlan:
    ref: BlobRef
    manifest: Manifest
    runtime: Runtime
    blobs: dict[BlobRef, bytes]


class PlanCache:
    """Devices that share a worker thread may share one of these, and with it a single runtime."""

    def __init__(self, state: DeviceState, *, threads: int = 1, keeps_models: bool = True) -> None:
        self._state, self._threads, self._keeps_models = state, threads, keeps_models
        self._fetched: dict[BlobRef, bytes] = {}
        self._loaded: LoadedPlan | None = None
        self._kept: BlobRef | None = None

    def load(self, ref: BlobRef, fetched: Blob | None) -> LoadedPlan | BlobRef:
        """The plan whose manifest is `ref`, or the part of it that has to be fetched next."""
        if self._loaded is not None and self._loaded.ref == ref:
            return self._loaded
        if fetched is not None:
            self._fetched[fetched.ref] = fetched.content
            with contextlib.suppress(OSError):  # On a full or read-only card, it is fetched again next time.
                self._state.keep(fetched.ref, fetched.content)
        content = self._find(ref)
        if content is None:
            return ref
        manifest = from_json(Manifest, content, newest_format=PLAN_FORMAT)
        graph = self._find(manifest.model_graph)
        if graph is None:
            return manifest.model_graph
        self._fetched.clear()
        runtime = Runtime(graph, manifest.model, threads=self._threads)
        self._loaded = LoadedPlan(ref, manifest, runtime, {ref: content, manifest.model_graph: graph})
        return self._loaded

    def keep_model(self, plan: LoadedPlan, source: BlobRef, weights: Vector, *, rounds_done: int) -> None:
        if self._keeps_models and source != self._kept:
            self._state.keep_model(KeptModel(manifest=plan.ref, round=rounds_done), weights, plan.blobs)
            self._kept = source

    def _find(self, ref: BlobRef) -> bytes | None:
        if ref not in self._fetched and (content := self._state.find(ref)) is not None:
            self._fetched[ref] = content
        return self._fetched.get(ref)
