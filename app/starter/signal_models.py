"""The first models for signals and for anomaly detection, as the text of a model.py."""

from pocketfed.runtime.schema import Schema

_HEAD = '''\
"""A first model: {summary}."""

import keras
{imports}

'''
_WINDOWS = """
def build() -> keras.Model:
    window = keras.Input({shape})
    # Where the readings lie, and how they move.
    levels = layers.Dense(64, "relu")(layers.AveragePooling1D({step})(window))
    shapes = layers.Conv1D(64, {width}, strides={step}, padding="same", activation="relu")(window)
    shapes = layers.Conv1D(64, 5, strides=2, padding="same", activation="relu")(shapes)
    pools = layers.GlobalAveragePooling1D, layers.GlobalMaxPooling1D
    summary = layers.Concatenate()([pool()(each) for each in (levels, shapes) for pool in pools])
    hidden = layers.Dense(128, "relu")(layers.Dropout(0.3)(summary))
    return keras.Model(window, layers.Dense({outputs})(hidden))
"""
_FORECAST = '''
LAGS = {lags}  # How many readings back it looks.


def build() -> keras.Model:
    """Returns a model of the change from the last value. It starts at 0, which repeats that value."""
    window = keras.Input({shape})
    last = window[:, -1:]
    past = ops.concatenate([window[:, -1 - lag : -lag] for lag in LAGS], axis=1)
    # Each move counts in proportion to all the window's movement, so that noise is not taken for a trend.
    steps = window[:, 1:] - window[:, :-1]
    movement = ops.sqrt(ops.sum(ops.square(steps), axis=1, keepdims=True) * {length} + 1e-4)
    features = layers.Flatten()(ops.concatenate([3 * (past - last) / movement, last], axis=1))
    hidden = layers.Dense(64, "relu")(layers.Dropout(0.1)(features))
    return keras.Model(window, layers.Dense({outputs}, kernel_initializer="zeros")(hidden))
'''
_UNUSUAL_ROWS = '''
NUMBERS = {numbers}  # Which inputs are numbers. The others are categories, one-hot.


class Autoregressive(layers.Layer):
    """Predicts each input from those before it (Germain et al., 2015), so it cannot simply copy its input.

    Each number's error is weighed by how predictable it is. The weights multiply to 1, so their squared error
    is lowest where the data is likeliest (Dinh et al., 2015).
    """

    def __init__(self, units: int, **options) -> None:
        super().__init__(**options)
        self.units = units

    def build(self, shape: tuple[int, ...]) -> None:
        self.hidden = self.add_weight((shape[1], self.units), "glorot_uniform")
        self.offsets = self.add_weight((self.units,), "zeros")
        self.output_kernel = self.add_weight((self.units + shape[1], shape[1]), "zeros")
        self.bias = self.add_weight((shape[1],), "zeros")
        self.sharpness = self.add_weight((shape[1],), "zeros")

    def call(self, x):
        inputs = np.arange(x.shape[1])
        sees = np.arange(self.units) % max(len(inputs) - 1, 1)  # The last input that each unit sees.
        hidden = ops.tanh(x @ (self.hidden * np.float32(inputs[:, None] <= sees)) + self.offsets)
        earlier = np.float32(np.concatenate([sees, inputs])[:, None] < inputs)
        expected = ops.concatenate([hidden, x], axis=1) @ (self.output_kernel * earlier) + self.bias
        logs = ops.tanh(self.sharpness)  # Bounded, or a number that the others determine would take over.
        is_number = np.float32(np.isin(inputs, NUMBERS))
        logs = (logs - ops.sum(logs * is_number) / max(len(NUMBERS), 1)) * is_number
        return x - (x - expected) * ops.exp(logs)


def build() -> keras.Model:
    """An example's anomaly score is the mean squared difference between it and the model's output."""
    return keras.Sequential([keras.Input({shape}), Autoregressive(64)])
'''
_UNUSUAL_WINDOWS = '''
def build() -> keras.Model:
    """A window's anomaly score is the mean squared difference between it and the model's output."""
    return keras.Sequential(
        [
            keras.Input({shape}),
            # Each reading is predicted from those before it, so the model cannot simply copy its input.
            layers.Cropping1D((0, 1)),
            layers.ZeroPadding1D((1, 0)),
            layers.Conv1D(32, 5, padding="causal", activation="relu"),
            layers.Conv1D(32, 5, padding="causal", activation="relu"),
            layers.Dense({outputs}),
        ]
    )
'''
_CONVOLVED_STEPS = 32
_LAGS = 10


def signal_model(schema: Schema, shape: tuple[int, ...]) -> str:
    """Returns the model for inputs of `shape`. It holds none of the user's text."""
    imports, length, window = "from keras import layers", shape[0], schema.window
    if window is None:
        summary, imports = "it learns what usual rows are like", f"import numpy as np\n{imports}, ops"
        is_number = [column.scaling is not None for column in schema.columns for _ in range(column.width)]
        body = _UNUSUAL_ROWS.format(shape=shape, numbers=[at for at, each in enumerate(is_number) if each])[
            1:
        ]
    elif schema.is_anomaly:
        summary, body = (
            "it learns how readings usually go on",
            _UNUSUAL_WINDOWS.format(shape=shape, outputs=shape[1]),
        )
    elif window.horizon:
        lags = sorted({round((length - 1) ** (at / (_LAGS - 1))) for at in range(_LAGS)})
        summary, imports = "a small dense network that forecasts", f"{imports}, ops"
        body = _FORECAST.format(shape=shape, length=length, lags=lags, outputs=len(window.forecast))[1:]
    else:
        step, outputs = max(length // _CONVOLVED_STEPS, 1), len(schema.label_names) or 1
        summary = "convolutions along a window of readings"
        body = _WINDOWS.format(shape=shape, step=step, width=max(2 * step, 3), outputs=outputs)
    return _HEAD.format(summary=summary, imports=imports) + body
