"""An LSTM that forecasts the next reading of a sensor."""

import keras


def build(past=16, features=2):
    inputs = keras.layers.Input(shape=(past, features))
    lstm_out = keras.layers.LSTM(16)(inputs)
    outputs = keras.layers.Dense(1)(lstm_out)
    return keras.Model(inputs=inputs, outputs=outputs)
