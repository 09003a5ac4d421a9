import numpy as np
import tensorflow as tf

from pocketfed.models.training.noise import seeded_noise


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
