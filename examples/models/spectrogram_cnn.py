"""A convolutional network on the mel spectrogram of a raw waveform."""

import keras
from keras import layers, ops


def build(samples=2000, sampling_rate=8000, num_classes=3):
    inputs = keras.Input(shape=(samples,))
    x = layers.MelSpectrogram(
        fft_length=256, sequence_stride=128, sampling_rate=sampling_rate, num_mel_bins=32
    )(inputs)
    x = ops.expand_dims(x, axis=-1)
    x = layers.Resizing(24, 12)(x)
    x = layers.Normalization(axis=None, mean=5.0, variance=100.0)(x)
    x = layers.Conv2D(8, 3, activation="relu")(x)
    x = layers.Conv2D(16, 3, activation="relu", groups=2)(x)
    x = layers.MaxPooling2D()(x)
    x = layers.Dropout(0.25)(x)
    x = layers.Flatten()(x)
    x = layers.Dense(32, activation="relu")(x)
    return keras.Model(inputs, layers.Dense(num_classes)(x))
