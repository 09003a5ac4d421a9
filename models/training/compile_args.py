"""Reads the optimizer and the loss that a model was given in `compile()`, and refuses what cannot be used."""

import dataclasses
import logging
from typing import Any

import keras

from pocketfed.core.errors import PocketfedError
from pocketfed.core.records import with_values
from pocketfed.core.settings import CLIPPING, OPTIMIZER_OPTIONS, TrainingSettings
from pocketfed.models.training.losses import CompiledLoss
from pocketfed.models.training.routing import output_names

_log = logging.getLogger("pocketfed")

_OPTIMIZERS = {
    keras.optimizers.SGD: "sgd",
    keras.optimizers.Adam: "adam",
    keras.optimizers.AdamW: "adamw",
    keras.optimizers.RMSprop: "rmsprop",
}
# A loss scale is left out of these: it cancels, and only guards float16 from underflow.
_UNSUPPORTED = ("use_ema", "gradient_accumulation_steps", "centered")
_CHOOSE_ANOTHER = "or name another in the experiment with training.optimizer"
WITHOUT_COMPILE = "set model.use_compile = false to train on the task's loss, with the experiment's optimizer"


def refuse_own_training(model: keras.Model) -> None:
    for method in ("train_step", "compute_loss"):
        if getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method):
            raise PocketfedError(
                f"the model has its own {method}(), which devices cannot run; give the loss to compile() "
                f"or to add_loss() in a layer, or {WITHOUT_COMPILE}"
            )


def compiled_losses(model: keras.Model) -> dict[str, CompiledLoss]:
    """The loss of each output, by its name."""
    if not model.compiled:
        return {}
    arguments = model._compile_config.config
    metrics = keras.tree.flatten([arguments["metrics"], arguments["weighted_metrics"]])
    names = [str(getattr(each, "name", getattr(each, "__name__", each))) for each in metrics if each]
    if others := [name for name in names if not name.endswith(("accuracy", "acc"))]:
        _log.warning("the metrics in compile() are not computed: %s", ", ".join(others))
    if arguments["loss"] is None:
        _log.warning("compile() has no loss, so the model trains on its task's")
        return {}
    losses, weights = (_by_output(model, key, arguments[key]) for key in ("loss", "loss_weights"))
    if lacking := [name for name, loss in losses.items() if loss is None]:
        raise PocketfedError(
            f"compile() has no loss for the output {lacking[0]!r}; give it one, or remove it"
        )
    weights = {name: 1.0 if weight is None else float(weight) for name, weight in weights.items()}
    return {name: CompiledLoss.of(loss, weights[name]) for name, loss in losses.items()}


def _by_output(model: keras.Model, key: str, given: Any) -> dict[str, Any]:
    """An argument of `compile()` that is one value for all outputs, a list in their order, or a dict."""
    names = output_names(model)
    if isinstance(given, dict) and given.keys() <= set(names):
        return {name: given.get(name) for name in names}
    if not isinstance(given, dict | list | tuple):
        return dict.fromkeys(names, given)
    if len(given) != len(names) or (isinstance(given, dict) and len(names) > 1):
        raise PocketfedError(f"`{key}` in compile() must have one entry for each output: {', '.join(names)}")
    return dict(zip(names, keras.tree.flatten(given), strict=True))


def with_optimizer(training: TrainingSettings, optimizer: keras.Optimizer | None) -> TrainingSettings:
    """The settings that clients train with. Where the experiment and `compile()` differ, the former counts.

    An experiment that names another optimizer replaces that of `compile()` whole, with its rate and options.
    """
    kind = None if optimizer is None else _kind(optimizer)
    if optimizer is not None and training.optimizer in (None, kind):
        training = _merged(training, optimizer)
    elif optimizer is not None:
        replaced = type(optimizer).__name__
        _log.warning('training.optimizer = "%s" replaces the %s in compile()', training.optimizer, replaced)
    return training.settled()


def keras_optimizer(training: TrainingSettings, learning_rate: float) -> keras.Optimizer:
    """Keras's own optimizer for these settings."""
    name = training.optimizer or "sgd"
    kind = next((kind for kind, ours in _OPTIMIZERS.items() if ours == name), keras.optimizers.SGD)
    options = {key: training.option(key) for key in OPTIMIZER_OPTIONS[name]}
    return kind(learning_rate, **options, **{key: getattr(training, key) for key in CLIPPING})


def _kind(optimizer: keras.Optimizer) -> str | None:
    kind = _OPTIMIZERS.get(type(optimizer))
    return "momentum" if kind == "sgd" and optimizer.momentum else kind


def _merged(training: TrainingSettings, optimizer: keras.Optimizer) -> TrainingSettings:
    name, kind = type(optimizer).__name__, _kind(optimizer)
    if kind is None:
        raise PocketfedError(
            f"devices cannot run the optimizer {name} in compile(); use SGD, Adam, AdamW or RMSprop, "
            f"{_CHOOSE_ANOTHER}"
        )
    unsupported = [key for key in _UNSUPPORTED if getattr(optimizer, key, None)]
    if any(getattr(optimizer, f"_exclude_from_weight_decay{end}", None) for end in ("", "_pattern")):
        unsupported.append("exclude_from_weight_decay")
    if unsupported:
        raise PocketfedError(
            f"devices cannot run {name} with {unsupported[0]}; leave that out of compile(), {_CHOOSE_ANOTHER}"
        )
    found: dict[str, Any] = {key: getattr(optimizer, key) for key in OPTIMIZER_OPTIONS[kind]}
    found |= {key: getattr(optimizer, key) or None for key in CLIPPING}
    found["learning_rate"] = _rate(optimizer, is_needed=training.learning_rate is None)
    training = dataclasses.replace(training, optimizer=kind)  # type: ignore[arg-type]
    clips = any(getattr(training, key) for key in CLIPPING)
    taken = {}
    for key, value in found.items():
        ours = getattr(training, key)
        if ours is None and not (clips and key in CLIPPING):
            taken[key] = value
        elif value is not None and ours != value:
            _log.warning("[training] replaces %s=%s of the %s in compile()", key, value, name)
    try:
        return with_values(training, taken)
    except PocketfedError as error:
        raise PocketfedError(f"the {name} in compile(): {error}") from error


def _rate(optimizer: keras.Optimizer, *, is_needed: bool) -> float | str:
    """The learning rate as it was typed, or the name of its schedule."""
    rate = optimizer._learning_rate
    if not callable(rate):
        return float(str(rate.numpy()))
    if is_needed:
        raise PocketfedError(
            f"the learning rate in compile() is a schedule ({type(rate).__name__}), but clients start afresh "
            "each round; set training.learning_rate, and training.learning_rate_decay to lower it by round"
        )
    return type(rate).__name__
