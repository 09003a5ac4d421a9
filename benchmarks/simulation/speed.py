"""Seconds a round in stock TFF, pfl with PyTorch, and pocketfed, on the same work and cores.

    python benchmarks/simulation/speed.py --data DIR --pfl-python PYTHON

DIR holds mnist/ and shakespeare/, and PYTHON has torch and pfl. It needs Linux, with `unshare` and `ip`.
All start from the same weights and see the same batches, and their final test losses must agree.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from isolation import enter_isolation
from work import MODELS, times_evaluation

from pocketfed.cli.progress import print_table

HERE = Path(__file__).parent
LOSS_TOLERANCE = 0.05  # Hundreds of steps amplify rounding: even pfl's two ways differ.


def run_together(command: list, environments: list[dict[str, str]]) -> float:
    """When they were started. One process runs for each environment."""
    started = time.time()
    quiet = {"TF_CPP_MIN_LOG_LEVEL": "3", "OPENBLAS_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(list(map(str, command)), env=os.environ | quiet | environment, stdout=sys.stderr)
        for environment in environments
    ]
    try:
        if any(process.wait() for process in processes):
            sys.exit(f"{command[1]} failed")
    finally:
        for process in processes:
            process.kill()
    print(f"{Path(command[1]).name} took {time.time() - started:.0f} s", file=sys.stderr)
    return started


def run_pocketfed(arguments: argparse.Namespace, cases: list[str], folder: Path) -> dict[str, float]:
    """It goes first, since it writes the work for the others into `folder`."""
    sizes = ["--data", arguments.data, "--rounds", arguments.rounds, "--scale", arguments.scale]
    return {
        "pocketfed": run_together([sys.executable, HERE / "with_pocketfed.py", folder, *cases, *sizes], [{}])
    }


def run_pfl(arguments: argparse.Namespace, cases: list[str], folder: Path) -> dict[str, float]:
    """Both ways of using the cores: a process on each, and one process with a thread on each."""
    cores = len(os.sched_getaffinity(0))
    pfl = [arguments.pfl_python, HERE / "with_pfl.py", folder]
    addresses = ",".join(f"127.0.0.1:{8000 + rank}" for rank in range(cores))
    shared = {"OMP_NUM_THREADS": "1", "PFL_WORKER_ADDRESSES": addresses, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [shared | {"PFL_WORKER_RANK": str(rank)} for rank in range(cores)]
    return {
        "pfl-processes": run_together([*pfl, "pfl-processes", *cases], ranks),
        "pfl-threads": run_together([*pfl, "pfl-threads", *cases], [{"OMP_NUM_THREADS": str(cores)}]),
    }


def run_all(arguments: argparse.Namespace, cases: list[str], folder: Path) -> dict[str, float]:
    return {
        **run_pocketfed(arguments, cases, folder),
        **run_pfl(arguments, cases, folder),
        "tff": run_together([sys.executable, HERE / "with_tff.py", folder, *cases], [{}]),
    }


def row(title: str, seconds: dict[str, float]) -> list[str]:
    faster_peer = min(value for tool, value in seconds.items() if tool != "pocketfed")
    return [
        title,
        *(f"{value:.3g}" for value in seconds.values()),
        f"{faster_peer / seconds['pocketfed']:.2f}",
    ]


def report(cases: list[str], started: dict[str, float], folder: Path) -> None:
    def figures(case: str, key: str) -> dict[str, float]:
        return {tool: json.loads((folder / f"{case}.{tool}.json").read_text())[key] for tool in started}

    start_up = {tool: ended - started[tool] for tool, ended in figures(cases[0], "first_round_ended").items()}
    print_table(
        [
            ["seconds", *started, "faster peer / pocketfed"],
            *(row(f"round, {case}", figures(case, "round")) for case in cases),
            *(
                row(f"evaluation, {case}", figures(case, "evaluation"))
                for case in filter(times_evaluation, cases)
            ),
            row(f"start to the end of round 1, {cases[0]}", start_up),
        ]
    )
    gaps = {}
    for case in cases:
        losses = figures(case, "loss")
        print(f"test loss, {case}:", ", ".join(f"{tool} {loss:.4f}" for tool, loss in losses.items()))
        gaps[case] = max(losses.values()) / min(losses.values()) - 1
    if differing := [case for case, gap in gaps.items() if not gap <= LOSS_TOLERANCE]:
        sys.exit(f"the simulators did not do the same work in {', '.join(differing)}")
    print(f"The test losses agree within {max(gaps.values()):.2%}.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--pfl-python", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--cores", type=int, help="default: all")
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds; the 2NN does four times as many")
    parser.add_argument("--scale", type=float, default=1.0, help="a share of the clients and test examples")
    arguments = parser.parse_args()
    enter_isolation()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.cores])
    cases = list(map("_".join, itertools.product(arguments.models, ("10", "50"), ("equal", "unequal"))))
    with tempfile.TemporaryDirectory() as folder:
        report(cases, run_all(arguments, cases, Path(folder)), Path(folder))


if __name__ == "__main__":
    main()
