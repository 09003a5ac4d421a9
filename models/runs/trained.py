"""A trained model, from wherever one is kept: a run folder or a device's state folder."""

from dataclasses import dataclass
from pathlib import Path

from pocketfed.models.data.examples import Vector
from pocketfed.models.errors import PocketfedError
from pocketfed.models.plan.manifest import BlobRef, Manifest
from pocketfed.models.plan.offer import Offer
from pocketfed.models.runs.device_state import DeviceState
from pocketfed.models.runs.folder import RECORD, Run


@dataclass(frozen=True, eq=False)
class TrainedModel:
    manifest: Manifest
    graph: bytes
    weights: Vector
    round: int


def read_trained(folder: Path) -> TrainedModel:
    if (folder / RECORD).is_file():
        plan, checkpoint = Run(folder).plan(), Run(folder).checkpoint()
        return TrainedModel(plan.manifest, plan.model_graph, checkpoint.weights, checkpoint.rounds_done)
    state = DeviceState(folder)
    if (found := state.model()) is None:
        raise PocketfedError(
            f"{folder} holds no model: it is not a run, and no device has received one there"
        )
    kept, weights = found
    offer = Offer.unpack(_blob(state, kept.plan))
    return TrainedModel(offer.manifest, offer.unpack_graph(_blob(state, offer.graph)), weights, kept.round)


def _blob(state: DeviceState, ref: BlobRef) -> bytes:
    if (content := state.find(ref)) is None:
        raise PocketfedError(
            f"the plan in {state.folder} is missing or damaged; join the fleet to fetch it again"
        )
    return content
