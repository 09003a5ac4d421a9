"""Loading plans: the one that a device follows, and one with trained weights to predict with."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

from pocketfed.broker.protocol.transfer import Blob
from pocketfed.core.arrays import Vector
from pocketfed.core.errors import PocketfedError
from pocketfed.edge_client.state import DeviceState
from pocketfed.federated.aggregator import Aggregator
from pocketfed.federated.aggregators import aggregator_for
from pocketfed.federated.compression.levels import PublishedModel
from pocketfed.federated.runs.folder import RECORD, Run
from pocketfed.runtime.manifest import BlobRef, Manifest
from pocketfed.runtime.plan import Offer
from pocketfed.runtime.signatures import Runtime


@dataclass(frozen=True)
class LoadedPlan:
    ref: BlobRef
    manifest: Manifest
    runtime: Runtime
    aggregator: Aggregator
    blobs: dict[BlobRef, bytes]


class PlanCache:
    """Keeps the plan by hash, in memory and in the state folder. Devices on one thread may share it."""

    def __init__(self, state: DeviceState, *, threads: int = 1) -> None:
        self._state, self._threads = state, threads
        self._fetched: dict[BlobRef, bytes] = {}
        self._loaded: LoadedPlan | None = None
        self._models: WeakValueDictionary[bytes, PublishedModel] = WeakValueDictionary()

    def load(self, ref: BlobRef, fetched: Blob | None) -> LoadedPlan | BlobRef:
        """The plan whose offer is `ref`, or the part of it that has to be fetched next."""
        if self._loaded is not None and self._loaded.ref == ref:
            return self._loaded
        if fetched is not None:
            self._fetched[fetched.ref] = fetched.content
            with contextlib.suppress(OSError):  # On a full or read-only card, it is fetched again next time.
                self._state.keep(fetched.ref, fetched.content)
        if (packed_offer := self._find(ref)) is None:
            return ref
        offer = Offer.unpack(packed_offer)
        if (packed_graph := self._find(offer.graph)) is None:
            return offer.graph
        self._fetched.clear()
        runtime = Runtime(offer.unpack_graph(packed_graph), offer.manifest.model, threads=self._threads)
        self._loaded = LoadedPlan(
            ref,
            offer.manifest,
            runtime,
            aggregator_for(offer.manifest),
            {ref: packed_offer, offer.graph: packed_graph},
        )
        return self._loaded

    def shared(self, model: PublishedModel) -> PublishedModel:
        """One copy of each model, however many devices hold it."""
        return self._models.setdefault(model.digest, model)

    def kept_model(self, plan: LoadedPlan) -> PublishedModel | None:
        """The model from before a restart, which may spare most of a download."""
        with contextlib.suppress(PocketfedError):
            found = self._state.model(finished=False) or self._state.model(finished=True)
            if found is not None and len(found[1]) == plan.manifest.model.size:
                return self.shared(PublishedModel.of(found[1]))
        return None

    def _find(self, ref: BlobRef) -> bytes | None:
        if ref not in self._fetched and (content := self._state.find(ref)) is not None:
            self._fetched[ref] = content
        return self._fetched.get(ref)


@dataclass(frozen=True, eq=False)
class TrainedModel:
    """`description` tells a user which model this is."""

    manifest: Manifest
    graph: bytes
    weights: Vector
    round: int
    is_finished: bool
    description: str
    threshold: float | None = None  # Of an anomaly detector's scores.


def read_trained(folder: Path) -> TrainedModel:
    """A run's best model. Or a device's last finished one, and failing that the one in training."""
    if (folder / RECORD).is_file():
        plan, checkpoint = Run(folder).plan(), Run(folder).checkpoint()
        number, is_finished = checkpoint.best_round, checkpoint.is_finished(plan.manifest)
        text = f"the model of round {number:,}"
        if checkpoint.progress.best is not None:
            text += f", the best of {checkpoint.rounds_done:,}"
        text += "" if is_finished else "; the run has not finished"
        return TrainedModel(
            plan.manifest, plan.model_graph, checkpoint.best_weights, number, is_finished, text
        )
    state = DeviceState(folder)
    is_finished = state.has_model(finished=True)
    if (found := state.model(finished=is_finished)) is None:
        raise PocketfedError(
            f"{folder} holds no model: it is not a run, and no device has received one there"
        )
    kept, weights = found
    offer = Offer.unpack(_blob(state, kept.plan))
    text = f"the model of round {kept.round:,}"
    text += "" if is_finished else ", which is still in training: no run has finished on this device"
    graph = offer.unpack_graph(_blob(state, offer.graph))
    return TrainedModel(offer.manifest, graph, weights, kept.round, is_finished, text)


def _blob(state: DeviceState, ref: BlobRef) -> bytes:
    if (content := state.find(ref)) is None:
        raise PocketfedError(
            f"the plan in {state.folder} is missing or damaged; join the fleet to fetch it again"
        )
    return content
