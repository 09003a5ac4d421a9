"""The plan that a device follows, kept by hash in memory and in its state folder."""

import contextlib
from dataclasses import dataclass
from weakref import WeakValueDictionary

from pocketfed.broker.protocol.transfer import Blob
from pocketfed.core.errors import PocketfedError
from pocketfed.edge_client.state import DeviceState
from pocketfed.federated.aggregator import Aggregator
from pocketfed.federated.aggregators import aggregator_for
from pocketfed.federated.compression.downloads import PublishedModel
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
    """Devices that share a worker thread may share one of these, and with it a single runtime."""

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
