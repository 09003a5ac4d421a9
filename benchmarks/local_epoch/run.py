"""Times one local epoch in pocketfed, in TensorFlow Lite's Flex training recipe and in PyTorch.

    python benchmarks/local_epoch/run.py --data DIR --pytorch PYTHON_WITH_TORCH --flex PYTHON_WITH_TF_2_14

Each has a process and one thread. They start from the same weights, see the same batches and take turns.
"""

import argparse
import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"), "1")
PEERS = ("flex", "pytorch")

Report = dict[str, float]


def race(pythons: dict[str, str], arguments: list[str], repeats: int) -> dict[str, list[Report]]:
    """Each contender's reports, without the first, which warms it up."""
    reports: dict[str, list[Report]] = {name: [] for name in pythons}
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        workers = {
            name: stack.enter_context(
                subprocess.Popen([python, Path(__file__).with_name(f"with_{name}.py"), *arguments], **pipes)
            )
            for name, python in pythons.items()
        }
        for _ in range(1 + repeats):
            for name, worker in workers.items():
                print(file=worker.stdin)
                reports[name].append(json.loads(worker.stdout.readline()))
    losses = {name: each[-1]["loss"] for name, each in reports.items()}
    if not math.isclose(min(losses.values()), max(losses.values()), rel_tol=5e-3):
        sys.exit(f"the contenders did not do the same work: their losses are {losses}")
    return {name: each[1:] for name, each in reports.items()}


def cells(reports: dict[str, list[Report]], clock: str) -> list[str]:
    times = {name: statistics.median(report[clock] for report in each) for name, each in reports.items()}
    ours = times["pocketfed"]
    return [
        f"{ours * 1e3:,.1f}",
        *(f"{times[name] * 1e3:,.1f} ({times[name] / ours:.2f}x)" if name in times else "" for name in PEERS),
        *(
            f"{reports[name][-1]['megabytes']:.0f}" if name in reports else ""
            for name in ("pocketfed", *PEERS)
        ),
    ]


def main() -> None:
    os.environ.update(ONE_THREAD, TF_CPP_MIN_LOG_LEVEL="3")
    import cases  # After the settings above, which TensorFlow reads as it loads.

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="holds mnist/, cifar*/ and shakespeare/")
    parser.add_argument("--pytorch", default=sys.executable, help="a Python that has PyTorch")
    parser.add_argument("--flex", required=True, help="a Python whose TensorFlow has Flex, such as 2.14")
    parser.add_argument("--models", nargs="+", choices=cases.MODELS, default=list(cases.MODELS))
    parser.add_argument("--batches", nargs="+", choices=("10", "50", "full"), default=["10", "50", "full"])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--clock", choices=("wall", "cpu"), default="wall", help="cpu suits a busy machine")
    options = parser.parse_args()

    columns = [f"{name}, {unit}" for unit in ("ms", "MB") for name in ("pocketfed", "Flex", "PyTorch")]
    print("|", " | ".join(["Model", "B", *columns, "Compile, s"]), "|")
    print("|---" * 9 + "|")
    for name in options.models:
        examples = cases.client_data(name, options.data)
        for batch in options.batches:
            if (name, batch) == ("resnet-8", "full"):  # Batch normalisation cannot take a batch in parts.
                continue
            with tempfile.TemporaryDirectory() as folder:
                size = batch if batch == "full" else int(batch)
                model, seconds = cases.write_case(name, size, examples, Path(folder))
                pythons = {"pocketfed": sys.executable}
                if size != "full":
                    Path(folder, "flex.tflite").write_bytes(cases.flex_model(model, size, examples))
                    pythons |= {"flex": options.flex, "pytorch": options.pytorch}
                reports = race(pythons, [folder, batch, name], options.repeats)
            print(
                "|",
                " | ".join([name, batch, *cells(reports, options.clock), f"{seconds:.1f}"]),
                "|",
                flush=True,
            )


if __name__ == "__main__":
    main()
