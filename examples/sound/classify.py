"""Use a packaged model on WAV files, with LiteRT and NumPy but without pocketfed.

Usage: python classify.py PACKAGE FILE.wav ...

Record with 16 bits, one channel and the model's rate, as in: arecord -f S16_LE -c 1 -r 8000 -d 1 FILE.wav
"""

import json
import sys
import wave
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter


def main(package: str, *recordings: str) -> None:
    schema = json.loads(Path(package, "schema.json").read_bytes())
    model = Interpreter(str(Path(package, "model.tflite"))).get_signature_runner()
    rate, (length,) = schema["sample_rate"], schema["input_shape"]
    for path in recordings:
        with wave.open(path) as file:
            if (file.getsampwidth(), file.getnchannels(), file.getframerate()) != (2, 1, rate):
                sys.exit(f"{path}: record with 16 bits and one channel, at {rate} Hz")
            samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15
        # Pad a short recording with silence, and keep the loudest stretch of a long one.
        samples = np.pad(samples, (0, max(length - len(samples), 0)))
        energy = np.concatenate([[0], np.cumsum(samples**2)])
        start = np.argmax(energy[length:] - energy[:-length])
        outputs = model(x=samples[None, start : start + length].astype(np.float32))["predictions"]
        print(schema["label_names"][outputs.argmax()])


if __name__ == "__main__":
    main(*sys.argv[1:])
