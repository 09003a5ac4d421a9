"""The tables and keys of an experiment file."""

import dataclasses
import math
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pocketfed.core.data_settings import DataSettings
from pocketfed.core.records import (
    Count,
    NonNegative,
    Positive,
    RecordError,
    Rule,
    Share,
    Whole,
    between,
    since,
)

# A forecast and an anomaly detector are trained as regressions, and their `ModelSpec` says so.
Task = Literal["classification", "binary", "regression", "tokens", "forecast", "anomaly"]
MAX_SECURE_COHORT = 1000  # Each member's work grows with the cohort.

BatchSize = Count | Literal["full"]
BelowOne = Annotated[float, Rule("at least 0 and below 1", lambda number: 0 <= number < 1)]

# The keys of [training] that each client optimizer takes, with Keras's defaults.
_ADAM = {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7, "amsgrad": False}
OPTIMIZER_OPTIONS: dict[str, dict[str, float]] = {
    "sgd": {"weight_decay": 0.0},
    "momentum": {"momentum": 0.9, "nesterov": False, "weight_decay": 0.0},
    "adam": _ADAM | {"weight_decay": 0.0},
    "adamw": _ADAM | {"weight_decay": 0.004},
    "rmsprop": {"rho": 0.9, "momentum": 0.0, "epsilon": 1e-7, "weight_decay": 0.0},
}
OPTION_KEYS = tuple(dict.fromkeys(key for options in OPTIMIZER_OPTIONS.values() for key in options))
CLIPPING = ("clipnorm", "clipvalue", "global_clipnorm")


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    name: Literal["2nn", "cnn", "cifar-cnn", "char-lstm"] | None = None
    file: str | None = None
    task: Task | None = None
    start_from: str | None = since(2, None)  # A run, whose weights and input encoding are taken.
    use_compile: bool = since(2, True)
    inputs: dict[str, tuple[str, ...]] | None = since(2, None)  # The table's columns for some inputs.

    def __post_init__(self) -> None:
        if (self.name is None) == (self.file is None):
            raise RecordError("[model] needs either name or file, and not both")

    @property
    def trained_task(self) -> Task | None:
        return "regression" if self.task in ("forecast", "anomaly") else self.task

    @property
    def source(self) -> tuple[str, str]:
        """The path and the function that `file` names. A Windows drive's colon is part of the path."""
        path, colon, function = (self.file or "").rpartition(":")
        has_function = colon and not {"/", "\\"} & set(function)
        return (path, function) if has_function else (self.file or "", "build")


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """An optimizer's key that is None is left to the model's `compile()`, and after that to its default."""

    rounds: Count = 100
    fraction: Share = 0.1
    epochs: Annotated[int, between(1, 10_000)] = 1
    batch_size: BatchSize = 10
    learning_rate: Positive | None = None
    learning_rate_decay: Annotated[float, Rule("above 0 and at most 1", lambda rate: 0 < rate <= 1)] = 1.0
    proximal: NonNegative = 0.0
    seed: Whole = 0
    target_accuracy: Share | None = None
    target: dict[str, float] | None = since(2, None)
    evaluate_every: Count = 1
    optimizer: Literal["sgd", "momentum", "adam", "adamw", "rmsprop"] | None = since(2, None)
    momentum: BelowOne | None = since(2, None)
    nesterov: bool | None = since(2, None)
    beta_1: BelowOne | None = since(2, None)
    beta_2: BelowOne | None = since(2, None)
    amsgrad: bool | None = since(2, None)
    rho: BelowOne | None = since(2, None)
    epsilon: Positive | None = since(2, None)
    weight_decay: NonNegative | None = since(2, None)
    clipnorm: Positive | None = since(2, None)
    clipvalue: Positive | None = since(2, None)
    global_clipnorm: Positive | None = since(2, None)
    class_weight: Literal["balanced"] | dict[str, NonNegative] | None = since(2, None)

    def __post_init__(self) -> None:
        if len(clips := [f"training.{key}" for key in CLIPPING if getattr(self, key)]) > 1:
            raise RecordError(f"{' and '.join(clips)} cannot go together; keep one")
        if self.target_accuracy is not None and "accuracy" in (self.target or {}):
            raise RecordError("training.target and training.target_accuracy both give an accuracy; keep one")

    @property
    def is_adam(self) -> bool:
        return self.optimizer in ("adam", "adamw")

    @property
    def is_adaptive(self) -> bool:
        """Whether steps are divided by the gradient's usual size."""
        return self.is_adam or self.optimizer == "rmsprop"

    @property
    def is_plain_sgd(self) -> bool:
        extras = (getattr(self, key) for key in ("weight_decay", *CLIPPING))
        return self.optimizer in (None, "sgd") and not any(extras)

    def option(self, key: str) -> float:
        """The optimizer's value for one of OPTION_KEYS, or 0 if it does not take that key."""
        options, given = OPTIMIZER_OPTIONS[self.optimizer or "sgd"], getattr(self, key)
        return options.get(key, 0.0) if given is None or key not in options else float(given)

    def settled(self) -> "TrainingSettings":
        """As a plan records them: with the rate and the optimizer's options, of which plain SGD has none."""
        name = self.optimizer or "sgd"
        values: dict[str, Any] = dict.fromkeys(OPTION_KEYS)
        values |= {key: type(usual)(self.option(key)) for key, usual in OPTIMIZER_OPTIONS[name].items()}
        values |= {"optimizer": None if name == "sgd" else name, "learning_rate": self.rate_in(1)}
        if name != "adamw":
            values["weight_decay"] = values["weight_decay"] or None
        return dataclasses.replace(self, **values)

    @property
    def targets(self) -> dict[str, float]:
        """The figures at which a run stops, by name."""
        accuracy = {} if self.target_accuracy is None else {"accuracy": self.target_accuracy}
        return (self.target or {}) | accuracy

    def rate_in(self, round_number: int) -> float:
        """The decay ends with the last round, so that a fleet that goes on for ever still learns."""
        usual = 0.001 if self.is_adaptive else 0.01 if self.optimizer == "momentum" else 0.1
        decays = min(round_number, self.rounds) - 1
        return (self.learning_rate or usual) * self.learning_rate_decay**decays

    def evaluates(self, round_number: int) -> bool:
        return round_number % self.evaluate_every == 0 or round_number == self.rounds

    def batch_for(self, examples: int) -> int:
        return examples if self.batch_size == "full" else min(self.batch_size, examples)

    def steps_for(self, examples: int) -> int:
        return self.epochs * math.ceil(examples / self.batch_for(examples))


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    optimizer: Literal["sgd", "momentum", "adam", "yogi"] = "sgd"
    learning_rate: Positive | None = None
    momentum: BelowOne = 0.9

    @property
    def gain(self) -> float | None:
        """How far a mean update moves the weights in the end. None if steps do not grow with it."""
        if self.optimizer in ("adam", "yogi"):
            return None
        return (self.learning_rate or 1.0) / (1 - self.momentum * (self.optimizer == "momentum"))


@dataclass(frozen=True, kw_only=True)
class FleetSettings:
    min_devices: Count | None = None
    over_selection: Annotated[float, between(0, 10)] = 0.0
    quorum: Share = 0.5
    deadline: Positive | None = None
    heartbeat: Annotated[float, between(0.2, 3600)] = 10.0
    bounds: bool = True
    evaluators: Count = 100
    simulated_dropout: BelowOne = 0.0


@dataclass(frozen=True, kw_only=True)
class CompressionSettings:
    level: Literal["none", "safe", "max"] = "none"


@dataclass(frozen=True, kw_only=True)
class PrivacySettings:
    epsilon: Positive | None = None
    delta: Annotated[float, Rule("above 0 and below 1", lambda chance: 0 < chance < 1)] = 1e-5
    clip: Positive | None = None
    secure_aggregation: bool = False
    threshold: Annotated[int, between(2, MAX_SECURE_COHORT)] | None = None

    def __post_init__(self) -> None:
        if self.epsilon is None and (self.clip is not None or self.delta != PrivacySettings.delta):
            raise RecordError("privacy.delta and privacy.clip do nothing without privacy.epsilon")
        if self.threshold is not None and not self.secure_aggregation:
            raise RecordError("privacy.threshold does nothing without privacy.secure_aggregation = true")

    @property
    def least_cohort(self) -> int:
        return self.threshold or 2

    @property
    def is_on(self) -> bool:
        return self.epsilon is not None or self.secure_aggregation


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: ModelSettings
    data: DataSettings = field(default_factory=DataSettings)
    training: TrainingSettings = TrainingSettings()
    server: ServerSettings = ServerSettings()
    fleet: FleetSettings = FleetSettings()
    compression: CompressionSettings = CompressionSettings()
    privacy: PrivacySettings = PrivacySettings()

    def without_folders(self) -> "Settings":
        """The settings as a plan holds them: devices need not learn the workstation's folders."""

        def name(path: str | None) -> str | None:
            return path and PurePath(path).name

        data = dataclasses.replace(
            self.data, dir=None, path=name(self.data.path), test_path=name(self.data.test_path)
        )
        # The schema says how rows are split, and a plan that splits them as ever must suit older devices.
        data = dataclasses.replace(data, split=None)
        # What `use_compile` and `start_from` decide is recorded in the rest of the plan.
        model = dataclasses.replace(self.model, file=name(self.model.file), use_compile=True, start_from=None)
        return dataclasses.replace(self, model=model, data=data)

    @property
    def expected_cohort(self) -> float:
        """What the sum of a round under differential privacy is divided by."""
        cohort = self.training.fraction * (self.fleet.min_devices or 1)
        return min(cohort, MAX_SECURE_COHORT) if self.privacy.secure_aggregation else cohort

    def __post_init__(self) -> None:
        if self.privacy.is_on and self.compression.level == "max":
            raise RecordError(
                'compression.level = "max" cannot go with [privacy]: its noise would be clipped in place of '
                'the update, and masks cannot be compressed; use "safe"'
            )
        if self.privacy.epsilon is not None and self.fleet.over_selection:
            raise RecordError(
                "fleet.over_selection cannot go with privacy.epsilon, whose sampling is Poisson"
            )
        if self.privacy.epsilon is not None and not self.training.fraction:
            raise RecordError("under privacy.epsilon, training.fraction is a probability and must be above 0")
        cohort = self.training.fraction * (self.fleet.min_devices or math.inf)
        if self.privacy.secure_aggregation and not cohort + 1e-9 >= self.privacy.least_cohort:
            raise RecordError(
                f"secure aggregation needs at least {self.privacy.least_cohort} devices a round, and "
                "training.fraction of the fleet is fewer; raise that or min_devices, or lower the threshold"
            )
