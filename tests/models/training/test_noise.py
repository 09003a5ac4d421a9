import keras
import numpy as np
import tensorflow as tf
from keras import layers as L

from pocketfed.models.training.noise import seeded_noise
from pocketfed.models.training.stateless import call_model


def draws(seed, batch, draw=tf.random.uniform):
    with seeded_noise(tf.constant([seed, batch, 0]), 50):
        return [draw([50, 2000]).numpy() for _ in range(2)]


def test_uniform_numbers_are_even_and_unrelated():
    first, second_site = draws(0, 0)
    assert 0 <= first.min() < first.max() < 1
    counts = np.histogram(first, 100, (0, 1))[0]
    assert np.sum((counts - 1000) ** 2 / 1000) < 150  # Chi-squared with 99 degrees of freedom.
    others = [second_site, draws(1, 0)[0], draws(0, 1)[0], np.roll(first, 1, 0), np.roll(first, 1, 1)]
    correlations = np.corrcoef([each.ravel() for each in (first, *others)])
    assert np.abs(correlations - np.eye(6)).max() < 0.015
    assert np.abs(np.corrcoef(first < 0.5) - np.eye(50)).max() < 0.1


def test_normal_numbers():
    values = draws(3, 0, tf.random.normal)[0]
    np.testing.assert_allclose([values.mean(), values.std(), np.mean(values**4) / 3], [0, 1, 1], atol=0.03)


def test_whole_numbers_cover_their_range_evenly():
    values = draws(3, 0, lambda shape: keras.random.randint(shape, -2, 3))[0]
    np.testing.assert_allclose(np.bincount(values.ravel() + 2) / values.size, [0.2] * 5, atol=0.01)


def test_augmentation_does_not_depend_on_how_a_batch_is_split():
    warps = [L.RandomFlip(), L.RandomRotation(0.2), L.RandomZoom(0.2), L.RandomTranslation(0.2, 0.2)]
    colours = [L.RandomContrast(0.3), L.RandomBrightness(0.1), L.GaussianNoise(1)]
    model = keras.Sequential([keras.Input((8, 8, 3)), *warps, L.RandomCrop(6, 6), *colours])

    @tf.function(
        input_signature=[tf.TensorSpec((None, 8, 8, 3)), tf.TensorSpec([3], tf.int32)], autograph=False
    )
    def augment(images, seed):
        with seeded_noise(seed, tf.shape(images)[0]):
            return call_model(model, images, training=True)

    images = np.random.default_rng(0).uniform(0, 255, (1, 8, 8, 3)).astype(np.float32).repeat(5, 0)
    whole = augment(images, [4, 1, 0]).numpy()
    parts = [augment(images[:2], [4, 1, 0]), augment(images, [4, 1, 2])[:3]]  # The second is padded.
    np.testing.assert_allclose(np.concatenate(parts), whole, atol=1e-2)
    assert np.abs(whole[0] - whole[1]).mean() > 10 < np.abs(augment(images, [4, 2, 0]) - whole).mean()
