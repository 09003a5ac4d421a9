"""Print a class or a quantity for each window of a log, with LiteRT and NumPy but without pocketfed.

Usage: python classify.py PACKAGE LOG.csv    (or - for standard input)
"""

import sys

from windows import load, windows

schema, model = load(sys.argv[1])
for _, _, x in windows(schema, sys.argv[2]):
    if target := schema["target"]:
        print(model(x).item() * target["scale"] + target["mean"], flush=True)
    else:
        print(schema["label_names"][model(x).argmax()], flush=True)
