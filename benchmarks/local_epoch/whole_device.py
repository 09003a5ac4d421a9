"""Times `pocketfed export`, and takes the peak memory of a whole `pocketfed device` over two rounds.

    python -m benchmarks.local_epoch.whole_device --data DIR

It needs Mosquitto.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.support.brokers import Mosquitto

HERE = Path(__file__).parent
POCKETFED = Path(sys.executable).with_name("pocketfed")
DEVICE = "import timing; from pocketfed.cli.main import main; main(); print(timing.peak_megabytes())"
EXPERIMENT = """
model.name = "{name}"
data = {{ path = "data.npz", test_path = "data.npz", clients = 1, holdout = 0.1 }}
training = {{ rounds = 2, learning_rate = 0.01, batch_size = {batch} }}
"""


def measure(work: Path) -> tuple[float, float]:
    start = time.perf_counter()
    subprocess.run([POCKETFED, "export", work, "--out", work / "plan"], check=True, stdout=sys.stderr)
    seconds = time.perf_counter() - start
    with Mosquitto.open_to_all(work) as broker:
        serve = [POCKETFED, "serve", work / "plan", "--broker", broker.url, "--out", work / "run"]
        device = [
            "device",
            "--id",
            "one",
            "--broker",
            broker.url,
            "--data",
            work / "data.npz",
            "--state",
            work / "state",
        ]
        with subprocess.Popen(serve, stdout=sys.stderr) as coordinator:
            try:
                output = subprocess.check_output(
                    [sys.executable, "-c", DEVICE, *device], cwd=HERE, timeout=600
                )
                if coordinator.wait(60):
                    sys.exit("the run failed")
            finally:
                coordinator.kill()
    return seconds, float(output.split()[-1])


def main() -> None:
    sys.path.append(str(HERE))
    import cases

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="holds mnist/, cifar*/ and shakespeare/")
    parser.add_argument("--models", nargs="+", choices=cases.NAMED_MODELS, default=list(cases.NAMED_MODELS))
    parser.add_argument("--batches", nargs="+", choices=("10", "50", "full"), default=["10", "50", "full"])
    options = parser.parse_args()
    print("| Model | B | Export, s | Device, MB |\n|---|---|---|---|")
    for name in options.models:
        examples = cases.client_data(name, options.data)
        for batch in options.batches:
            with tempfile.TemporaryDirectory() as folder:
                np.savez(Path(folder, "data.npz"), x=examples.x, y=examples.y)
                settings = EXPERIMENT.format(name=name, batch='"full"' if batch == "full" else batch)
                Path(folder, "experiment.toml").write_text(settings)
                seconds, megabytes = measure(Path(folder))
            print(f"| {name} | {batch} | {seconds:.0f} | {megabytes:.0f} |", flush=True)


if __name__ == "__main__":
    main()
