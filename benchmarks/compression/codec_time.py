"""The codec's time beside a client's local training, for the CNN with 600 examples, B=10 and one thread.

python benchmarks/compression/codec_time.py --data DIR
"""

import argparse
import dataclasses
import statistics
import sys
import tempfile
import time
from pathlib import Path

import pocketfed
from pocketfed.cli.progress import print_table
from pocketfed.core.records import with_values
from pocketfed.federated.compression.codec import decode_vector
from pocketfed.federated.compression.levels import Downlink, PublishedModel, encode_update
from pocketfed.inputs.federation import load_federation
from pocketfed.runtime.local_update import local_update
from pocketfed.runtime.plan import read_plan
from pocketfed.runtime.signatures import Runtime

sys.path.append(str(Path(__file__).parents[1] / "fleet"))
from harness import mnist

ROUNDS = 7


def timed(seconds: list[float], function, *arguments, **options):
    started = time.thread_time()
    result = function(*arguments, **options)
    seconds.append(time.thread_time() - started)
    return result


def measure(plan, federation, level: str) -> list[str]:
    settings = with_values(plan.manifest.settings, {"compression.level": level})
    manifest = dataclasses.replace(plan.manifest, settings=settings)
    spec, downlink = manifest.model, Downlink(manifest)
    runtime, weights = Runtime(plan.model_graph, spec), spec.flatten(plan.initial_weights)
    training, encoding, decoding, fetching = [], [], [], []
    downlink.publish(weights, final=False)
    for number in range(1, ROUNDS + 1):
        who, held = {"client": str(number), "round_number": number}, downlink.model
        examples = federation.client(str(number), spec)
        update = timed(
            training, local_update, runtime, held.weights, examples, settings.training, manifest.schema, **who
        )
        payload = timed(encoding, encode_update, update, manifest, cohort=10, **who)
        timed(decoding, decode_vector, payload, spec)
        downlink.publish(weights := weights + update.delta, final=False)
        timed(
            fetching,
            lambda sent, base: PublishedModel.of(decode_vector(sent, spec, base)),
            downlink.difference(held.id),
            held.weights,
        )
    train, encode, decode, fetch = (
        1000 * statistics.median(each) for each in (training, encoding, decoding, fetching)
    )
    shares = (f"{(encode + other) / train:.1%}" for other in (decode, fetch))
    return [level, *(f"{each:.1f}" for each in (train, encode, decode, fetch)), *shares]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="a folder that holds mnist/")
    experiment = mnist(parser.parse_args().data, model__name="cnn")
    with tempfile.TemporaryDirectory() as folder:
        pocketfed.export(experiment, folder)
        plan = read_plan(Path(folder))
    heading = [
        "ms, E=1",
        "train",
        "encode update",
        "decode update",
        "decode model",
        "update / train",
        "device / train",
    ]
    print_table([heading, *(measure(plan, load_federation(experiment), level) for level in ("safe", "max"))])


if __name__ == "__main__":
    main()
