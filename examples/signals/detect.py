"""Print a verdict and an anomaly score for each row or window, with LiteRT and NumPy but without pocketfed.

Usage: python detect.py PACKAGE LOG.csv    (or - for standard input)
"""

import runpy
import sys
from pathlib import Path

import numpy as np
from windows import load, rows, windows

schema, model = load(sys.argv[1])
if "window" in schema:
    examples = (x for _, _, x in windows(schema, sys.argv[2]))
else:
    encode = runpy.run_path(str(Path(__file__).parents[1] / "activity" / "classify.py"))["encode"]
    examples = (np.array(encode(row, schema)) for row in rows(sys.argv[2]))
for x in examples:
    score = np.mean((model(x) - x) ** 2)
    verdict = (
        "unknown" if "threshold" not in schema else "anomaly" if score > schema["threshold"] else "normal"
    )
    print(verdict, score, flush=True)
