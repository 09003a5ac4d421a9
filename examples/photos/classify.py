"""Use a packaged model on colour photos, with LiteRT, NumPy and Pillow but without pocketfed.

Usage: python classify.py PACKAGE PHOTO...
"""

import json
import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from PIL import Image, ImageOps


def main(package: str, *photos: str) -> None:
    schema = json.loads(Path(package, "schema.json").read_bytes())
    model = Interpreter(str(Path(package, "model.tflite"))).get_signature_runner()
    side = schema["image_shape"][0]
    for photo in photos:
        with Image.open(photo) as file:
            file.draft(None, (2 * side, 2 * side))
            upright = ImageOps.exif_transpose(file).convert("RGB")
        pixels = np.asarray(ImageOps.fit(upright, (side, side), Image.Resampling.BILINEAR), np.float32)
        chances = model(x=pixels[np.newaxis] / 255)["predictions"][0]
        print(f"{schema['label_names'][chances.argmax()]} {chances.max():.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
