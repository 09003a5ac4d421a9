"""A plan's manifest.json: all that a device or a coordinator needs to know about the graphs beside it."""

import hashlib
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np

from pocketfed.core.arrays import Vector
from pocketfed.core.records import Count, NonNegative, Positive, Whole, matching, since
from pocketfed.core.settings import Settings
from pocketfed.runtime.model_spec import ModelSpec
from pocketfed.runtime.schema import Schema

PLAN_FORMAT = 2  # The newest. A plan is written in the earliest format that can hold it.

Digest = Annotated[str, matching("[0-9a-f]{64}", "a SHA-256 digest in lower-case hexadecimal")]


@dataclass(frozen=True)
class BlobRef:
    """Names some bytes by their content."""

    sha256: Digest
    size: Whole

    @classmethod
    def of(cls, content: bytes) -> "BlobRef":
        return cls(hashlib.sha256(content).hexdigest(), len(content))


@dataclass(frozen=True)
class OptimizerSlot:
    """One float32 vector of the server optimizer's state, and the value that fills it at the start."""

    name: str
    size: Count
    initial: float


@dataclass(frozen=True)
class Scale:
    """What honest updates look like. A plan starts it from its own data, and each attempt adjusts it."""

    typical_client: Positive
    largest_client: Positive
    update_size: NonNegative
    statistics_size: NonNegative

    @property
    def most_examples(self) -> int:
        """The most that one client counts for."""
        return int(max(30 * self.typical_client, 4 * self.largest_client))


@dataclass(frozen=True)
class Origin:
    """Fingerprints of what a plan was made from, by which a run knows it again."""

    model_code: Digest | None
    initial_weights: Digest
    data: Digest


@dataclass(frozen=True)
class Budget:
    """Differential privacy's noise, calibrated once for so many `rounds`, and its fixed denominator."""

    noise_multiplier: Positive
    rounds: Count
    expected_cohort: Positive


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format: Literal[1, 2] = 1
    settings: Settings
    model: ModelSpec
    schema: Schema
    scale: Scale
    optimizer: tuple[OptimizerSlot, ...]
    origin: Origin
    model_graph: BlobRef
    server_graph: BlobRef
    budget: Budget | None = None
    # How many numbers the graph's `front` signature makes of an example, if it has one.
    front_features: Count | None = since(2, None)

    def initial_optimizer(self) -> dict[str, Vector]:
        return {slot.name: np.full(slot.size, slot.initial, np.float32) for slot in self.optimizer}

    @property
    def uses_dp(self) -> bool:
        """Whether the plan trains under differential privacy."""
        return self.budget is not None
