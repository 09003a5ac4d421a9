"""Plans, data and processes for tests that run a fleet. None of it needs TensorFlow."""

import dataclasses
import functools
import os
import subprocess
import sys

import numpy as np

from pocketfed.commands.demo import QUICKSTART
from pocketfed.core.records import with_values
from pocketfed.inputs.datasets.mnist import load_mnist_sample
from pocketfed.inputs.local import LocalData
from pocketfed.runtime.local_update import local_update
from pocketfed.runtime.plan import read_plan, write_plan
from pocketfed.runtime.signatures import Runtime

# Another installation's Python runs the same tests on its commands, such as an earlier release's.
POCKETFED = [os.environ.get("POCKETFED_TEST_PYTHON", sys.executable), "-P", "-m", "pocketfed"]


def demo_plan(**changes):
    """The demo's 2NN with other settings. Write a key's dot as two underscores."""
    plan = read_plan(QUICKSTART / "plan")
    values = {key.replace("__", "."): value for key, value in ({"training__epochs": 1} | changes).items()}
    manifest = dataclasses.replace(plan.manifest, settings=with_values(plan.manifest.settings, values))
    return dataclasses.replace(plan, manifest=manifest)


def write_demo_plan(folder, **changes):
    write_plan(demo_plan(**changes), folder / "plan")
    return folder / "plan"


sample = functools.cache(load_mnist_sample)


def write_devices(folder, sizes):
    """An .npz of real MNIST images for each id in `sizes`."""
    files, start = {}, 0
    for at, (device, size) in enumerate(sizes.items()):
        rows = sample().examples.take(np.arange(start, start + size) % len(sample().examples))
        files[device], start = folder / f"device-{at}.npz", start + size
        np.savez(files[device], x=rows.x, y=rows.y)
    return files


class Commands:
    """Runs `pocketfed` in the background, and ends whatever is left."""

    def __init__(self, folder):
        self._folder, self._processes = folder, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.wait()

    def start(self, *arguments, **options):
        log = self._folder / f"process-{len(self._processes)}.log"
        with log.open("wb") as file:
            process = subprocess.Popen(
                [*POCKETFED, *map(str, arguments)], stdout=file, stderr=file, **options
            )
        process.log = log.read_text
        self._processes.append(process)
        return process

    def device(self, device, data, *arguments):
        state = self._folder / f"state-{data.stem}"
        return self.start("device", "--id", device, "--data", data, "--state", state, *arguments)


def run_command(*arguments, status=0):
    result = subprocess.run([*POCKETFED, *map(str, arguments)], capture_output=True, text=True, timeout=300)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


def finishes(process, status=0, seconds=120):
    assert process.wait(seconds) == status, process.log()
    assert "Traceback" not in process.log()
    return process.log()


def rounds_in(run):
    metrics = run / "metrics.jsonl"
    return metrics.read_bytes().count(b"\n") if metrics.exists() else 0


def relative_error(found, expected):
    return np.linalg.norm(np.subtract(found, expected, dtype=np.float64)) / np.linalg.norm(expected)


def recompute(plan, files, cohorts):
    """Plain FedAvg from each round's list of devices, with none of the coordinator's code."""

    manifest = plan.manifest
    runtime, weights = Runtime(plan.model_graph, manifest.model), manifest.model.flatten(plan.initial_weights)
    data = {name: LocalData(path).load(manifest.schema, manifest.model).train for name, path in files.items()}
    training, schema = manifest.settings.training, manifest.schema
    for number, cohort in enumerate(cohorts, 1):
        updates = [
            local_update(
                runtime, weights, data[name], training, schema, client=name, round_number=number
            ).delta
            for name in cohort
        ]
        mean = np.average(np.float64(updates), axis=0, weights=[len(data[name]) for name in cohort])
        weights = weights + mean.astype(np.float32)
        yield weights
