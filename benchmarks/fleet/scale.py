"""The coordinator's time and memory with 1,000 devices connected to Mosquitto, as the cohort grows.

python benchmarks/fleet/scale.py --data DIR
"""

import argparse
import tempfile
from pathlib import Path

from harness import mnist, time_fleet

DEVICES = 1000


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="a folder that holds mnist/")
    parser.add_argument("--cohorts", type=int, nargs="+", default=[10, 100, 300])
    arguments = parser.parse_args()
    print("cohort  s a round  ms a device  coordinator: ms a device  peak MB")
    for cohort in arguments.cohorts:
        rounds = 3 + max(4, 600 // cohort)
        experiment = mnist(
            arguments.data,
            data__clients=DEVICES,
            training__fraction=cohort / DEVICES,
            training__rounds=rounds,
        )
        with tempfile.TemporaryDirectory() as folder:
            timed = time_fleet(experiment, Path(folder), hosts=2)
            assert {metrics.clients for metrics in timed.run.metrics()} == {cohort}
        each, coordinator = 1000 * timed.seconds / cohort, 1000 * timed.coordinator_seconds / cohort
        print(
            f"{cohort:6}{timed.seconds:11.3f}{each:13.1f}{coordinator:26.1f}{timed.coordinator_megabytes:9.0f}"
        )


if __name__ == "__main__":
    main()
