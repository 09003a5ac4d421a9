"""The audio format: WAV files, each one example, labelled by its own name or its folder's."""

import dataclasses
import math
import os
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pocketfed.core.arrays import Array, Examples
from pocketfed.core.data_settings import DataSettings
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.settings import Task
from pocketfed.inputs.formats.arrays import load_files
from pocketfed.inputs.formats.base import Format, Source, UnlabelledBlock, require_rows
from pocketfed.inputs.formats.labels import class_names
from pocketfed.inputs.parsing.categories import category_code, positions
from pocketfed.inputs.parsing.file_names import named_label
from pocketfed.inputs.parsing.files import Omissions, OnFault, has_suffix
from pocketfed.inputs.parsing.wav import fitted, read_header, read_wav, resampled
from pocketfed.runtime.schema import Schema

_FULL_SCALE = 2**15  # Recordings are stored as 16-bit samples.
_HIGHEST_USUAL_RATE = 16_000
_USUAL_TENTHS = (2, 100)  # Of a second.
_WHOLE_SHARE = 0.95
# These cannot be decoded without a compiled library, but they must be refused, not passed over.
_COMPRESSED = (".mp3", ".flac", ".ogg", ".opus", ".m4a", ".aac", ".aif", ".aiff", ".amr", ".3gp", ".wma")


class AudioFormat(Format):
    suffixes = (".wav", ".wave", *_COMPRESSED)
    expected = "WAV files, or an .npz file"
    settings = ("sample_rate", "duration", "classes")
    file_settings = ("label_from", "name_pattern")
    keeps_copies_together = True

    def load(self, files: Sequence[Path], root: Path, data: DataSettings, task: Task | None) -> Source:
        if task == "regression":
            raise PocketfedError("the labels of sound are classes; for quantities, use an .npz file")
        headers = list(map(read_header, files))
        rate = data.sample_rate or min(statistics.mode(each.rate for each in headers), _HIGHEST_USUAL_RATE)
        seconds = np.quantile([each.frames / each.rate for each in headers], _WHOLE_SHARE)
        duration = data.duration or float(np.clip(math.ceil(10 * seconds), *_USUAL_TENTHS)) / 10
        schema = Schema(kind="audio", sample_rate=rate, samples=round(rate * duration))
        schema = schema.opened_with(data.file_options)
        with explained(root):
            names = class_names(list(dict.fromkeys(_label(file, schema) for file in files)), data)
        return load_files(
            self, dataclasses.replace(schema, label_names=names), dict.fromkeys(files, root), root
        )

    def files(self, path: Path, on_fault: OnFault | None = None) -> list[Path]:
        return (
            [path] if path.is_file() and has_suffix(path, *self.suffixes) else super().files(path, on_fault)
        )

    def read(self, file: Path, root: Path, schema: Schema, omissions: Omissions | None) -> Iterator[Examples]:
        name = _label(file, schema)
        label = positions(np.array([category_code(name)]), schema.label_names)
        if label[0] < 0:
            classes = f"{list(schema.label_names)!r:.200}"
            raise PocketfedError(f"{file}: {name!r:.60} is not among the classes {classes}")
        yield Examples(read_clip(file, schema)[np.newaxis], label)

    def read_unlabelled(self, file: Path, schema: Schema) -> Iterator[UnlabelledBlock]:
        yield UnlabelledBlock(file, [0], read_clip(file, schema)[np.newaxis])

    def from_python(self, items: Sequence[Any], schema: Schema) -> Array | None:
        if all(isinstance(item, str | os.PathLike) for item in items):
            return None
        clips = [np.asarray(item) for item in items]
        if any(clip.ndim != 1 or clip.dtype.kind not in "if" for clip in clips):
            raise PocketfedError(
                f"this model takes a list of recordings, each one channel at {schema.sample_rate:,} Hz"
            )
        return np.concatenate([self.features(fitted(clip, _form(schema)[1])[None], schema) for clip in clips])

    def features(self, x: Array, schema: Schema) -> Array:
        if x.dtype == np.int16:
            scaled: Array = np.divide(x, _FULL_SCALE, dtype=np.float32)
            return scaled
        require_rows(np.abs(x) <= 1, x, "x", "between -1 and 1 (or store samples as int16)")
        return x

    def suggest(self, data: DataSettings, source: Source) -> DataSettings:
        rate, samples = _form(source.schema)
        return dataclasses.replace(data, sample_rate=rate, duration=samples / rate)

    def describe(self, source: Source) -> Iterator[str]:
        rate, samples = _form(source.schema)
        yield (
            f"Inputs: {samples / rate:g} s of sound at {rate:,} Hz. A shorter recording is padded, "
            "and of a longer one only the loudest stretch is used."
        )


def read_clip(path: Path, schema: Schema) -> Array:
    """Reads a recording as one channel of 16-bit samples, at the schema's rate and length."""
    (samples, rate), (new_rate, length) = read_wav(path), _form(schema)
    samples = fitted(samples, min(len(samples), math.ceil(length * rate / new_rate)))
    clip = fitted(resampled(samples, rate, new_rate)[:length], length)
    stored: Array = np.rint(clip * _FULL_SCALE).clip(-_FULL_SCALE, _FULL_SCALE - 1).astype(np.int16)
    return stored


def _form(schema: Schema) -> tuple[int, int]:
    assert schema.sample_rate is not None and schema.samples is not None
    return schema.sample_rate, schema.samples


def _label(file: Path, schema: Schema) -> str:
    with explained(file):
        return named_label(file, schema.file_options)
