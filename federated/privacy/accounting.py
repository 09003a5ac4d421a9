"""How much noise a privacy budget takes, and how much of the budget some rounds have spent.

Two fleets are neighbours if one device's contributions are replaced by zeros. All accounting is Rényi's.
"""

import functools
import logging
import math
from typing import Any

import numpy as np

from pocketfed.core.errors import PocketfedError, missing_install
from pocketfed.core.settings import Settings
from pocketfed.runtime.manifest import Budget

_ORDERS = [1.25, 1.5, 1.75, *np.arange(2, 8, 0.25), *range(8, 64), 128, 256, 512, 1024, 4096]
_LEAST_NOISE, _MOST_NOISE = 0.01, 1e6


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
