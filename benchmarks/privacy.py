"""Accuracy against epsilon: the 2NN on MNIST, 1,000 clients sampled at 0.1, 100 rounds, delta 1e-5.

    python benchmarks/privacy.py --data DIR

Every other setting is the default. The noise is secret, so no two runs give the same figures.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import pocketfed
from pocketfed.cli.progress import showing_notices

sys.path.append(str(Path(__file__).parent / "fleet"))
from harness import mnist

CASES = [*({"privacy.epsilon": epsilon} for epsilon in (8, 8, 8, 4, 2, 1, 0.5, 0.2, 0.1)), {}]
CASES.append({"privacy.epsilon": 8, "privacy.secure_aggregation": True})

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="a folder that holds mnist/")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    experiment = mnist(arguments.data, data__clients=1000, training__evaluate_every=100)
    for changes in CASES:
        with tempfile.TemporaryDirectory() as folder, showing_notices():
            last = pocketfed.simulate(
                experiment.changed(changes), folder, threads=arguments.threads
            ).metrics()[-1]
        print(f"{changes or 'no privacy'}: {last.test_accuracy:.2%}", flush=True)
