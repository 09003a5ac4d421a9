"""A trained model, from wherever one is kept: a run folder or a device's state folder."""

from dataclasses import dataclass
from pathlib import Path

from pocketfed.core.arrays import Vector
from pocketfed.core.errors import PocketfedError
from pocketfed.edge_client.state import DeviceState
from pocketfed.federated.runs.folder import RECORD, Run
from pocketfed.runtime.manifest import BlobRef, Manifest
from pocketfed.runtime.plan import Offer


@dataclass(frozen=True, eq=False)
class TrainedModel:
    """`description` tells a user which model this is."""

    manifest: Manifest
    graph: bytes
    weights: Vector
    round: int
    is_finished: bool
    description: str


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
