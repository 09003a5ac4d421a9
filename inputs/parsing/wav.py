"""Reads WAV files with NumPy alone, and brings a recording to another rate and length."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.core.errors import PocketfedError, explained

MAX_BYTES = 2**28
RATES = range(1000, 768_001)

_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_WIDTHS = {_PCM: (1, 2, 3, 4), _FLOAT: (4, 8)}
_CODECS = {2: "ADPCM", 6: "A-law", 7: "mu-law", 0x11: "ADPCM", 0x31: "GSM", 0x55: "MP3"}
_UNKNOWN_SIZE = 0x7FFF0000  # A recorder that writes to a pipe puts this much, or more, in the header.
_MOST_CHUNKS = 100
_LOUDEST_FLOAT = 16
_PASSBAND = 0.9
_REMEDY = "convert it with: ffmpeg -i FILE out.wav"


@dataclass(frozen=True)
class WavHeader:
    rate: int
    channels: int
    width: int  # Of one channel's sample, in bytes.
    is_float: bool
    frames: int


def read_header(path: Path) -> WavHeader:
    with explained(path), path.open("rb") as file:
        return _header(file, path)


def read_wav(path: Path) -> tuple[Array, int]:
    """Returns the mean of the channels, from -1 to 1, and the sample rate."""
    with explained(path, ValueError), path.open("rb") as file:
        header = _header(file, path)
        data = np.frombuffer(file.read(header.frames * header.channels * header.width), np.uint8)
        if header.is_float:
            samples, zero, full = data.view(f"<f{header.width}"), 0, 1
            if not (np.abs(samples) <= _LOUDEST_FLOAT).all():
                raise PocketfedError("has samples that are not numbers from -1 to 1")
        elif header.width == 1:
            samples, zero, full = data, 128, 128
        elif header.width == 3:
            samples, zero, full = np.pad(data.reshape(-1, 3), ((0, 0), (1, 0))).view("<i4"), 0, 2**31
        else:
            samples, zero, full = data.view(f"<i{header.width}"), 0, 2 ** (8 * header.width - 1)
        mixed = samples.reshape(header.frames, header.channels).mean(axis=1, dtype=np.float32)
    return (mixed - zero) / np.float32(full), header.rate


def _header(file: BinaryIO, path: Path) -> WavHeader:
    """Leaves the file at its first sample."""
    start, form = file.read(12), b""
    if start[:4] != b"RIFF" or start[8:] != b"WAVE":
        suffix = path.suffix[1:].upper()
        kind = (
            "damaged, or not a WAV file" if suffix in ("WAV", "WAVE") else f"{suffix}, and only WAV is read"
        )
        raise PocketfedError(f"is {kind}; {_REMEDY}")
    for _ in range(_MOST_CHUNKS):
        if len(chunk := file.read(8)) < 8:
            break
        name, size = struct.unpack("<4sI", chunk)
        position = file.tell()
        if name == b"data" and len(form) >= 16:
            return _checked(form, size, path.stat().st_size - position)
        if name == b"fmt ":
            form = file.read(min(size, 40))
        file.seek(position + size + size % 2)
    raise PocketfedError("is damaged: its header is not followed by sound")


def _checked(form: bytes, size: int, present: int) -> WavHeader:
    codec, channels, rate, _, frame_size, bits = struct.unpack_from("<HHIIHH", form)
    if codec == _EXTENSIBLE and len(form) >= 26:
        (codec,) = struct.unpack_from("<H", form, 24)
    if codec not in _WIDTHS:
        raise PocketfedError(f"holds compressed sound ({_CODECS.get(codec, f'codec {codec}')}); {_REMEDY}")
    width = frame_size // max(channels, 1)
    if width not in _WIDTHS[codec] or width * channels != frame_size or bits > 8 * width or rate not in RATES:
        raise PocketfedError(
            f"is damaged: its header gives {channels} channels of {bits} bits at {rate:,} Hz"
        )
    if present < size < _UNKNOWN_SIZE:
        raise PocketfedError(f"is cut short: it has {present:,} of its {size:,} bytes of sound")
    if not frame_size <= (size := min(size, present)) <= MAX_BYTES:
        raise PocketfedError(
            "holds no sound" if size < frame_size else f"is over {MAX_BYTES >> 20} MB; cut it into clips"
        )
    return WavHeader(rate, channels, width, codec == _FLOAT, size // frame_size)


def fitted(samples: Array, length: int) -> Array:
    """Pads a short recording with silence, and keeps the loudest stretch of a long one."""
    if len(samples) <= length:
        return np.pad(samples, (0, length - len(samples)))
    energy = np.concatenate([[0], np.cumsum(np.square(samples, dtype=np.float64))])
    start = int(np.argmax(energy[length:] - energy[:-length]))
    return samples[start : start + length]


def resampled(samples: Array, rate: int, new_rate: int) -> Array:
    """Changes the rate in the frequency domain. What the lower rate cannot hold is removed, not aliased."""
    if rate == new_rate:
        return samples
    # The padding keeps the end from wrapping round to the start, and makes the new length a whole number.
    step = rate // math.gcd(rate, new_rate)
    padded = math.ceil((len(samples) + rate / 10) / step) * step
    size = padded * new_rate // rate
    spectrum = np.fft.rfft(samples, padded)[: min(size, padded) // 2 + 1]
    # A gradual edge, since a sharp one would ring.
    edge = ((np.linspace(0, 1, len(spectrum)) - _PASSBAND) / (1 - _PASSBAND)).clip(0, 1)
    result = np.fft.irfft(spectrum * np.cos(edge * np.pi / 2) ** 2, size) * (size / padded)
    return result[: round(len(samples) * new_rate / rate)]
