"""Differential privacy: the Gaussian mechanism with adaptive clipping (Andrew et al., 2021), and accounting.

A contribution is the clipped update and one more value, an indicator of whether the bound was wide enough.
The same noise covers both, so the accounting is that of a single Gaussian mechanism. It is Rényi's, and two
fleets are neighbours if one device's contributions are replaced by zeros.
"""

import functools
import logging
import math
import secrets
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pocketfed.core.arrays import Vector, norm
from pocketfed.core.errors import PocketfedError, missing_install
from pocketfed.core.settings import Settings
from pocketfed.runtime.manifest import Budget, Manifest

FIRST_CLIP = 0.1  # It may not depend on the data, so it starts low and moves fast.
NOISE_OVER_WEIGHTS = 1.0
_SMALL_WEIGHT = 0.01  # So that a model that starts from zeros can get going.
_TOO_NOISY = 5.0

log = logging.getLogger("pocketfed")
_ORDERS = [1.25, 1.5, 1.75, *np.arange(2, 8, 0.25), *range(8, 64), 128, 256, 512, 1024, 4096]
_LEAST_NOISE, _MOST_NOISE = 0.01, 1e6


class Mechanism:
    """One round's Gaussian mechanism, with the bound `clip` that earlier rounds have led to."""

    def __init__(self, manifest: Manifest, clip: float | None) -> None:
        assert manifest.budget is not None
        self._budget, fixed = manifest.budget, manifest.settings.privacy.clip
        self._gain = manifest.settings.server.gain
        self.clip = fixed or clip or FIRST_CLIP
        self.size, self.denominator = manifest.model.size + 1, self._budget.expected_cohort
        # Large enough to show through the noise; at its largest, it costs 12% more noise.
        indicator_weight = min(0.5, max(0.05, 10 * self._budget.noise_multiplier / self.denominator))
        self._indicator = 0.0 if fixed else indicator_weight * self.clip
        self.sensitivity = math.hypot(self.clip, self._indicator)
        self.deviation = self._budget.noise_multiplier * self.sensitivity

    def contribution(self, update: Vector) -> Vector:
        """Clips an update, so that its norm is at most `sensitivity`. One that is not finite counts as 0."""
        length, result = norm(update), np.zeros(self.size, np.float32)
        if math.isfinite(length):
            # The margin covers float32's rounding.
            np.multiply(update, (1 - 1e-6) * self.clip / max(length, self.clip), out=result[:-1])
            result[-1] = (1 - 1e-6) * (self._indicator if length <= self.clip else -self._indicator)
        return result

    def noise(self) -> NDArray[np.float64]:
        """Box and Muller's transform of the system's secret randomness. No seed can reproduce it."""
        bits = np.frombuffer(secrets.token_bytes(16 * (self.size // 2 + 1)), np.uint64).reshape(2, -1)
        radius = self.deviation * np.sqrt(-2 * np.log((bits[0] + 0.5) / 2.0**64))
        angle = bits[1] * (2 * math.pi / 2.0**64)
        pairs: NDArray[np.float64] = np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])
        return pairs[: self.size]

    def noisy_mean(self, total: NDArray[np.float64]) -> Vector:
        """What may be released of the sum of a round's contributions."""
        return ((total + self.noise()) / self.denominator).astype(np.float32)

    def next_clip(self, noisy_mean: Vector, weights: Vector, round_number: int) -> float:
        """A step towards the median of the updates' norms, as far as the model can bear the noise."""
        if not self._indicator:
            return self.clip
        balance = min(1.0, max(-1.0, float(noisy_mean[-1]) / self._indicator))
        wanted = self.clip * math.exp(-max(0.1, round_number**-0.5) * balance)
        return max(1e-9, min(wanted, self._largest_clip(weights), 1e6))

    def _largest_clip(self, weights: Vector) -> float:
        """Noise harms the model, which lengthens the updates, which raises the bound and so the noise.

        That spiral is cut where a whole run's noise would be as large as the weights themselves.
        """
        if (gain := self._gain) is None:
            return math.inf
        noise_per_clip = gain * self.deviation / self.clip / self.denominator * math.sqrt(self._budget.rounds)
        return (
            NOISE_OVER_WEIGHTS * max(_SMALL_WEIGHT, norm(weights) / math.sqrt(len(weights))) / noise_per_clip
        )


def spent(manifest: Manifest, rounds: int) -> float | None:
    budget = manifest.budget
    return None if budget is None else epsilon_after(manifest.settings, budget.noise_multiplier, rounds)


def announce(manifest: Manifest) -> None:
    """Say how large the noise is against the signal, before any budget is spent on it."""
    if (budget := manifest.budget) is None:
        return
    mechanism, privacy = Mechanism(manifest, None), manifest.settings.privacy
    ratio = mechanism.deviation * math.sqrt(manifest.model.size) / (mechanism.denominator * mechanism.clip)
    overall = ratio / math.sqrt(budget.rounds)
    log.info(
        f"privacy: epsilon {spent(manifest, budget.rounds):.3g} at delta {privacy.delta:g} over "
        f"{budget.rounds:,} rounds takes a noise multiplier of {budget.noise_multiplier:.3g}. The noise is "
        f"{_figure(ratio)} times the strongest signal in a round, and {_figure(overall)} times over the run."
    )
    if manifest.settings.training.rounds > budget.rounds:
        log.warning(f"privacy: the budget is spent with round {budget.rounds:,}, so training stops there")
    if overall > _TOO_NOISY:
        log.warning(
            f"privacy: above {_TOO_NOISY:g} times over the run, noise drowns the signal. "
            "It takes more devices, a smaller model or a larger epsilon."
        )


def _figure(ratio: float) -> str:
    return f"{ratio:.3g}" if ratio < 100 else f"{ratio:,.0f}"


def calibrate(settings: Settings) -> Budget | None:
    """The least noise with which all the experiment's rounds stay within its epsilon."""
    epsilon, rounds = settings.privacy.epsilon, settings.training.rounds
    if epsilon is None:
        return None
    low, high = _LEAST_NOISE, _MOST_NOISE
    if epsilon_after(settings, high, rounds) > epsilon:
        raise PocketfedError(f"no amount of noise reaches privacy.epsilon = {epsilon:g}; raise it")
    while high > 1.001 * low:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if epsilon_after(settings, middle, rounds) <= epsilon else (middle, high)
    return Budget(noise_multiplier=high, rounds=rounds, expected_cohort=settings.expected_cohort)


def epsilon_after(settings: Settings, noise_multiplier: float, rounds: int) -> float:
    library, sampling, delta = _library(), settings.training.fraction, settings.privacy.delta
    if not settings.privacy.secure_aggregation:
        # Any rarer, and rounding makes the divergence negative. Overstating it errs on the safe side.
        chance = min(1.0, max(sampling, 1e-5 * noise_multiplier))
        event = library.PoissonSampledDpEvent(chance, library.GaussianDpEvent(noise_multiplier))
        return float(library.rdp.RdpAccountant(_ORDERS).compose(event, rounds).get_epsilon(delta))
    # Whether a secure round reaches its threshold can betray that a device was sampled. So sampling counts
    # as public: a round is the plain Gaussian mechanism with that probability, and otherwise free.
    orders = np.array(_ORDERS)
    moments = orders * (orders - 1) / (2 * noise_multiplier**2)
    with np.errstate(divide="ignore"):
        divergence = np.logaddexp(np.log1p(-sampling), math.log(sampling) + moments) / (orders - 1)
    return float(library.rdp.rdp_privacy_accountant.compute_epsilon(orders, rounds * divergence, delta)[0])


@functools.cache
def _library() -> Any:
    try:
        import dp_accounting
    except ModuleNotFoundError:
        raise missing_install("differential privacy", "privacy") from None
    # It warns of each order that it cannot compute and therefore leaves out, which only loosens the bound.
    logging.getLogger("absl").addFilter(lambda record: "failed to converge" not in str(record.msg))
    return dp_accounting
