"""TensorFlow Lite's official on-device training recipe: variables, signatures and Flex ops."""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from timing import serve

folder, batch = Path(sys.argv[1]), int(sys.argv[2])
interpreter = tf.lite.Interpreter(str(folder / "flex.tflite"), num_threads=1)
interpreter.allocate_tensors()
train, save, restore = map(interpreter.get_signature_runner, ("train", "save", "restore"))
weights, data = dict(np.load(folder / "weights.npz")), dict(np.load(folder / "data.npz"))


def epoch() -> float:
    restore(**weights)
    losses = [
        train(x=data["x"][rows], y=data["y"][rows])["loss"] for rows in data["order"].reshape(-1, batch)
    ]
    save(unused=np.zeros(1, np.float32))
    return float(np.mean(losses))


serve(epoch)
