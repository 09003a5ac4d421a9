"""How a cohort is sampled and its updates are combined. The implementations are in `aggregators/`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from pocketfed.core.arrays import Vector, Words
from pocketfed.core.errors import DivergedError, PocketfedError
from pocketfed.core.randomness import sample
from pocketfed.core.records import Positive, RecordError, since, with_values
from pocketfed.core.settings import Settings
from pocketfed.federated.backend import Backend, Quota, Script, Terms
from pocketfed.federated.round_metrics import CohortMetrics, RoundMetrics
from pocketfed.runtime.local_update import LocalUpdate
from pocketfed.runtime.manifest import Manifest, Scale

SLACK = 1e-9  # So that 0.29 * 100 is 29 and 1.1 * 10 is 11.


def quota_for(settings: Settings, *, eligible: int, most: float = math.inf) -> Quota:
    """The quota for the share C of the `eligible` clients (Bonawitz et al., 2019), up to a goal of `most`."""
    # A fleet that has shrunk keeps the goal of its intended size, so a few devices cannot steer it.
    population = max(eligible, settings.fleet.min_devices or 0)
    goal = max(1, math.floor(min(settings.training.fraction * population + SLACK, most)))
    invited = min(eligible, math.ceil(goal * (1 + settings.fleet.over_selection) - SLACK))
    return Quota(invited, goal, quorum=max(1, math.ceil(goal * settings.fleet.quorum - SLACK)))


def invite(eligible: Collection[str], count: int, *, seed: int, round_number: int, attempt: int) -> list[str]:
    """A uniform sample that depends on nothing but its arguments, so that a resumed run draws it again."""
    return sample(eligible, count, "cohort", seed, round_number, attempt)


@dataclass(frozen=True)
class AggregatorState:
    """What an aggregator carries from round to round. It is part of the checkpoint."""

    scale: Scale  # What honest updates look like.
    clip: Positive | None = None  # Differential privacy's bound on an update's norm.
    secure: Positive | None = None  # The range of secure aggregation's fixed-point numbers.
    rejected: tuple[str, ...] = since(2, ())  # The clients whose latest update was rejected.


@dataclass(frozen=True, eq=False)
class Outcome:
    """What came of a cohort's training: an `update` for the server's optimizer, or else a `failure`.

    `at_fault` are the clients whose rejected updates caused the failure. `population` is how many clients
    the cohort was sampled from, where that may be recorded.
    """

    state: AggregatorState
    update: Vector | None = None
    cohort: CohortMetrics | None = None
    failure: str = ""
    at_fault: Collection[str] = ()
    population: int | None = None


@dataclass(frozen=True, eq=False)
class Upload:
    """What a client sends in the clear. `loss` is None if it is withheld or not finite."""

    payload: bytes
    examples: int = 0
    loss: float | None = None


class Aggregator(ABC):
    """Samples uniformly, and tries a round again until it has a quorum. A subclass gives the `attempt`.

    A device makes an instance too, and calls only `encode` and `shares_scores`.
    """

    shares_scores = True  # Whether clients report their scores on their validation rows.
    is_secure = False  # Whether `encode` gives words to be masked, of which the server sees only the sum.
    is_secret = False  # Whether who is sampled is a secret, so that a round can never be repeated.

    def __init__(self, manifest: Manifest) -> None:
        self.manifest, self.settings = manifest, manifest.settings

    @abstractmethod
    def encode(self, update: LocalUpdate, terms: Terms, client: str) -> Upload | Words:
        """What a client sends for its update."""

    @abstractmethod
    def attempt(
        self, backend: Backend, state: AggregatorState, cohort: list[str], quota: Quota, number: int
    ) -> Script[Outcome]:
        """Has `cohort` train once, and combines its updates."""

    def summand(self, update: LocalUpdate, terms: Terms) -> tuple[LocalUpdate, bool]:
        """If `is_secure`: what the words of `encode` stand for, and whether it was scaled down to fit."""
        raise NotImplementedError

    def expect_devices(self, count: int) -> bool:
        """Takes the fleet to have shrunk to `count` devices for good, if the settings allow so few."""
        try:
            self.settings = with_values(self.settings, {"fleet.min_devices": count})
        except RecordError:
            return False
        return True

    def quota(self, eligible: int) -> Quota:
        return quota_for(self.settings, eligible=eligible)

    def aggregate(
        self, backend: Backend, state: AggregatorState, weights: Vector, number: int
    ) -> Script[Outcome]:
        """The outcome of round `number`, whose clients start from `weights`."""
        retries = RetryLimit(is_local=backend.is_local, fleet=self.settings.fleet.min_devices or 1)
        while True:
            yield from backend.wait_for(lambda eligible: eligible >= self.quota(eligible).quorum)
            population, seed = len(backend.clients), self.settings.training.seed
            quota = self.quota(population)
            cohort = invite(
                backend.clients, quota.invited, seed=seed, round_number=number, attempt=retries.failures
            )
            outcome = yield from self.attempt(backend, state, cohort, quota, number)
            if outcome.cohort is not None:
                metrics = replace(outcome.cohort, attempts=retries.failures + 1)
                return replace(outcome, cohort=metrics, population=population)
            state = outcome.state
            retries.note_failure(number, outcome)
            # Waiting brings absent devices back, but mends no update.
            failures = 1 if outcome.at_fault and retries.is_diverging else retries.failures
            yield from backend.back_off(failures, f"round {number} will be tried again: {outcome.failure}")

    def after_round(self, backend: Backend) -> Script[None]:
        """Called once a round is committed."""
        yield from ()

    def evaluators(self, eligible: Collection[str], state: AggregatorState, number: int) -> list[str]:
        """The clients that evaluate a round's model on their validation rows."""
        if not (self.shares_scores and self.manifest.schema.has_validation):
            return []
        trusted, count = set(eligible) - set(state.rejected), self.settings.fleet.evaluators
        return sample(trusted, count, "evaluators", self.settings.training.seed, number)

    def most_labels(self, state: AggregatorState) -> float:
        """The most validation labels that one client's score counts for."""
        labels = state.scale.most_examples * math.prod(self.manifest.model.label_shape)
        return labels if self.settings.fleet.bounds else math.inf

    def publishable(self, metrics: RoundMetrics) -> RoundMetrics:
        """What may be recorded of a round."""
        return metrics


@dataclass
class RetryLimit:
    """Decides when to stop retrying a round.

    On one machine no help will come. A real fleet is waited for, unless its own updates keep failing the
    round; no single device can end the run of a larger fleet.
    """

    MAX_FAILURES = 1000
    MAX_WITH_REJECTIONS = 10

    is_local: bool
    fleet: int
    failures: int = 0
    _with_rejections: int = 0
    _at_fault: set[str] = field(default_factory=set)

    @property
    def is_diverging(self) -> bool:
        return len(self._at_fault) >= (1 if self.is_local else min(2, self.fleet))

    def note_failure(self, number: int, outcome: Outcome) -> None:
        self.failures += 1
        self._with_rejections += bool(outcome.at_fault)
        self._at_fault.update(outcome.at_fault)
        if self._with_rejections >= self.MAX_WITH_REJECTIONS and self.is_diverging:
            raise DivergedError(number, outcome.failure)
        if self.is_local and self.failures >= self.MAX_FAILURES:
            raise PocketfedError(f"round {number} failed {self.failures:,} times: {outcome.failure}")
