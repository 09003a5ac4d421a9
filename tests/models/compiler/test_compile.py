import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from keras import layers as L

from pocketfed.core.arrays import Examples
from pocketfed.core.errors import PocketfedError
from pocketfed.core.randomness import Epoch
from pocketfed.core.settings import TrainingSettings
from pocketfed.models.compiler.check import check_model
from pocketfed.models.compiler.compile import compile_model
from pocketfed.models.training.architectures import NAMED_MODELS
from pocketfed.models.training.learner import Learner
from pocketfed.models.training.loading import seeded
from pocketfed.runtime.litert import load_interpreter
from pocketfed.runtime.signatures import Runtime
from tests.models.compiler.harness import (
    SEED,
    assert_same_update,
    assert_trains_like_keras,
    classifier,
    cross_entropy,
    examples_for,
)


def learner_for(model, **settings):
    return Learner(model, TrainingSettings(**settings), examples_for(model))


class Noisy(L.Layer):
    def __init__(self, draw, seed=None, **options):
        super().__init__(**options)
        self.draw, self.seed = draw, seed or keras.random.SeedGenerator(1)

    def call(self, x, training=False):
        return x + self.draw(x.shape[1:], seed=self.seed) if training else x


def with_dropout():
    return classifier((5,), L.Dense(6, "tanh", kernel_regularizer="l2"), L.Dropout(0.3))


@pytest.mark.parametrize(
    "settings", [{"batch_size": "full"}, {"batch_size": 270}, {"batch_size": 50, "proximal": 0.5}]
)
def test_keras_litert_and_tensorflow_agree_however_a_batch_is_split(settings):
    model = with_dropout()
    examples = examples_for(model, 610)
    learner, _, weights = assert_trains_like_keras(model, examples, **settings)
    start = learner.spec.flatten(learner.initial_weights)
    traced, *_ = tf.function(learner.train_epoch)(
        start, start, examples.x, examples.y, 0.1, learner.training.proximal, SEED
    )
    assert_same_update(learner.spec, start, traced.numpy(), weights)


def test_deferred_updates_equal_one_step_after_another():
    model = classifier((90,), L.Dense(80, "tanh"), L.Dense(70, "tanh"))
    assert_trains_like_keras(model, examples_for(model, 51))


def test_idle_steps_do_not_overflow_a_deep_normalised_model():
    model = classifier((3,), *(L.BatchNormalization(epsilon=1e-12) for _ in range(8)))
    assert_trains_like_keras(model, examples_for(model, 4))


@pytest.mark.long
def test_the_check_accepts_a_model_so_deep_that_rounding_changes_its_gradient():
    layers = [(L.Conv2D(16, 3, padding="same"), L.BatchNormalization(), L.ReLU()) for _ in range(12)]
    learner = learner_for(classifier((32, 32, 3), *sum(layers, ()), L.GlobalAvgPool2D()))
    check_model(learner, compile_model(learner), examples_for(learner.keras_model))


def test_a_weight_without_axes():
    class Temperature(L.Layer):
        def build(self, shape):
            self.heat = self.add_weight((), initializer="ones")

        def call(self, x):
            return x / self.heat

    assert_trains_like_keras(classifier((3,), Temperature()))


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("2nn", 199_210),
        ("cnn", 1_663_370),
        ("cifar-cnn", 1_068_298),
        pytest.param("char-lstm", 865_042, marks=pytest.mark.long),
    ],
)
def test_the_papers_models_pass_the_check(name, size):
    model = NAMED_MODELS[name]()
    x = examples_for(model).x
    # Blank backgrounds, as in MNIST, put ReLUs at exactly zero and fill max-pools with ties.
    x[:, :12] = 0
    examples = Examples(x, x[:, ::-1].copy() if name == "char-lstm" else np.arange(len(x), dtype=np.int32))
    learner = Learner(model, TrainingSettings(), examples)
    assert learner.spec.size == size
    check_model(learner, compile_model(learner), examples)


def test_the_file_is_reproducible_and_holds_only_built_in_ops():
    def compiled():
        with seeded(3):
            return compile_model(
                learner_for(classifier((6, 6, 2), L.Conv2D(2, 3), L.MaxPool2D(), L.Dropout(0.5)))
            )

    content = compiled()
    assert content == compiled()
    assert b".py" not in content
    codes = schema.ModelT.InitFromPackedBuf(content).operatorCodes
    assert codes and all(code.builtinCode != schema.BuiltinOperator.CUSTOM for code in codes)


def test_signatures_are_as_documented():
    model = classifier((5,), L.Dense(4, trainable=False))
    signatures = load_interpreter(compile_model(learner_for(model, proximal=0.1))).get_signature_list()
    weights = {"weight_2", "weight_3"}
    assert {name: (set(each["inputs"]), set(each["outputs"])) for name, each in signatures.items()} == {
        "train": (
            weights
            | {"anchor_2", "anchor_3", "x", "y", "mask", "count", "seed", "learning_rate", "proximal"},
            {"update_2", "update_3", "loss"},
        ),
        "evaluate": (weights | {"x", "y"}, {"loss", "correct", "predictions"}),
        "infer": (weights | {"x"}, {"predictions"}),
    }


def test_a_head_on_a_frozen_mobilenet_is_all_that_travels():
    base = keras.applications.MobileNetV2((32, 32, 3), 0.35, include_top=False, weights=None, pooling="avg")
    for layer in base.layers:
        if isinstance(layer, L.BatchNormalization):  # Untrained, the features would fade away to nothing.
            layer.beta.assign(np.random.default_rng(0).uniform(0, 0.5, layer.beta.shape))
    base.trainable = False
    learner, _, weights = assert_trains_like_keras(classifier((32, 32, 3), base), learning_rate=0.005)
    assert weights.shape == (1280 * 3 + 3,)
    assert len(compile_model(learner)) < 1.3 * 4 * base.count_params()


@pytest.mark.parametrize(
    ("shape", "layer", "message"),
    [
        ((4, 4, 4, 2), lambda: L.Conv3D(2, 2, name="odd"), r"\(Conv3D\) uses the op Conv3D.*use Conv2D"),
        ((4,), lambda: Noisy(keras.random.truncated_normal, name="odd"), "uses the op Stateless"),
        ((4,), lambda: L.Lambda(tf.math.lgamma, name="odd"), "uses the op Lgamma"),
        (
            (4,),
            lambda: L.Lambda(lambda x: tf.cond(x[0, 0] > 0, lambda: x, lambda: -x), name="odd"),
            "use tf.where",
        ),
    ],
)
def test_what_cannot_be_compiled_is_refused_by_layer_name(shape, layer, message):
    with pytest.raises(PocketfedError, match=f"^layer 'odd' .*{message}"):
        compile_model(learner_for(classifier(shape, L.Dense(shape[-1]), layer())))


def test_a_refusal_tells_apart_layers_whose_names_keras_numbers_alike():
    model = classifier((4,), L.Dense(4), L.Lambda(tf.math.lgamma, name="odd"), L.Dense(4, name="odd_1"))
    with pytest.raises(PocketfedError, match=r"^layer 'odd' \(Lambda"):
        compile_model(learner_for(model))


def test_noise_from_a_fixed_seed_is_kerass_own():
    model = classifier((4,), Noisy(keras.random.normal, seed=5))
    learner, examples = learner_for(model), examples_for(model)
    runtime, start = Runtime(compile_model(learner), learner.spec), learner.spec.flatten(model.get_weights())
    trained = runtime.train(start, examples, [Epoch(np.arange(7), SEED)], learning_rate=0.1)
    expected = cross_entropy(examples.y, model(examples.x, training=True))
    np.testing.assert_allclose(trained.loss, expected, rtol=1e-5)


def test_batch_norm_is_refused_where_the_batch_would_be_split():
    model = classifier((64, 64, 1), L.Conv2D(16, 1), L.BatchNormalization(name="norm"))
    with pytest.raises(PocketfedError, match=r"'norm'.*needs each batch whole.*5,000.*GroupNormalization"):
        compile_model(learner_for(model, batch_size=5000))


def test_the_check_refuses_the_graph_of_another_model():
    right, wrong = (learner_for(classifier((5,), L.Dense(4), L.LeakyReLU(slope))) for slope in (0.3, 0.31))
    with pytest.raises(PocketfedError, match="disagrees with Keras: the update of dense"):
        check_model(right, compile_model(wrong), examples_for(right.keras_model))


def test_the_check_refuses_a_layer_that_mixes_examples():
    learner = learner_for(classifier((5,), L.Dense(4), L.Lambda(lambda x: x - tf.reduce_mean(x, 0))))
    with pytest.raises(PocketfedError, match="disagrees with Keras"):
        check_model(learner, compile_model(learner), examples_for(learner.keras_model))


def test_recurrent_dropout_follows_the_seed():
    learner = learner_for(classifier((4, 2), L.GRU(3, recurrent_dropout=0.4)), batch_size=100)
    content, examples = compile_model(learner), examples_for(learner.keras_model)
    check_model(learner, content, examples)
    runtime, start = Runtime(content, learner.spec), learner.spec.flatten(learner.initial_weights)
    losses = [
        runtime.train(start, examples, [Epoch(np.arange(7), seed)], learning_rate=0.1).loss
        for seed in (1, 1, 2)
    ]
    assert losses[0] == losses[1] != losses[2]
