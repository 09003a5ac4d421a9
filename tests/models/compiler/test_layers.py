import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

from pocketfed.core.arrays import Examples
from tests.models.compiler.harness import assert_trains_like_keras, classifier, examples_for, shaken

ACTIVATIONS = sorted(
    {name for name in dir(keras.activations) if name[0] != "_"}
    - {"deserialize", "get", "serialize", "glu", "threshold"}
)


def side_by_side(*branches):
    return lambda x: L.Concatenate()([L.Flatten()(branch(x)) for branch in branches])


def frozen(layer):
    layer.trainable = False
    return layer


def attention(x):
    attended = L.MultiHeadAttention(2, 3, dropout=0.2)(x, x, use_causal_mask=True)
    return L.LayerNormalization()(x + attended)


def inverted_residual(x):
    y = L.ReLU(6)(frozen(L.BatchNormalization())(frozen(L.Conv2D(8, 1, use_bias=False))(x)))
    y = L.ReLU(6)(frozen(L.BatchNormalization())(frozen(L.DepthwiseConv2D(3, padding="same"))(y)))
    return x + frozen(L.Conv2D(x.shape[-1], 3, padding="same"))(y)


class Gate(L.Layer):
    def build(self, shape):
        self.mix = self.add_weight((shape[-1], shape[-1]))

    def call(self, x):
        mixed = tf.einsum("btc,cd->btd", x, self.mix)
        gated = tf.where(mixed > 0, tf.sqrt(1 + mixed**2), tf.sin(mixed)) / tf.maximum(tf.abs(x), 0.5)
        parts = [gated[:, ::2], gated[:, ::-1, :], tf.reduce_max(gated, 1, keepdims=True), gated[:, -1, None]]
        return tf.nn.l2_normalize(tf.clip_by_value(tf.tile(tf.concat(parts, 1), [1, 1, 2]), -1, 2), -1)


class Smoother(L.Layer):
    def build(self, shape):
        self.decay = self.add_weight(shape[-1:])

    @tf.function
    def call(self, x):
        state = x[:, 0]
        for step in tf.range(1, tf.shape(x)[1]):
            state = self.blend(state, x[:, step])
        return state

    @tf.function
    def blend(self, state, latest):
        return tf.tanh(state * self.decay + latest)


IMAGE, SERIES, TEXT = (9, 8, 3), (7, 3), (6,)
MODELS = {
    "activations": lambda: classifier(
        (5,),
        L.Dense(4),
        side_by_side(
            *map(L.Activation, ACTIVATIONS),
            L.LeakyReLU(),
            L.PReLU(),
            L.ReLU(0.5, 0.1),
            keras.ops.glu,
        ),
    ),
    "conv2d": lambda: classifier(
        IMAGE,
        L.Conv2D(9, 3, padding="same", activation="tanh"),
        side_by_side(
            L.Conv2D(2, (2, 3)),
            L.Conv2D(2, 4, padding="same"),
            L.Conv2D(2, 3, strides=2, padding="same"),
            L.Conv2D(2, (3, 2), strides=(2, 3)),
            L.Conv2D(2, 1, strides=2),
            L.Conv2D(30, 1),
            L.Conv2D(2, 3, dilation_rate=(2, 3), padding="same"),
            L.Conv2DTranspose(2, 3, strides=2, padding="same"),
        ),
        L.Rescaling(0.2),
    ),
    "narrow conv2d": lambda: classifier(
        (5, 8, 3),
        L.Conv2D(8, 3, padding="same"),
        L.Conv2D(16, (2, 4), padding="same"),
        L.Conv2D(3, 3, 2, "same"),
    ),
    "wide conv2d": lambda: classifier(
        (12, 11, 2),
        L.Conv2D(33, 1, activation="tanh"),
        side_by_side(L.Conv2D(40, 5, padding="same"), L.Conv2D(48, (4, 3))),
        L.Rescaling(0.05),
    ),
    "depthwise and separable": lambda: classifier(
        IMAGE,
        L.Conv2D(3, 1),
        side_by_side(
            L.DepthwiseConv2D(3, padding="same"),
            L.DepthwiseConv2D((2, 3), strides=2, depth_multiplier=2),
            L.DepthwiseConv2D(3, strides=2, padding="same"),
            L.DepthwiseConv2D(2, dilation_rate=2),
            L.SeparableConv2D(4, 3, strides=3, padding="same", depth_multiplier=2),
        ),
    ),
    "conv1d": lambda: classifier(
        SERIES,
        L.Conv1D(4, 3, padding="same"),
        side_by_side(
            L.Conv1D(2, 2, strides=2),
            L.Conv1D(2, 2, dilation_rate=2, padding="causal"),
            L.SeparableConv1D(2, 3),
            L.DepthwiseConv1D(3, strides=2),
            L.MaxPool1D(2),
            L.AvgPool1D(3, 2, padding="same"),
            L.GlobalMaxPool1D(),
            L.GlobalAvgPool1D(),
        ),
    ),
    "pooling": lambda: classifier(
        IMAGE,
        L.Conv2D(3, 1),
        side_by_side(
            *(
                pool(size, strides, padding)
                for pool in (L.MaxPool2D, L.AvgPool2D)
                for size, strides, padding in [
                    (2, 2, "valid"),
                    (3, 2, "same"),
                    ((2, 3), 1, "same"),
                    (2, 3, "valid"),
                    (1, 2, "valid"),
                ]
            ),
            L.GlobalMaxPool2D(),
            L.GlobalAvgPool2D(),
        ),
    ),
    "reshaping": lambda: classifier(
        IMAGE,
        L.Dense(2),
        L.ZeroPadding2D(((1, 0), (2, 1))),
        L.Cropping2D(((2, 3), (1, 4))),
        L.UpSampling2D((2, 1)),
        L.Permute((2, 3, 1)),
        L.Reshape((6, 20)),
        L.TimeDistributed(L.Dense(2)),
        L.Flatten(),
        L.RepeatVector(2),
    ),
    "merging": lambda: classifier(
        (5,),
        lambda x: [L.Dense(4)(x), L.Dense(4)(x)],
        side_by_side(L.Add(), L.Subtract(), L.Multiply(), L.Average(), L.Maximum(), L.Minimum(), L.Dot(1)),
    ),
    "layer and group norm": lambda: classifier(
        IMAGE,
        L.Normalization(mean=[0, 1, 2], variance=[1, 2, 3]),
        L.Conv2D(4, 3),
        side_by_side(
            L.LayerNormalization(),
            L.LayerNormalization([1, 2], 1e-6),
            L.GroupNormalization(2),
            L.UnitNormalization(),
            L.RMSNormalization(),
        ),
        L.Rescaling(0.2),
    ),
    "batch norm": lambda: classifier(
        IMAGE,
        L.Conv2D(4, 3),
        L.BatchNormalization(momentum=0.9),
        L.ReLU(),
        L.Flatten(),
        L.Dense(5),
        L.BatchNormalization(momentum=0.8, scale=False),
    ),
    "dropout": lambda: classifier(
        IMAGE,
        L.GaussianNoise(0.1),
        L.Conv2D(4, 3),
        L.SpatialDropout2D(0.3),
        L.Flatten(),
        L.Dropout(0.4),
        L.Dense(9),
        L.GaussianDropout(0.2),
    ),
    "batch norm over masked steps and in a loop": lambda: classifier(
        TEXT,
        L.Embedding(9, 4, mask_zero=True),
        L.BatchNormalization(momentum=0.9),
        L.Dense(4, "tanh"),
        L.TimeDistributed(L.BatchNormalization(momentum=0.8, epsilon=0.1)),
        dtype="int32",
    ),
    "random flip": lambda: classifier(IMAGE, L.RandomFlip(), L.Dense(2)),
    "recurrent dropout": lambda: classifier(SERIES, L.LSTM(4, dropout=0.3, recurrent_dropout=0.3)),
    "lstm": lambda: classifier(SERIES, L.LSTM(5, return_sequences=True), L.LSTM(4, go_backwards=True)),
    "gru": lambda: classifier(
        SERIES, L.GRU(5, return_sequences=True, dropout=0.2), L.GRU(4, reset_after=False)
    ),
    "masked bidirectional": lambda: classifier(
        TEXT,
        L.Embedding(9, 4, mask_zero=True),
        L.Bidirectional(L.LSTM(3, return_sequences=True)),
        side_by_side(L.SimpleRNN(3), L.GlobalAvgPool1D()),
        dtype="int32",
    ),
    "attention": lambda: classifier(TEXT, L.Embedding(9, 4, mask_zero=True), attention, dtype="int32"),
    "frozen": lambda: classifier(
        IMAGE, frozen(L.Conv2D(4, 3, 2)), L.Conv2D(4, 1), inverted_residual, frozen(L.Dense(3, "relu"))
    ),
    "regularisers": lambda: classifier(
        (5,), L.Dense(4, kernel_regularizer="l2", bias_regularizer=keras.regularizers.L1L2(0.1, 0.1))
    ),
    "custom layer": lambda: classifier(SERIES, L.Dense(3), Gate()),
    "sums and crops": lambda: classifier(
        IMAGE,
        L.Dense(2),
        L.CenterCrop(4, 5),
        L.Lambda(lambda x: tf.reduce_logsumexp(tf.cumsum(x, 1, exclusive=True), 2)),
    ),
    "grouped conv2d": lambda: classifier(
        IMAGE,
        L.Conv2D(4, 1),
        side_by_side(
            L.Conv2D(6, 3, groups=2, dilation_rate=(2, 1), padding="same"),
            L.Conv2D(8, 3, strides=2, groups=4, padding="same"),
            L.Conv2D(4, 2, strides=(1, 2), groups=4),
            frozen(L.Conv2D(4, 3, groups=4, dilation_rate=2)),
        ),
    ),
    "grouped conv1d": lambda: classifier(
        SERIES,
        L.Dense(4),
        side_by_side(
            L.Conv1D(6, 2, strides=2, groups=2),
            L.Conv1D(8, 3, strides=2, groups=4, padding="same"),
            L.Conv1D(4, 2, dilation_rate=2, groups=4, padding="causal"),
        ),
    ),
    "spectrogram layers": lambda: classifier(
        (60, 1),
        L.Conv1D(1, 3),
        side_by_side(
            L.STFTSpectrogram("magnitude", 12, 8, 16),
            frozen(L.STFTSpectrogram("log", 12, 8, 16, padding="same")),
            lambda x: L.MelSpectrogram(32, 12, 20, num_mel_bins=4)(L.Flatten()(x)) / 10,
        ),
        L.Rescaling(0.1),
    ),
    "fourier transforms": lambda: classifier(
        (30,),
        L.Dense(30),
        side_by_side(
            L.Lambda(lambda x: tf.abs(tf.signal.stft(x, 12, 5, pad_end=True))),
            L.Lambda(lambda x: tf.math.angle(tf.signal.rfft(x, [32])[:, 1:4])),
            lambda x: keras.ops.stft(x, 7, 6, 9, "hamming")[1],
            lambda x: keras.ops.irfft(keras.ops.rfft(x)[::-1]),
            lambda x: keras.ops.fft2([L.Reshape((5, 6))(each) for each in (x, x * x)])[0],
        ),
        L.Rescaling(0.05),
    ),
    "resizing": lambda: classifier(
        IMAGE,
        L.Dense(2),
        side_by_side(
            *(L.Resizing(4, 11, method) for method in ("nearest", "bilinear", "bicubic", "lanczos3")),
            L.Resizing(3, 5, antialias=True, crop_to_aspect_ratio=True),
            L.Resizing(6, 3, pad_to_aspect_ratio=True),
            L.UpSampling2D((2, 3), interpolation="bilinear"),
            L.CenterCrop(10, 5),
        ),
        L.Rescaling(0.3),
    ),
    "patches": lambda: classifier(
        IMAGE,
        L.Dense(4),
        side_by_side(
            lambda x: keras.ops.image.extract_patches(x, (3, 2)),
            L.Lambda(lambda x: tf.image.extract_patches(x, [1, 3, 2, 1], [1, 2, 3, 1], [1, 1, 2, 1], "SAME")),
            L.Lambda(lambda x: tf.nn.depth_to_space(x, 2)),
            L.Lambda(lambda x: tf.nn.space_to_depth(x[:, 1:], 2)),
            lambda x: keras.ops.pad(x, [(0, 0), (2, 1), (0, 3), (0, 0)], "symmetric"),
        ),
        L.Rescaling(0.3),
    ),
    "indexing": lambda: classifier(
        SERIES,
        L.Dense(5),
        side_by_side(
            lambda x: keras.ops.roll(x, (2, -1), (1, 2)),
            lambda x: keras.ops.top_k(x, 2)[0],
            lambda x: keras.ops.take_along_axis(x, keras.ops.argsort(x, 1), 1),
            lambda x: keras.ops.one_hot(keras.ops.argmin(x, 2), 5),
            lambda x: keras.ops.tril(x) + keras.ops.triu(x, 2) + keras.ops.cumsum(x, 1),
            L.Lambda(lambda x: tf.linalg.band_part(x, 2, 1)),
            L.Lambda(lambda x: tf.gather_nd(x, tf.argmax(x, 1)[..., None], batch_dims=1)),
        ),
        L.Rescaling(0.3),
    ),
    "angles and entropies": lambda: classifier(
        (5,),
        L.Dense(4, "tanh"),
        side_by_side(
            *(keras.ops.arcsin, keras.ops.arccos, keras.ops.arctan, keras.ops.tan, keras.ops.nan_to_num),
            L.Lambda(lambda x: tf.math.xlogy(tf.nn.relu(x), x + 2)),
            L.Lambda(lambda x: tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(x * x), x)[:, None]),
        ),
    ),
    "categories": lambda: classifier(
        (5,),
        L.Discretization([-1, 0, 0.5]),
        side_by_side(*(L.CategoryEncoding(4, mode) for mode in ("one_hot", "multi_hot", "count"))),
    ),
    "warps": lambda: classifier(
        IMAGE,
        L.Dense(2),
        side_by_side(
            L.RandomRotation(0.4),
            L.RandomRotation(0.1, "nearest", "nearest"),
            L.RandomZoom(0.5, 0.3, "constant", fill_value=0.5),
            L.RandomTranslation(0.9, 0, "wrap"),
            L.RandomShear(0.2, 0.2),
        ),
        L.Rescaling(0.3),
    ),
    "colours": lambda: classifier(
        IMAGE,
        L.Activation("sigmoid"),
        side_by_side(
            L.RandomContrast(0.5, (0, 1)),
            L.RandomBrightness(0.3, (0, 1)),
            L.RandomHue(0.5, (0, 1)),
            L.RandomSaturation(0.5, (0, 1)),
            L.RandomGrayscale(),
        ),
        L.Rescaling(0.2),
    ),
    "custom loop": lambda: classifier(SERIES, L.Dense(3), Smoother()),
}


@pytest.mark.parametrize("name", MODELS)
def test_trains_like_keras(name):
    assert_trains_like_keras(shaken(MODELS[name]()))


@pytest.mark.parametrize("pool", [(2, 2), (3, 2), (3, 1)])
def test_max_pool_gives_a_tie_to_the_first_element(pool):
    # Equal sums of different channels: the kernel's gradient shows which of the tied pixels was chosen.
    summing = L.Conv2D(1, 1, kernel_initializer="ones")
    model = classifier((7, 7, 3), summing, L.MaxPool2D(*pool, padding="same"))
    examples = examples_for(model, 3)
    assert_trains_like_keras(model, Examples((examples.x > 0).astype(np.float32), examples.y))


def test_subclassed_model_with_a_shared_layer():
    class Twice(keras.Model):
        def __init__(self):
            super().__init__()
            self.shared, self.dropout, self.head = L.Dense(5, "tanh"), L.Dropout(0.5), L.Dense(3)

        def call(self, x):
            return self.head(self.shared(self.dropout(self.shared(x))) + x)  # It never sees `training`.

    assert_trains_like_keras(Twice(), examples_for(classifier((5,))))


def random_layer(choose):
    size, strides = (choose([1, 2, 3]), choose([1, 2, 4])), choose([1, 1, 2])
    activation = choose([None, "relu", "tanh", "gelu"])
    return choose(
        [
            lambda x: L.Conv2D(choose([2, 9]), size, strides, "same", activation=activation)(x),
            lambda x: L.SeparableConv2D(4, size, strides, "same", activation=activation)(x),
            lambda x: x + L.DepthwiseConv2D(size, padding="same", activation=activation)(x),
            lambda x: L.Concatenate()([x, L.Dense(3, activation)(x)]),
            L.MaxPool2D(size, strides, "same"),
            L.AvgPool2D(size, strides, "same"),
            L.BatchNormalization(),
            L.LayerNormalization(),
            L.GroupNormalization(1),
            L.Dropout(0.25),
            L.Permute((2, 1, 3)),
        ]
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_compositions(seed):
    choose = random.Random(seed).choice
    shape = (choose([5, 8, 11]), choose([6, 7]), choose([1, 3]))
    body = [L.Conv2D(3, 2), *(random_layer(choose) for _ in range(4))]
    tail = choose([L.Dense(4), L.Conv1D(3, 2, padding="same"), L.GRU(3), attention])
    model = classifier(shape, *body, lambda x: tail(L.Reshape((x.shape[1], -1))(x)))
    assert_trains_like_keras(shaken(model), learning_rate=0.02)
