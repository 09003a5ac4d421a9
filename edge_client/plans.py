"""Loading plans: the one that a device follows, and one with trained weights to predict with."""

import contextlib
from dataclasses import dataclass, replace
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
from pocketfed.federated.runs.releases import ReleaseStore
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
    """The model that a run delivers. Or the one that a device has in use, or else the one in training."""
    if not (folder / RECORD).is_file():
        state = DeviceState(folder)
        return _personal(state) if state.has_model(finished=True) else _read_kept(state, finished=False)
    run = Run(folder)
    plan, checkpoint, (number, weights) = run.plan(), run.checkpoint(), run.delivered()
    release = ReleaseStore(folder).index().current
    is_finished = checkpoint.is_finished(plan.manifest)
    text = f"the model of round {number:,}"
    if release is not None and (run.record().forever or number != checkpoint.best_round):
        text, is_finished = f"{text}, which is release {release.number}", True
    elif checkpoint.progress.best is not None:
        text += f", the best of {checkpoint.rounds_done:,}"
    text += "" if is_finished else "; the run has not finished"
    threshold = release.threshold if release and release.round == number else checkpoint.threshold_of(number)
    return TrainedModel(plan.manifest, plan.model_graph, weights, number, is_finished, text, threshold)


def read_released(state: DeviceState) -> TrainedModel:
    return _read_kept(state, finished=True)


def _personal(state: DeviceState) -> TrainedModel:
    """The model in use, as adapted to the device's data where that has helped."""
    shared = read_released(state)
    record, weights = state.personal_model() or (None, None)
    if record is None or weights is None or record.release != PublishedModel.of(shared.weights).id:
        return shared
    return replace(
        shared, weights=weights, description=f"{shared.description}, adapted to this device's data"
    )


def _read_kept(state: DeviceState, *, finished: bool) -> TrainedModel:
    if (found := state.model(finished=finished)) is None:
        raise PocketfedError(
            f"{state.folder} holds no model: it is not a run, and no device has received one there"
        )
    record, weights = found
    offer = Offer.unpack(_blob(state, record.plan))
    text = f"the model of round {record.round:,}"
    text += "" if finished else ", which is still in training: no run has finished on this device"
    graph = offer.unpack_graph(_blob(state, offer.graph))
    return TrainedModel(offer.manifest, graph, weights, record.round, finished, text, record.threshold)


def _blob(state: DeviceState, ref: BlobRef) -> bytes:
    if (content := state.find(ref)) is None:
        raise PocketfedError(
            f"the plan in {state.folder} is missing or damaged; join the fleet to fetch it again"
        )
    return content
