"""Compressing a client's update. Rounding up or down at random keeps the mean of the updates unbiased."""

import math

import numpy as np

from pocketfed.core.arrays import Vector
from pocketfed.core.randomness import stream_key
from pocketfed.federated.compression.payload import (
    EXACT,
    encode_exact,
    encode_rounded,
    root_mean_squares,
    tensor_sizes,
)
from pocketfed.runtime.local_update import LocalUpdate
from pocketfed.runtime.manifest import Manifest

# In units of a tensor's root mean square. Its noise has at most a seventh of the update's energy.
SAFE_STEP = 0.75
# Under `max`, the energy of the rounding noise in the cohort's mean, over the energy of one update.
MAX_NOISE = 0.7
_PLAIN_COHORT = 10  # Beyond it, further clients go half to saving bytes and half to a better mean.
_PLAIN_GAIN = 2.0
_SMALLEST_STEP = 1e-30


def noise_allowance(manifest: Manifest, *, examples: int, cohort: int) -> float:
    """The noise that `max` lets a client add, over its update's energy: less, the more its update weighs."""
    if manifest.settings.compression.level != "max":
        return 0.0
    peers = min(cohort, 1 + (cohort - 1) * manifest.scale.typical_client / examples)
    averaged_away = min(peers, math.sqrt(_PLAIN_COHORT * peers)) * (1 - 1 / peers) / (1 - 1 / _PLAIN_COHORT)
    # A server that amplifies the mean amplifies its noise, which then feeds on itself.
    return MAX_NOISE * averaged_away * min(1.0, _PLAIN_GAIN / (manifest.settings.server.gain or 1.0))


def encode_update(
    update: LocalUpdate, manifest: Manifest, *, cohort: int, client: str, round_number: int
) -> bytes:
    delta, spec, settings = update.delta, manifest.model, manifest.settings
    if settings.compression.level == "none":
        return encode_exact(delta)
    sizes, spreads = tensor_sizes(spec), root_mean_squares(delta, spec)
    if not (spreads < 1e30).all():  # Diverged, which is for the server to see.
        return encode_exact(delta)
    steps = SAFE_STEP * spreads
    if (
        allowance := noise_allowance(manifest, examples=update.examples, cohort=cohort)
    ) and spreads @ sizes > 0:
        # Rounding x to a much larger step adds a variance of |x| * step, so one step for all is best.
        magnitude = float(np.abs(delta[: spec.trainable_size]).sum(dtype=np.float64))
        steps = np.maximum(steps, allowance * (spreads**2 @ sizes) / magnitude)
    steps = np.where(sizes > 0, np.maximum(steps, _SMALLEST_STEP), EXACT).astype(np.float32)
    random = np.random.default_rng(stream_key("rounding", settings.training.seed, round_number, client))

    def at_random(multiples: Vector) -> Vector:
        multiples += random.random(len(multiples), np.float32)
        return np.floor(multiples, out=multiples)

    return encode_rounded(delta, spec, steps, at_random) or encode_exact(delta)
