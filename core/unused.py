"""Keys that the other settings leave without effect.

They are refused where an experiment is read or changed, and not in `Settings`: stored plans may hold them.
"""

from collections.abc import Collection, Iterator

from pocketfed.core.errors import PocketfedError
from pocketfed.core.records import with_values
from pocketfed.core.settings import Settings


def refuse_unused(settings: Settings, given: Collection[str], varied: Collection[str] = ()) -> None:
    """A key is let through if it depends on one that a sweep varies, since other runs may use it."""
    for key, context, causes in _unused(settings):
        if key in given and not any(cause in varied for cause in causes.split()):
            raise PocketfedError(f"{key} has no effect {context}; remove it")


def unused_keys(settings: Settings) -> set[str]:
    return {key for key, _, _ in _unused(settings)}


def in_effect(settings: Settings) -> Settings:
    """A copy with the default for each unused key, by which to compare a stored run's settings."""
    return with_values(settings, {key: default_of(settings, key) for key in unused_keys(settings)})


def default_of(settings: Settings, key: str) -> object:
    table, _, name = key.partition(".")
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
    if settings.model.task == "regression":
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
