import struct
import wave

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import wavfile

from pocketfed.core.errors import PocketfedError
from pocketfed.inputs.formats.audio import read_clip
from pocketfed.inputs.local import LocalData
from pocketfed.inputs.parsing.wav import read_wav
from pocketfed.runtime.schema import Schema
from tests.support.data import load, spec_for
from tests.support.sounds import tone, write_tones

SCHEMA = Schema(kind="audio", sample_rate=8000, samples=4000)


def write_24_bit(path, samples):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 3, 8000, 0, "NONE", ""))
        file.writeframes(b"".join(round(each * 2**23).to_bytes(3, "little", signed=True) for each in samples))


@pytest.mark.parametrize(
    ("kind", "zero", "full"),
    [("u1", 128, 2**7), ("i2", 0, 2**15), ("i4", 0, 2**31), ("f4", 0, 1), ("f8", 0, 1)],
)
def test_each_depth_gives_the_mean_of_the_channels(tmp_path, kind, zero, full):
    left, right = tone(440), tone(900)
    wavfile.write(tmp_path / "a.wav", 8000, (np.stack([left, right], 1) * full + zero).astype(kind))
    samples, rate = read_wav(tmp_path / "a.wav")
    np.testing.assert_allclose(samples, (left + right) / 2, atol=1e-6 + (full > 1) / full)
    assert rate == 8000


def test_24_bits_in_an_extensible_header_with_other_chunks_and_no_size(tmp_path):
    write_24_bit(path := tmp_path / "a.wav", tone(440))
    np.testing.assert_allclose(read_wav(path)[0], tone(440), atol=2e-7)
    form = struct.pack("<HHIIHHHHIH14x", 0xFFFE, 1, 8000, 24000, 3, 24, 22, 24, 4, 1)
    chunks = b"LIST\3\0\0\0abc\0fmt (\0\0\0" + form + b"data\xff\xff\xff\xff" + path.read_bytes()[44:]
    path.write_bytes(b"RIFF\xff\xff\xff\xffWAVE" + chunks)
    np.testing.assert_allclose(read_wav(path)[0], tone(440), atol=2e-7)


@pytest.mark.parametrize("rate", [4000, 11025, 16000, 44100, 44101, 96000])
def test_another_rate_keeps_what_fits_and_aliases_nothing(tmp_path, rate):
    too_high = tone(4300, rate) if rate > 8600 else 0
    wavfile.write(tmp_path / "a.wav", rate, tone(1234, rate) + too_high)
    clip = read_clip(tmp_path / "a.wav", SCHEMA) / 2**15
    np.testing.assert_allclose(clip[200:-200], tone(1234)[200:-200], atol=1e-4)


def test_a_short_recording_is_padded_and_a_long_one_cut_to_its_sound(tmp_path):
    wavfile.write(tmp_path / "a.wav", 8000, np.full(10, 7, np.int16))
    assert read_clip(tmp_path / "a.wav", SCHEMA).tolist() == [7] * 10 + [0] * 3990
    wavfile.write(tmp_path / "a.wav", 8000, np.repeat(np.int16([1, 500, 1]), [9000, 4000, 3000]))
    assert read_clip(tmp_path / "a.wav", SCHEMA).tolist() == [500] * 4000


@given(st.lists(st.tuples(st.integers(0, 57), st.integers(0, 255)), max_size=4), st.integers(0, 200))
def test_any_damage_is_read_or_refused(tmp_path_factory, changes, length):
    wavfile.write(path := tmp_path_factory.getbasetemp() / "any.wav", 8000, tone(440)[:20].astype("f4"))
    content = bytearray(path.read_bytes())
    for place, byte in changes:
        content[place] = byte
    path.write_bytes(content[: 200 - length])
    try:
        assert read_clip(path, SCHEMA).shape == (4000,)
    except PocketfedError as fault:
        assert "any.wav: " in str(fault)


def test_a_device_leaves_out_what_the_sample_refuses(tmp_path, caplog):
    federation = load(path=write_tones(tmp_path, takes=2), clients=1, holdout=0)
    assert federation.schema.label_names == ("high", "low")
    whole = (tmp_path / "low_ann_0.wav").read_bytes()
    faults = {
        "low_cut.wav": (whole[:500], "cut short"),
        "low_phone.m4a": (b"\0\0\0 ftyp", "M4A, and only WAV"),
        "low_law.wav": (whole[:20] + b"\7" + whole[21:], "mu-law"),
        "middle_ann.wav": (whole, "'middle' is not among the classes"),
    }
    for name, (content, _) in faults.items():
        (tmp_path / name).write_bytes(content)
    held = LocalData(tmp_path).load(federation.schema, spec_for(federation))
    assert (len(held.train), held.omitted_files) == (8, 4)
    assert all(message in caplog.text for _, message in faults.values())
    with pytest.raises(PocketfedError, match=r"low_cut\.wav: is cut short"):
        load(path=tmp_path)


def test_folders_name_the_classes_and_the_usual_rate_is_chosen(tmp_path):
    for name, rate in {"no/1": 48000, "no/2": 48000, "yes/1": 8000}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        wavfile.write(tmp_path / f"{name}.WAV", rate, tone(440, rate))
    schema = load(path=tmp_path, clients=1, holdout=0).schema
    assert (schema.label_names, schema.sample_rate, schema.samples) == (("no", "yes"), 16000, 8000)
