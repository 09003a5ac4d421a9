"""A real MQTT round of the 2NN, beside the time that pfl takes to simulate the same round.

    python benchmarks/fleet/round_time.py --data DIR --pfl-python PYTHON

DIR holds mnist/, and PYTHON has torch and pfl. Ten device processes hold 600 examples each; neither side
evaluates. It needs Linux, with Mosquitto, `unshare` and `ip`.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from harness import mnist, time_fleet

sys.path.append(str(Path(__file__).parents[1] / "simulation"))
from isolation import enter_isolation
from speed import run_pfl, run_pocketfed

CASE = "2nn_10_equal"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--pfl-python", type=Path, required=True)
    parser.set_defaults(rounds=5, scale=1.0)
    arguments = parser.parse_args()
    enter_isolation()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run_pocketfed(arguments, [CASE], folder)  # It writes down the work for pfl.
        peers = {
            tool: json.loads((folder / f"{CASE}.{tool}.json").read_text())["round"]
            for tool in run_pfl(arguments, [CASE], folder)
        }
        experiment = mnist(arguments.data, data__max_clients=10, training__fraction=1.0, training__rounds=40)
        ours = time_fleet(experiment, folder).seconds
    for tool, seconds in {"pocketfed over Mosquitto": ours, **peers}.items():
        print(f"{tool:26}{seconds:.3f} s a round")
    print(f"pfl at its faster / pocketfed: {min(peers.values()) / ours:.2f}")


if __name__ == "__main__":
    main()
