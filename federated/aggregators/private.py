"""DP-FedAvg (McMahan et al., 2018): Poisson sampling, clipping, and noise over a fixed denominator."""

import secrets
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pocketfed.core.arrays import Vector, Words
from pocketfed.core.errors import DivergedError, PocketfedError
from pocketfed.federated.aggregator import Aggregator, AggregatorState, Outcome, Upload
from pocketfed.federated.backend import AttemptFailed, Backend, Quota, Script, Terms, Work
from pocketfed.federated.compression.levels import encode_update
from pocketfed.federated.privacy import Mechanism, spent
from pocketfed.federated.round_metrics import RoundMetrics
from pocketfed.runtime.local_update import LocalUpdate
from pocketfed.runtime.manifest import Manifest

_MOST_FAILED_ROUNDS = 5
_MOST_DIVERGED_CLIENTS = 10


class PrivateAggregator(Aggregator):
    """Tries each round once, since a second draw would favour the cohorts that succeed."""

    shares_scores = False
    is_secret = True

    def __init__(self, manifest: Manifest) -> None:
        super().__init__(manifest)
        self._failures: list[str] = []  # Of the latest rounds, if they failed.
        self._diverged: set[str] = set()  # The clients heard from since the last finite update.

    def encode(self, update: LocalUpdate, terms: Terms, client: str) -> Upload | Words:
        """The example count and the loss have no use, so they stay on the device."""
        return Upload(encode_update(update, self.manifest, cohort=1, client=client, round_number=terms.round))

    def is_enough(self, eligible: int) -> bool:
        """Whether a round is worth its budget, which it spends however few take part."""
        return eligible >= max(1, self.settings.fleet.quorum * (self.settings.fleet.min_devices or 0))

    def sample(self, eligible: Collection[str]) -> tuple[list[str], Quota]:
        source = secrets.SystemRandom()
        cohort = [client for client in sorted(eligible) if source.random() < self.settings.training.fraction]
        return cohort, Quota(len(cohort), len(cohort), quorum=0)

    def aggregate(
        self, backend: Backend, state: AggregatorState, weights: Vector, number: int
    ) -> Script[Outcome]:
        yield from backend.wait_for(self.is_enough)
        try:
            outcome = yield from self.attempt(backend, state, *self.sample(backend.clients), number)
        except AttemptFailed as failure:
            self._failures.append(f"round {number} leaves the model as it is: {failure}")
            return Outcome(state)
        assert outcome.update is not None
        self._failures.clear()
        clip = Mechanism(self.manifest, state.clip).next_clip(outcome.update, weights, number)
        return Outcome(replace(state, clip=clip), outcome.update[:-1])

    def attempt(
        self, backend: Backend, state: AggregatorState, cohort: list[str], quota: Quota, number: int
    ) -> Script[Outcome]:
        """Its update is the noisy mean of the contributions, whose last value steers the clipping bound."""
        mechanism, population = Mechanism(self.manifest, state.clip), len(backend.clients)
        total, clients = yield from self.sum_contributions(backend, mechanism, cohort, quota, number)
        # An update that is not finite contributes zeros, so a sum of exactly zero holds no other kind.
        self._diverged = set() if total.any() else {*self._diverged, *clients}
        if len(self._diverged) >= min(_MOST_DIVERGED_CLIENTS, population // 2 + 1):
            raise DivergedError(number, "no device's update is finite, so no more budget is spent")
        return Outcome(state, (yield Work(lambda: mechanism.noisy_mean(total))))

    def sum_contributions(
        self, backend: Backend, mechanism: Mechanism, cohort: list[str], quota: Quota, number: int
    ) -> Script[tuple[NDArray[np.float64], Sequence[str]]]:
        """The sum of the cohort's clipped updates, and whose they are."""
        accumulator, clients = backend.accumulator(mechanism.size), list[str]()

        def accept(client: str, update: LocalUpdate) -> None:
            # Clipped here, so that the bound holds whatever a device sends.
            accumulator.add(mechanism.contribution(update.delta), 1.0)
            clients.append(client)

        yield from backend.train(Terms(round=number), cohort, quota, accept)
        return accumulator.mean() * len(clients) if clients else np.zeros(mechanism.size), clients

    def after_round(self, backend: Backend) -> Script[None]:
        if len(self._failures) >= _MOST_FAILED_ROUNDS and not backend.is_simulated:
            raise PocketfedError(
                f"{len(self._failures)} private rounds in a row have failed ({self._failures[-1]}); "
                "stopping, to save the rest of the budget. The same command resumes"
            )
        if self._failures:
            yield from backend.back_off(len(self._failures), self._failures[-1])

    def publishable(self, metrics: RoundMetrics) -> RoundMetrics:
        """Only the test set's scores and epsilon, since even bytes and seconds give a cohort's size away."""
        return RoundMetrics(
            round=metrics.round,
            test_loss=metrics.test_loss,
            test_accuracy=metrics.test_accuracy,
            scores=metrics.scores,
            baselines=metrics.baselines,
            headline=metrics.headline,
            epsilon=spent(self.manifest, metrics.round),
        )
