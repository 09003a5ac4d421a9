"""Gated residual networks with variable selection, for the columns of a table."""

import keras
from keras import layers, ops


class GatedResidualNetwork(layers.Layer):
    def __init__(self, units, dropout_rate):
        super().__init__()
        self.units = units
        self.hidden = layers.Dense(units, activation="elu")
        self.linear = layers.Dense(units)
        self.dropout = layers.Dropout(dropout_rate)
        self.value = layers.Dense(units)
        self.gate = layers.Dense(units, activation="sigmoid")
        self.layer_norm = layers.LayerNormalization()
        self.project = layers.Dense(units)

    def call(self, inputs):
        x = self.dropout(self.linear(self.hidden(inputs)))
        if inputs.shape[-1] != self.units:
            inputs = self.project(inputs)
        return self.layer_norm(inputs + self.value(x) * self.gate(x))


class VariableSelection(layers.Layer):
    def __init__(self, num_features, units, dropout_rate):
        super().__init__()
        self.grns = [GatedResidualNetwork(units, dropout_rate) for _ in range(num_features)]
        self.grn_concat = GatedResidualNetwork(units, dropout_rate)
        self.softmax = layers.Dense(units=num_features, activation="softmax")

    def call(self, inputs):
        weights = ops.expand_dims(self.softmax(self.grn_concat(layers.concatenate(inputs))), axis=-1)
        x = ops.stack([grn(feature) for grn, feature in zip(self.grns, inputs, strict=True)], axis=1)
        return ops.squeeze(ops.matmul(ops.transpose(weights, axes=[0, 2, 1]), x), axis=1)


def build(num_features=5, encoding_size=8):
    inputs = keras.Input(shape=(num_features,))
    encoded = [layers.Dense(encoding_size)(column) for column in ops.split(inputs, num_features, axis=-1)]
    features = VariableSelection(num_features, encoding_size, dropout_rate=0.1)(encoded)
    return keras.Model(inputs=inputs, outputs=layers.Dense(units=1, activation="sigmoid")(features))
