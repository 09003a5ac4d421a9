"""Models that are split at their frozen front train as Keras trains them whole."""

import keras
import numpy as np
import pytest
from keras import layers as L

from pocketfed.core.arrays import Examples
from pocketfed.core.randomness import Epoch
from pocketfed.core.settings import TrainingSettings
from pocketfed.models.compiler.frozen_front import find_front
from pocketfed.models.training.learner import Learner
from pocketfed.runtime.features import FeatureCache
from pocketfed.runtime.signatures import Runtime
from tests.models.compiler import harness
from tests.models.compiler.harness import CLASSES, assert_trains_like_keras, classifier, examples_for, shaken
from tests.support.backbones import record_front_runs

PHOTO = (20, 20, 3)


def frozen(*layers):
    model = keras.Sequential(layers) if len(layers) > 1 else layers[0]
    model.trainable = False
    return model


def backbone(*more):
    first = [L.Conv2D(32, 3, activation="tanh"), L.BatchNormalization(), L.Conv2D(32, 3, activation="tanh")]
    return frozen(*first, *more, L.GlobalAveragePooling2D())


class TwoTaps(L.Layer):
    """Its head takes a late and an early output of the front, and the input itself."""

    def __init__(self):
        super().__init__()
        self.early, self.late, self.mix = frozen(L.Conv2D(2, 3, strides=6)), backbone(), L.Conv2D(1, 9, 9)

    def call(self, x):
        parts = [self.late(x), self.early(x), self.mix(x)]
        return keras.ops.concatenate([keras.ops.reshape(p, (-1, np.prod(p.shape[1:]))) for p in parts], 1)


def frames_in_the_batch_axis(x):
    """The last frozen tensor has several rows for each example, so the cut has to come before it."""
    frames = keras.ops.reshape(backbone()(x), (-1, 8))
    return keras.ops.reshape(L.Dense(2)(frozen(L.Dense(5))(frames)), (-1, 8))


def masked_text():
    encoder = [frozen(L.Embedding(9, 8, mask_zero=True)), frozen(L.Dense(600)), frozen(L.Dense(600))]
    return classifier((5,), *encoder, frozen(L.Dense(4)), L.SimpleRNN(3), dtype="int32")


SPLIT = {
    "nested": (
        lambda: keras.Sequential([keras.Input(PHOTO), backbone(), L.Dropout(0.3), L.Dense(CLASSES)]),
        32,
    ),
    "two taps": (lambda: classifier(PHOTO, TwoTaps()), 32 + 3 * 3 * 2 + 20 * 20 * 3),
    "dropout inside": (lambda: classifier(PHOTO, frozen(backbone(), L.Dropout(0.5), L.Dense(7))), 32),
    "folded": (lambda: classifier(PHOTO, frames_in_the_batch_axis), 32),
    "loop": (lambda: classifier((4, 3), frozen(L.SimpleRNN(640))), 640),
    "mask": (masked_text, 5 * 4 + 5),
}


@pytest.mark.parametrize("name", SPLIT)
def test_a_split_model_trains_like_keras(name, monkeypatch):
    (build, features), found = SPLIT[name], []

    def compile_split(learner):
        found.append(find_front(learner))
        return found[0].compile()

    keras.utils.set_random_seed(1)
    monkeypatch.setattr(harness, "compile_model", compile_split)
    model = build() if name in ("loop", "mask") else shaken(build())  # Wide layers would saturate.
    runs, examples = record_front_runs(monkeypatch), examples_for(model)
    assert_trains_like_keras(model, examples, proximal=0.1)
    assert found[0].features == features
    assert len(runs) == len(examples)  # For training and scoring together.


def test_random_augmentation_leaves_no_front_and_still_trains():
    learner, runtime, _ = assert_trains_like_keras(shaken(classifier(PHOTO, L.RandomFlip(), backbone())))
    assert find_front(learner) is None
    kernel = max(learner.initial_weights, key=np.size)
    assert runtime._content.count(kernel.transpose(3, 0, 1, 2).tobytes()) == 1


@pytest.mark.parametrize(
    "body",
    [
        lambda: [L.Rescaling(2.0), L.Normalization(mean=0.5, variance=0.1)],
        lambda: [frozen(L.Conv2D(2, 3))],
        lambda: [L.Conv2D(3, 1), backbone()],
    ],
    ids=["scaling", "small", "after a trainable layer"],
)
def test_a_front_that_would_save_little_is_not_split(body):
    model = classifier(PHOTO, *body())
    assert find_front(Learner(model, TrainingSettings(), examples_for(model))) is None


@pytest.fixture(scope="module")
def compiled():
    model = classifier(PHOTO, backbone())
    learner = Learner(model, TrainingSettings(batch_size=4), examples_for(model))
    pixels = np.random.default_rng(0).integers(0, 256, (12, *PHOTO), np.uint8)
    return learner, find_front(learner).compile(), Examples(pixels, np.arange(12, dtype=np.int32) % CLASSES)


def trained(compiled, examples, runtime):
    epochs = [Epoch(np.arange(len(examples)), seed) for seed in range(3)]
    start = runtime.spec.flatten(compiled[0].initial_weights)
    return runtime.train(start, examples, epochs, learning_rate=0.1).weights


def test_the_result_is_the_same_whatever_the_cache_holds(compiled, monkeypatch):
    (learner, graph, examples), runs = compiled, record_front_runs(monkeypatch)
    results, counts = [], []
    for max_bytes in 10**6, 3500, 0:
        runs.clear()
        results.append(
            trained(compiled, examples, Runtime(graph, learner.spec, cache=FeatureCache(max_bytes)))
        )
        counts.append(len(runs))
    assert counts[0] == 12 < counts[1] < counts[2]
    floats = Examples(np.float32(examples.x) / 255, examples.y)
    results.append(trained(compiled, floats, Runtime(graph, learner.spec)))
    assert all(np.array_equal(results[0], other) for other in results)


def test_an_example_that_changes_in_place_is_computed_anew(compiled):
    learner, graph, examples = compiled
    examples, runtime = examples.take(np.arange(12)), Runtime(graph, learner.spec)
    before = trained(compiled, examples, runtime)
    examples.x[3] //= 2
    after = trained(compiled, examples, runtime)
    assert not np.array_equal(before, after)
    assert np.array_equal(after, trained(compiled, examples, Runtime(graph, learner.spec)))
