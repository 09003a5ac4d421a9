"""What the round loop needs of its clients: simulated ones, or devices behind a broker."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from pocketfed.core.arrays import Vector
from pocketfed.federated.evaluation import Evaluation
from pocketfed.federated.round_metrics import RoundCost
from pocketfed.runtime.litert import OptimizerState
from pocketfed.runtime.local_update import LocalUpdate

if TYPE_CHECKING:
    from pocketfed.federated.checkpoint import Checkpoint

Value = TypeVar("Value")

# A function that waits by yielding. It may yield `Work`, and is resumed with the result. A backend's own
# methods may also yield whatever else that backend's driver can wait for.
Script = Generator[Any, Any, Value]

# Takes a client's update, and returns why it is rejected, or None.
Acceptor = Callable[[str, LocalUpdate], str | None]


@dataclass(frozen=True)
class Work:
    """A computation too slow for the coordinator's network thread."""

    run: Callable[[], Any]


class AttemptFailed(Exception):
    """Too few clients completed an attempt at a round. The message says how many."""


class Accumulator(Protocol):
    """A weighted mean that takes one vector at a time, so that memory does not grow with the cohort."""

    def add(self, vector: Vector, weight: float) -> None: ...

    def mean(self) -> NDArray[np.float64]: ...


@dataclass(frozen=True)
class Quota:
    """A round invites `invited` clients, closes at `goal` updates, and fails below `quorum`."""

    invited: int
    goal: int
    quorum: int


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What a cohort is told of its round besides the model, for the aggregator's `encode`.

    `cohort` is how many updates are expected, `limit` the range of secure aggregation's fixed-point numbers,
    and `clip` differential privacy's bound on an update's norm.
    """

    round: int
    cohort: int | None = None
    limit: float | None = None
    clip: float | None = None


@dataclass(eq=False)
class SecureSum:
    """All that secure aggregation reveals: sums over `clients`, with updates and losses times `examples`.

    Of their updates, `clipped` were scaled down to fit, and `diverged` were not finite and count as nothing.
    `rejected` other clients broke the protocol.
    """

    values: NDArray[np.float64]
    examples: int = 0
    loss: float = 0.0
    clipped: int = 0
    diverged: int = 0
    clients: Sequence[str] = ()
    rejected: int = 0


class Backend(ABC):
    """Knows which clients exist, carries work to them, counts the cost, and stores each round."""

    is_local: bool  # All the clients are on this machine, so waiting will bring no others.
    is_simulated: bool

    @property
    @abstractmethod
    def clients(self) -> Collection[str]:
        """The ids of the clients that are ready to train."""

    @abstractmethod
    def is_finished(self, checkpoint: "Checkpoint") -> bool: ...

    def before_round(self, checkpoint: "Checkpoint") -> Script["Checkpoint"]:
        """Waits until the next round is due, and returns what it starts from."""
        yield from ()
        return checkpoint

    def start(self, checkpoint: "Checkpoint") -> Script[None]:
        """Waits for clients to join."""
        yield from ()

    def wait_for(self, is_enough: Callable[[int], bool]) -> Script[None]:
        """Waits until the number of clients that are ready is enough."""
        yield from ()

    def back_off(self, failures: int, notice: str) -> Script[None]:
        """Reports a failed attempt, and waits for longer the more `failures` there have been."""
        yield from ()

    def notify(self, notice: str) -> None:
        """Tells the operator of something that happened in a round."""

    def note_weights(self, capped: Mapping[str, float | None], number: int) -> None:
        """Hears the weight of each client that counted for less than its examples; None for the others."""

    @abstractmethod
    def publish(self, weights: Vector) -> Script[Vector]:
        """Makes `weights` the model that clients fetch, and returns it as compression leaves it."""

    @abstractmethod
    def train(
        self, terms: Terms, cohort: list[str], quota: Quota, accept: Acceptor
    ) -> Script[dict[str, str]]:
        """Has `cohort` train until `accept` has taken the goal. Returns the reason for each rejection."""

    @abstractmethod
    def train_securely(self, terms: Terms, cohort: list[str], quota: Quota, size: int) -> Script[SecureSum]:
        """Has `cohort` train, and sums its vectors of `size` values unseen. Raises AttemptFailed."""

    @abstractmethod
    def accumulator(self, size: int) -> Accumulator: ...

    @abstractmethod
    def step(self, checkpoint: "Checkpoint", update: Vector) -> tuple[Vector, OptimizerState]:
        """Applies TFF's server optimizer, and returns the new weights and its new state."""

    @abstractmethod
    def evaluate(self, weights: Vector, clients: list[str], number: int) -> Script[Evaluation]:
        """Evaluates `weights` on the server's test set, and on the validation rows of `clients`."""

    @abstractmethod
    def take_cost(self) -> RoundCost:
        """The bytes and time since the last call."""

    @abstractmethod
    def commit(self, checkpoint: "Checkpoint") -> Script["Checkpoint"]:
        """Stores a round, and returns the checkpoint as it was stored."""

    def release(self, checkpoint: "Checkpoint") -> Script[None]:
        """Delivers a finished run's best model to every client."""
        yield from ()


def require_threshold(clients: int, threshold: int, did: str) -> None:
    """Fails an attempt at secure aggregation in which too few clients `did` a step."""
    if clients < threshold:
        raise AttemptFailed(f"{clients} devices {did}, below the secure sum's threshold of {threshold}")
