"""Accuracy on spoken digits: unedited `init`, `export`, a device for each speaker on Mosquitto, `predict`.

Usage: python -m benchmarks.spoken_digits RECORDINGS.tar.gz

The archive holds the Free Spoken Digit Dataset's DIGIT_SPEAKER_TAKE.wav files. Takes 0 to 4
are left out of the sample and of every device.
"""

import argparse
import csv
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support.brokers import Mosquitto
from tests.support.fleets import POCKETFED, Commands

TEST_TAKES = 5
EXAMPLE = Path(__file__).parents[1] / "examples" / "sound" / "classify.py"


def output(*line: object) -> str:
    return subprocess.run(list(map(str, line)), stdout=subprocess.PIPE, text=True, check=True).stdout


def unpack(archive: Path, folder: Path) -> None:
    with tarfile.open(archive) as recordings:
        for member in recordings:
            if (name := Path(member.name).name).endswith(".wav") and (file := recordings.extractfile(member)):
                _, speaker, take = name.removesuffix(".wav").split("_")
                place = folder / "test" if int(take) < TEST_TAKES else folder / "speakers" / speaker
                place.mkdir(parents=True, exist_ok=True)
                (place / name).write_bytes(file.read())


def measure(folder: Path) -> None:
    speakers = sorted((folder / "speakers").iterdir())
    print(
        output(*POCKETFED, "init", folder, "--data", folder / "speakers", "--label-from", "file"), flush=True
    )
    output(*POCKETFED, "export", folder / "experiment.toml", "--out", folder / "plan")
    with Mosquitto.open_to_all(folder) as broker, Commands(folder) as commands:
        devices = [
            commands.device(each.name, each, "--broker", broker.url, "--threads", 1) for each in speakers
        ]
        options = "--broker", broker.url, "--out", folder / "run", "--min-devices", len(speakers)
        output(*POCKETFED, "serve", folder / "plan", *options)
        for device in devices:
            device.wait(60)
    state = folder / f"state-{speakers[0].name}"
    rows = list(csv.DictReader(output(*POCKETFED, "predict", state, "--data", folder / "test").splitlines()))
    right = sum(Path(row["file"]).name.split("_")[0] == row["prediction"] for row in rows)
    print(f"{right} of {len(rows)} takes that were left out: {right / len(rows):.1%}", flush=True)
    output(*POCKETFED, "package", folder / "run", "--out", folder / "package")
    answers = output(sys.executable, EXAMPLE, folder / "package", *(row["file"] for row in rows)).split()
    same = sum(answer == row["prediction"] for answer, row in zip(answers, rows, strict=True))
    print(f"The packaged model, through the example program, gives the same answer for {same}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    with tempfile.TemporaryDirectory() as folder:
        unpack(parser.parse_args().archive, Path(folder))
        measure(Path(folder))


if __name__ == "__main__":
    main()
