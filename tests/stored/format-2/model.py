import keras


def build():
    return keras.Sequential([keras.Input((7,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(2)])
