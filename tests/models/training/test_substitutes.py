import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

from pocketfed.core.errors import PocketfedError
from pocketfed.core.settings import TrainingSettings
from pocketfed.models.compiler.check import check_model
from pocketfed.models.compiler.compile import compile_model
from pocketfed.models.training.learner import Learner
from pocketfed.models.training.noise import seeded_noise
from pocketfed.models.training.stateless import call_model
from pocketfed.models.training.substitutes import REFUSED_LAYERS
from pocketfed.models.training.tf_calls import TensorFlowCall, tf_calls_as_layers
from tests.models.compiler.harness import classifier, examples_for


def test_a_loud_clip_does_not_change_the_mel_spectrogram_of_a_quiet_one():
    model = keras.Sequential([keras.Input((200,)), L.MelSpectrogram(32, 16, num_mel_bins=4)])
    clips = np.random.default_rng(0).standard_normal((2, 200), np.float32) * np.float32([[1e3], [1e-1]])
    clips[:, 120:] = 0
    alone = np.concatenate([model(clip[None]) for clip in clips])
    assert np.abs(model(clips) - alone).max() > 10
    np.testing.assert_allclose(call_model(model, tf.constant(clips), training=False), alone, atol=1e-3)


def test_random_crop_is_kerass_in_training_and_takes_the_middle_otherwise():
    model = keras.Sequential([keras.Input((4, 8, 1)), L.RandomCrop(2, 2)])
    images, crops = tf.reshape(tf.range(32.0), (1, 4, 8, 1)), set()
    for batch in range(6):
        with seeded_noise(tf.constant([1, batch, 0]), 1):
            expected = model(images, training=True).numpy()
        with seeded_noise(tf.constant([1, batch, 0]), 1):
            np.testing.assert_array_equal(call_model(model, images, training=True), expected)
        crops.add(expected.tobytes())
    assert len(crops) > 2
    middle = tf.nn.avg_pool2d(images[:, :, 2:6], 2, 2, "VALID")
    np.testing.assert_allclose(call_model(model, images, training=False), middle)


def test_random_crop_compiles_between_trained_layers():
    model = classifier((6, 7, 2), L.Dense(2), L.RandomCrop(4, 3))
    learner = Learner(model, TrainingSettings(batch_size=100), examples_for(model))
    check_model(learner, compile_model(learner), examples_for(model))


@pytest.mark.parametrize("kind", REFUSED_LAYERS)
def test_other_augmentations_are_refused_with_a_remedy(kind):
    layer = kind(4, name="odd") if kind is L.RandomPosterization else kind(name="odd")
    model = classifier((8, 8, 3), layer)
    with pytest.raises(PocketfedError, match=rf"^layer 'odd' \({kind.__name__}\) .*; (use|list) Random"):
        Learner(model, TrainingSettings(), examples_for(model))


def test_tf_calls_between_layers_run_and_are_saved(tmp_path):
    def features(images):
        patches = tf.image.extract_patches(images, [1, 2, 2, 1], [1, 2, 2, 1], [1, 1, 1, 1], "VALID")
        spectra = tf.abs(tf.signal.stft(tf.reshape(patches, (-1, 32)), 8, frame_step=8))
        return tf.concat([spectra, tf.cast(tf.argmax(spectra, 2)[..., None], tf.float32)], axis=-1)

    inputs = keras.Input((4, 4, 2))
    with tf_calls_as_layers():
        keras.Model(inputs, features(inputs)).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras", {"TensorFlowCall": TensorFlowCall})
    images = np.random.default_rng(0).standard_normal((3, 4, 4, 2), np.float32)
    np.testing.assert_allclose(model(images), features(images))
