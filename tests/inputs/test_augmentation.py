import itertools

import numpy as np
import pytest

from pocketfed.core.arrays import Examples
from pocketfed.core.randomness import uniforms
from pocketfed.runtime.augmentation import centre_crops, for_epoch
from pocketfed.runtime.schema import Schema

SCHEMA = Schema(kind="images", image_shape=(32, 32, 3), crop=24, augments=True)


@pytest.fixture
def examples():
    pixels = np.random.default_rng(0).integers(0, (80, 160, 256), (6, 32, 32, 3), np.uint8)
    pixels[-1] = 7
    return Examples(pixels, np.arange(6))


def test_the_steps_are_tensorflows(examples):
    tf = pytest.importorskip("tensorflow")
    draws = uniforms(24, "augment", 5).reshape(6, 4)
    for ours, image, (top, left, flip, contrast) in zip(
        for_epoch(examples, SCHEMA, 5).x, examples.x, draws, strict=True
    ):
        theirs = tf.image.crop_to_bounding_box(image.astype(np.float32), int(top * 9), int(left * 9), 24, 24)
        theirs = tf.image.flip_left_right(theirs) if flip < 0.5 else theirs
        theirs = tf.image.adjust_contrast(tf.image.adjust_brightness(theirs, 41), 0.2 + 1.6 * contrast)
        np.testing.assert_allclose(ours, tf.image.per_image_standardization(theirs), atol=1e-3)
    centres = tf.image.resize_with_crop_or_pad(examples.x.astype(np.float32), 24, 24)
    np.testing.assert_allclose(
        centre_crops(examples.x, 24), tf.image.per_image_standardization(centres), atol=1e-4
    )


def test_every_crop_occurs_both_ways_round():
    image = np.random.default_rng(0).permutation(16).astype(np.uint8).reshape(1, 4, 4, 1)
    schema = Schema(kind="images", image_shape=(4, 4, 1), crop=3, augments=True)
    seen = for_epoch(Examples(image.repeat(200, axis=0), np.zeros(200)), schema, 0).x
    crops = [
        image[0, top : top + 3, left : left + 3][:, ::way]
        for top, left, way in itertools.product((0, 1), (0, 1), (1, -1))
    ]
    assert {tuple(each.ravel().argsort()) for each in seen} == {
        tuple(each.ravel().argsort()) for each in crops
    }


def test_an_epoch_depends_on_its_seed_alone(examples):
    stored = examples.x.copy()
    first, again, other = (for_epoch(examples, SCHEMA, seed) for seed in (1, 1, 2))
    assert np.array_equal(first.x, again.x)
    assert not np.array_equal(first.x, other.x)
    assert np.array_equal(examples.x, stored)
    assert for_epoch(examples, Schema(), 1) is examples
