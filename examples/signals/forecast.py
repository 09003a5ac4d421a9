"""Print a forecast after each reading of a log, with LiteRT and NumPy but without pocketfed.

Usage: python forecast.py PACKAGE LOG.csv    (or - for standard input)
"""

import collections
import sys
from typing import Any

import numpy as np
from windows import load, windows

schema, model = load(sys.argv[1])
horizon, scales = schema["window"]["horizon"], np.array([each["scale"] for each in schema["targets"]])
waiting: collections.deque[Any] = collections.deque()
agreement, boldness, fading = np.zeros(len(scales)), np.zeros(len(scales)), 1 - 1 / (50 * horizon)
for now, reading, x in windows(schema, sys.argv[2]):
    last, change = reading[schema["window"]["forecast"]], model(x) * scales
    # The change is damped if the model's earlier forecasts for this log have overshot.
    while waiting and waiting[0][0] < now + 0.5:
        due, start, predicted = waiting.popleft()
        if due > now - 0.5:
            agreement = fading * agreement + predicted * (last - start)
            boldness = fading * boldness + predicted**2
    waiting.append((now + horizon, last, change))
    weight = np.divide(agreement, boldness, np.ones(len(scales)), where=boldness > 0).clip(0, 1)
    print(*last + weight * change, flush=True)
