"""How coarsely each compression level rounds updates on their way up, and the model on its way down."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np

from pocketfed.core.arrays import Vector
from pocketfed.core.randomness import stream_key
from pocketfed.federated.compression.codec import (
    EXACT,
    decode_vector,
    encode_exact,
    encode_rounded,
    root_mean_squares,
    tensor_sizes,
)
from pocketfed.runtime.local_update import LocalUpdate
from pocketfed.runtime.manifest import Manifest
from pocketfed.runtime.model_spec import ModelSpec

# In units of a tensor's root mean square. Its noise has at most a seventh of the update's energy.
SAFE_STEP = 0.75
# Under `max`, the energy of the rounding noise in the cohort's mean, over the energy of one update.
MAX_NOISE = 0.7
_PLAIN_COHORT = 10  # Beyond it, further clients go half to saving bytes and half to a better mean.
_PLAIN_GAIN = 2.0
_SMALLEST_STEP = 1e-30
# Steps, in units of a tensor's root mean square, for (level, whether it is the final model).
_COARSENESS = {
    ("safe", False): 1 / 32,
    ("max", False): 0.6,
    ("max", True): 1 / 4,
}
_FINEST = 1 / 64
_EXACT_BELOW = {"safe": 1024, "max": 16}  # Values. Rounding a small tensor saves little and risks much.
_HISTORY_BYTES, _HISTORY_MODELS = 64 * 2**20, 256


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
    """Compresses an update. Rounding up or down at random keeps the mean of the updates unbiased."""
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
    sent_steps = np.where(sizes > 0, np.maximum(steps, _SMALLEST_STEP), EXACT).astype(np.float32)
    random = np.random.default_rng(stream_key("rounding", settings.training.seed, round_number, client))

    def at_random(multiples: Vector) -> Vector:
        multiples += random.random(len(multiples), np.float32)
        return np.floor(multiples, out=multiples)

    return encode_rounded(delta, spec, sent_steps, at_random) or encode_exact(delta)


@dataclass(frozen=True, eq=False)
class PublishedModel:
    """Weights as devices hold them, and the name by which they say so."""

    digest: bytes
    weights: Vector

    @property
    def id(self) -> str:
        return self.digest[:8].hex()

    @classmethod
    def of(cls, weights: Vector) -> "PublishedModel":
        return cls(hashlib.sha256(np.ascontiguousarray(weights, "<f4").data).digest(), weights)


class Downlink:
    """The current model, and enough of the earlier ones to say what has changed since each.

    Each round the server's exact weights are rounded afresh, so no error piles up. Every device ends up with
    the same rounded model; what it already holds only decides how few bytes that takes.
    """

    def __init__(self, manifest: Manifest) -> None:
        self._spec, self._level = manifest.model, manifest.settings.compression.level
        self._history: dict[str, bytes] = {}

    def publish(self, weights: Vector, *, final: bool) -> None:
        """Sets `model`, and `whole`: its payload for a device that holds nothing."""
        self._weights, self._steps = weights, None
        self.whole = b""
        if coarseness := _COARSENESS.get((self._level, final)):
            steps = _steps(weights, self._spec, coarseness, _EXACT_BELOW[self._level])
            if whole := encode_rounded(weights, self._spec, steps, np.rint):
                self.whole, self._steps = whole, steps
        self.whole = self.whole or encode_exact(weights)
        self.model = PublishedModel.of(decode_vector(self.whole, self._spec))
        if self._steps is not None:
            self._history[self.model.id] = self.whole
            while len(self._history) > min(_HISTORY_MODELS, max(2, _HISTORY_BYTES // len(self.whole))):
                del self._history[next(iter(self._history))]

    def difference(self, held: str | None) -> bytes | None:
        """A payload to decode against the model `held`, if that is known and saves bytes."""
        if self._steps is None or held not in self._history or held == self.model.id:
            return None
        base = decode_vector(self._history[held], self._spec)
        payload = encode_rounded(self._weights, self._spec, self._steps, np.rint, base)
        return payload if payload is not None and len(payload) < len(self.whole) else None


def _steps(weights: Vector, spec: ModelSpec, coarseness: float, exact_below: int) -> Vector:
    sizes = tensor_sizes(spec)
    # Each layer matters about as much as any other, and precision is cheaper in a small one.
    wanted = np.maximum(coarseness * np.sqrt(sizes / sizes.sum()), _FINEST) * root_mean_squares(weights, spec)
    # Quarter octaves: while a step stays the same, so do most weights' multiples of it.
    steps = 2 ** (np.round(4 * np.log2(np.maximum(wanted, 1e-30))) / 4)
    return np.where(sizes >= exact_below, steps, EXACT).astype(np.float32)
