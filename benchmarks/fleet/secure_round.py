"""A round of the 2NN with 30 device processes on Mosquitto, with and without secure aggregation.

python benchmarks/fleet/secure_round.py --data DIR
"""

import argparse
import tempfile
from pathlib import Path

from harness import mnist, time_fleet

DEVICES = 30


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="a folder that holds mnist/")
    experiment = mnist(
        parser.parse_args().data, data__max_clients=DEVICES, training__fraction=1.0, training__rounds=15
    )
    seconds = {}
    for kind in "plain", "secure":
        with tempfile.TemporaryDirectory() as folder:
            timed = time_fleet(
                experiment.changed({"privacy.secure_aggregation": kind == "secure"}), Path(folder)
            )
            middle = timed.run.metrics()[5]
            excess = middle.bytes_up / (middle.clients * 4 * timed.run.manifest().model.size) - 1
        seconds[kind] = timed.seconds
        print(f"{kind:7}{timed.seconds:.3f} s a round of {middle.clients}; upload {excess:.2%} over float32")
    print(f"secure / plain: {seconds['secure'] / seconds['plain']:.2f}")


if __name__ == "__main__":
    main()
