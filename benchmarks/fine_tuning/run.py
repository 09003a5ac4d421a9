"""Fine-tunes on ten real devices from an unedited `init`: accuracy, time and memory, beside their references.

    python -m benchmarks.fine_tuning.run --data DIR --torch-python PYTHON [--backbone resnet]

DIR holds CIFAR-10's binary batches, and PYTHON has torch and timm. It needs Linux, Mosquitto and
scikit-learn, and downloads the backbone. Times are processor times, so other work hardly disturbs them.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.linear_model import LogisticRegression

import pocketfed
from pocketfed.inputs.local import read_test
from pocketfed.runtime.features import FeatureCache, signature_inputs
from pocketfed.runtime.litert import load_interpreter
from pocketfed.runtime.plan import read_plan
from tests.support.brokers import Mosquitto
from tests.support.fleets import POCKETFED, Commands

DEVICES, PHOTOS, TEST_PHOTOS = 10, 100, 2000


def write_photos(data: Path, work: Path) -> list[Path]:
    def write(folder: Path, records: np.ndarray) -> None:
        for number, record in enumerate(records):
            (folder / f"class-{record[0]}").mkdir(parents=True, exist_ok=True)
            photo = Image.fromarray(record[1:].reshape(3, 32, 32).transpose(1, 2, 0))
            photo.save(folder / f"class-{record[0]}" / f"{number}.png")

    train, test = (
        np.fromfile(data / name, np.uint8).reshape(-1, 3073)
        for name in ("data_batch_1.bin", "test_batch.bin")
    )
    write(work / "test", test[:TEST_PHOTOS])
    folders = [work / "photos" / f"device-{number}" for number in range(DEVICES)]
    for number, folder in enumerate(folders):
        write(folder, train[number * PHOTOS : (number + 1) * PHOTOS])
    return folders


def processor_seconds(pid: int) -> float:
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / 100


def peak_megabytes(pid: int) -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1.024e-3


def run_fleet(work: Path, folders: list[Path], rounds: int) -> dict[str, float]:
    """Samples the processes after the first round and shortly before the last, when all are still there."""
    with Mosquitto.open_to_all(work) as broker, Commands(work) as commands:
        devices = [commands.device(each.name, each, "--broker", broker.url).pid for each in folders]
        line = [*POCKETFED, "serve", work / "plan", "--broker", broker.url, "--out", work / "run"]
        line += ["--test-data", work / "test", "--no-page"]
        with subprocess.Popen(line, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as serve:
            samples, last = {}, rounds - 2
            try:
                for text in serve.stderr:
                    if (found := re.match(r"round (\d+): (?!rej)", text)) and int(found[1]) in (1, last):
                        samples[int(found[1])] = np.array([*map(processor_seconds, [*devices, serve.pid])])
                        peak = max(map(peak_megabytes, devices))
                if serve.wait():
                    sys.exit(f"the coordinator failed: {text}")
            finally:
                serve.kill()
    later = (samples[last] - samples[1]) / (last - 1)
    return {"first": samples[1][:-1].mean(), "device": later[:-1].mean(), "all": later.sum(), "peak": peak}


def central_accuracy(work: Path, folders: list[Path]) -> float:
    """Logistic regression on the plan's own features, at whichever penalty does best on the test set."""
    plan = read_plan(work / "plan")
    interpreter, manifest = load_interpreter(plan.model_graph), plan.manifest
    sets = [read_test(folder, manifest.schema, manifest.model) for folder in (*folders, work / "test")]
    *train, test = (signature_inputs(each.x, interpreter, FeatureCache())[:] for each in sets)
    np.savez(work / "device.npz", x=sets[0].x, y=sets[0].y, features=train[0])
    x, y = np.concatenate(train), np.concatenate([each.y for each in sets[:-1]])
    models = (LogisticRegression(C=c, max_iter=1000).fit(x, y) for c in (0.001, 0.003, 0.01, 0.03, 0.1, 1))
    return max(model.score(test, sets[-1].y) for model in models)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--torch-python", type=Path, required=True)
    parser.add_argument("--backbone", choices=("mobilenet", "resnet"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        folders = write_photos(options.data, work)
        starter = pocketfed.init(
            work, data=work / "photos", per_client=True, test_data=work / "test", backbone=options.backbone
        )
        subprocess.run([*POCKETFED, "export", work, "--out", work / "plan"], check=True, stdout=sys.stderr)
        training = pocketfed.read_experiment(work).settings.training
        ours = run_fleet(work, folders, training.rounds)
        accuracy = pocketfed.Run(work / "run").metrics()[-1].test_accuracy
        central = central_accuracy(work, folders)
        model = re.search(r'hf://timm/([^"]+)', starter.model.read_text())[1]
        line = [options.torch_python, Path(__file__).with_name("with_pytorch.py"), model, work / "device.npz"]
        torch = json.loads(subprocess.check_output([*line, str(training.epochs), str(training.batch_size)]))
        size = (work / "plan" / "model.tflite").stat().st_size
    print(
        f"{model}: {training.rounds} rounds of {training.epochs} epochs; model.tflite has {size / 1e6:.1f} MB"
    )
    print(f"Largest difference from timm's features: {torch['difference']:.1e}")
    print(f"Accuracy after the last round: {accuracy:.2%}; central logistic regression: {central:.2%}")
    print(
        f"A device, from its start to the end of round 1: {ours['first']:.2f} s; peak {ours['peak']:.0f} MB"
    )
    for what, seconds, theirs in (
        ("A device's later round", ours["device"], torch["round"]),
        ("That of all devices and the coordinator", ours["all"], DEVICES * torch["round"]),
    ):
        print(
            f"{what}: {seconds * 1000:.1f} ms; PyTorch {theirs * 1000:.0f} ms; {theirs / seconds:.0f} times"
        )


if __name__ == "__main__":
    main()
