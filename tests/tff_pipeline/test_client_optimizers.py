"""Client optimizers through an experiment file, the plan, the bounds and the TFF process."""

import json

import keras
import numpy as np
import pytest

import pocketfed
from pocketfed.core.arrays import Examples
from pocketfed.core.errors import PocketfedError
from pocketfed.core.experiment import Experiment, as_settled
from pocketfed.core.settings import ModelSettings, Settings, TrainingSettings
from pocketfed.federated.aggregators.bounds import MARGIN, measure
from pocketfed.models.compiler.compile import compile_model
from pocketfed.models.training.class_weights import balanced
from pocketfed.models.training.learner import Learner, build_learner
from pocketfed.runtime.local_update import local_update
from pocketfed.runtime.schema import Schema
from pocketfed.runtime.signatures import Runtime
from tests.support.experiments import change_in, flat, unequal_experiment

X = np.random.default_rng(0).standard_normal((5000, 6), dtype=np.float32)
DATA = Examples(X, np.int32(X[:, 0] > X[:, 1]))


def test_the_tff_process_and_the_simulator_agree(tmp_path):
    training = {
        "optimizer": "adam",
        "epsilon": 1e-4,
        "proximal": 0.5,
        "class_weight": "balanced",
        "epochs": 2,
    }
    changes = {f"training__{key}": value for key, value in (training | {"rounds": 2}).items()}
    experiment = unequal_experiment(tmp_path, (3, 27), model="", **changes)
    run, process = pocketfed.simulate(experiment, tmp_path / "run"), pocketfed.learning_process(experiment)
    state = process.initialize()
    for number in (1, 2):
        state = process.next(state, [process.client_data(c, number) for c in process.cohort(number)]).state
    difference = flat(process.get_model_weights(state)) - flat(run.weights())
    assert np.abs(difference).max() < 1e-3 * np.abs(change_in(run)).max()

    manifest = json.loads((run.path / "plan" / "manifest.json").read_text())
    recorded = manifest["settings"]["training"]
    assert (manifest["format"], recorded["learning_rate"], recorded["beta_2"]) == (2, 0.001, 0.999)
    assert len(recorded["class_weight"]) > 1
    stored = run.manifest().settings
    assert as_settled(experiment.settings, stored).training == stored.training


def test_balanced_weights_give_each_class_the_same_total():
    assert balanced({"a": [6, 0, 1], "b": [2, 0, 1]}, ["cat", "dog"]) == {"cat": 0.625, "2": 2.5}


@pytest.mark.parametrize(("optimizer", "batch_size"), [("adam", 10), ("adam", "full"), ("momentum", 10)])
def test_honest_clients_of_any_size_are_well_within_the_bounds(optimizer, batch_size):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(16, "relu"), keras.layers.Dense(2)])
    training = TrainingSettings(optimizer=optimizer, batch_size=batch_size)
    learner = Learner(model, training, DATA)
    runtime, start = Runtime(compile_model(learner), learner.spec), flat(learner.initial_weights)
    sizes = []
    for count in (2, 50, 5000):
        examples = DATA.take(slice(count))
        update = local_update(runtime, start, examples, training, Schema(), client="c", round_number=1)
        sizes.append(measure(update.delta, count, training, len(start)).update_size)
    assert max(sizes) / min(sizes) < MARGIN / 3


def test_a_saved_model_keeps_its_compile(tmp_path):
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.AdamW(0.003, clipnorm=2.0), keras.losses.BinaryFocalCrossentropy())
    model.save(tmp_path / "model.keras")

    def built(**settings):
        chosen = ModelSettings(file="model.keras", **settings)
        return build_learner(chosen, TrainingSettings(), folder=tmp_path, sample=DATA.take(slice(9)))

    training = (learner := built()).training
    assert (training.optimizer, training.learning_rate, training.clipnorm) == ("adamw", 0.003, 2.0)
    assert learner.spec.loss == "binary_focal_crossentropy"
    assert built(use_compile=False).training == TrainingSettings(learning_rate=0.1)


@pytest.mark.parametrize(
    ("training", "message"),
    [
        ({"momentum": 0.5}, 'training.momentum has no effect while training.optimizer is "sgd"'),
        ({"optimizer": "momentum", "beta_1": 0.5}, "training.beta_1 has no effect"),
        ({"clipnorm": 1, "clipvalue": 1}, "cannot go together"),
        ({"class_weight": {"cat": -1}}, "class_weight.cat must be 0 or more"),
    ],
)
def test_keys_without_effect_are_refused(training, message):
    with pytest.raises(PocketfedError, match=message):
        Experiment(Settings(model=ModelSettings(name="2nn"))).changed({"training": training})
