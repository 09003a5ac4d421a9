"""Peak memory of `pocketfed simulate` on 10,000 MNIST clients, as the cohort grows.

python benchmarks/simulation/memory.py --data DIR
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import pocketfed
from pocketfed.cli.progress import print_table

CLIENTS, ROUNDS = 10_000, 3


def measure(data: Path, cohort: int, folder: Path) -> list[str]:
    settings = {"data.dir": data.resolve() / "mnist", "data.clients": CLIENTS, "training.rounds": ROUNDS}
    settings["training.fraction"] = cohort / CLIENTS
    (folder / "experiment.toml").write_text('model.name = "2nn"\ndata.name = "mnist"\n')
    command = [sys.executable, "-m", "pocketfed", "simulate", str(folder), "--out", str(folder / "run")]
    command += [f"--set={key}={value}" for key, value in settings.items()]
    _, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.executable, command), 0)
    if status:
        sys.exit("the simulation failed")
    last = pocketfed.Run(folder / "run").metrics()[-1]
    return [f"{last.clients:,}", f"{usage.ru_maxrss / 1024:,.0f}", f"{last.seconds:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="a folder that holds mnist/")
    parser.add_argument("--cohorts", type=int, nargs="+", default=[10, 100, 1000, 10_000])
    arguments = parser.parse_args()
    rows = [["clients a round", "peak MiB", "seconds a round"]]
    for cohort in arguments.cohorts:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(arguments.data, cohort, Path(folder)))
    print_table(rows)


if __name__ == "__main__":
    main()
