"""Reading an experiment file, and refusing keys that the other settings leave without effect."""

import dataclasses
import tomllib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.records import read_record, with_values
from pocketfed.core.settings import CLIPPING, OPTIMIZER_OPTIONS, OPTION_KEYS, Settings, TrainingSettings

MAX_FILE_BYTES = 2**20


@dataclass(frozen=True)
class Experiment:
    """Settings, and the folder to which their paths are relative."""

    settings: Settings
    folder: Path = Path()

    def locate(self, path: str) -> Path:
        return self.folder / Path(path).expanduser()

    def changed(self, values: Mapping[str, object], *, varied: Collection[str] = ()) -> "Experiment":
        """A copy with other values for some dotted keys, such as `{"training.epochs": 5}`.

        A new value that has no effect is refused, unless it is the default or depends on a key that a sweep
        has `varied`. A key that was set before may lose its effect, as `momentum` does with plain SGD.
        """
        settings = with_values(self.settings, values)
        given = [key for key, value in _dotted(values) if value != default_of(settings, key)]
        refuse_unused(settings, given, varied)
        return Experiment(settings, self.folder)


def as_experiment(experiment: str | Path | Experiment) -> Experiment:
    return experiment if isinstance(experiment, Experiment) else read_experiment(experiment)


def read_experiment(
    path: str | Path, changes: Mapping[str, object] | None = None, *, varied: Collection[str] = ()
) -> Experiment:
    """Read an experiment file, or the experiment.toml in a folder.

    `changes` and `varied` are as for `Experiment.changed`. A key of the file must have an effect there, or
    with the changes.
    """
    path = Path(path) / "experiment.toml" if Path(path).is_dir() else Path(path)
    with explained(path, tomllib.TOMLDecodeError, RecursionError):
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise PocketfedError("larger than 1 MB, which is too large for an experiment file")
        with explained("not UTF-8 text", UnicodeDecodeError):
            text = content.decode("utf-8-sig")
        tables = tomllib.loads(text)
        written = read_record(Settings, tables)
    settings = with_values(written, changes or {})
    with explained(path):
        refuse_unused(settings, dict(_dotted(tables)).keys() & unused_keys(written), varied)
    refuse_unused(settings, dict(_dotted(changes or {})), varied)
    return Experiment(settings, path.parent)


def _dotted(values: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """The values of single keys, also where a whole table is given."""
    for key, value in values.items():
        if isinstance(value, dict) and "." not in key:
            yield from ((f"{key}.{name}", inner) for name, inner in value.items())
        else:
            yield key, value


def refuse_unused(settings: Settings, given: Collection[str], varied: Collection[str] = ()) -> None:
    """Refuses the `given` keys that have no effect. `Settings` does not, since stored plans may hold them.

    A key is let through if it depends on one that a sweep varies, since other runs may use it.
    """
    for key, context, causes in _unused(settings):
        if key in given and not any(cause in varied for cause in causes.split()):
            raise PocketfedError(f"{key} has no effect {context}; remove it")


def refuse_unused_options(training: TrainingSettings) -> None:
    """Refuses another optimizer's keys, once the model has shown which optimizer it is."""
    for key, context in _unused_options(training):
        if getattr(training, key) is not None:
            raise PocketfedError(f"training.{key} has no effect {context}; remove it")


def _unused_options(training: TrainingSettings) -> Iterator[tuple[str, str]]:
    name = training.optimizer or "sgd"
    for key in OPTION_KEYS:
        if key not in OPTIMIZER_OPTIONS[name]:
            yield key, f'while training.optimizer is "{name}"'


def unused_keys(settings: Settings) -> set[str]:
    return {key for key, _, _ in _unused(settings)}


def in_effect(settings: Settings) -> Settings:
    """A copy with the default for each unused key, by which to compare a stored run's settings."""
    return with_values(settings, {key: default_of(settings, key) for key in unused_keys(settings)})


def as_settled(wanted: Settings, stored: Settings) -> Settings:
    """`wanted` as its plan would record it, if what it leaves to the model and the data is as in `stored`."""
    ours, theirs = wanted.training, stored.training
    left_open = []
    if wanted.model.file and wanted.model.use_compile:
        keys = ("optimizer", "learning_rate", *OPTION_KEYS, *CLIPPING)
        clips = CLIPPING if any(getattr(ours, key) for key in CLIPPING) else ()
        left_open = [key for key in keys if getattr(ours, key) is None and key not in clips]
    if ours.class_weight == "balanced" and theirs.class_weight:
        left_open.append("class_weight")
    training = dataclasses.replace(ours, **{key: getattr(theirs, key) for key in left_open})
    return dataclasses.replace(wanted, training=training.settled())


def default_of(settings: Settings, key: str) -> object:
    table, name, *_ = key.split(".")
    return getattr(type(getattr(settings, table)), name)


def _unused(settings: Settings) -> Iterator[tuple[str, str, str]]:
    """Each such key, its context in words, and the keys that make that context."""
    data, training, privacy = settings.data, settings.training, settings.privacy
    private = "privacy.epsilon privacy.secure_aggregation"
    has_test = data.name is not None or data.test_path is not None
    if data.partition != "dirichlet":
        yield "data.alpha", 'without data.partition = "dirichlet"', "data.partition"
    if data.partition != "shards":
        yield "data.shards_per_client", 'without data.partition = "shards"', "data.partition"
    if not has_test:
        yield "data.max_test_examples", "without data.test_path", "data.test_path"
    if training.epochs == 1 and training.batch_size == "full":
        yield "training.proximal", "when a round is one step", "training.epochs training.batch_size"
    if training.optimizer or settings.model.name or not settings.model.use_compile:
        for key, context in _unused_options(training):
            yield f"training.{key}", context, "training.optimizer"
    if settings.model.name:
        yield "model.use_compile", "with a named model", "model.name"
    if settings.model.trained_task == "regression":
        yield "training.class_weight", "in regression, which has no classes", "model.task"
        yield "training.target_accuracy", "in regression, which has no accuracy", "model.task"
    if settings.server.optimizer == "sgd":
        yield "server.momentum", 'while server.optimizer is "sgd"', "server.optimizer"
    if privacy.is_on:
        yield "fleet.bounds", "under [privacy], which applies no bounds", private
        yield "fleet.evaluators", "under [privacy], where devices report no scores", private
    elif data.holdout == 0 or (data.holdout is None and has_test):
        yield "fleet.evaluators", "while devices hold no rows back (see data.holdout)", "data.holdout"
    if privacy.epsilon is None:
        yield "privacy.delta", "without privacy.epsilon", private
        if privacy.secure_aggregation:
            yield "fleet.quorum", "under secure aggregation, whose quorum is privacy.threshold", private
