"""Made-up recordings."""

import numpy as np
from scipy.io import wavfile


def tone(pitch, rate=8000, seconds=0.5):
    return 0.4 * np.sin(2 * np.pi * pitch * np.arange(int(rate * seconds)) / rate)


def write_tones(folder, *, takes, rate=8000, seed=0):
    """Files named PITCH_SPEAKER_TAKE.wav, of noisy tones that differ in length."""
    random = np.random.default_rng(seed)
    folder.mkdir(exist_ok=True)
    for name, pitch in ("low", 400), ("high", 1800):
        for speaker in "ann", "bo":
            for take in range(takes):
                sound = tone(pitch * random.uniform(0.9, 1.1), rate, random.uniform(0.15, 0.3))
                sound += random.normal(0, 0.01, len(sound))
                wavfile.write(folder / f"{name}_{speaker}_{take}.wav", rate, (sound * 2**15).astype(np.int16))
    return folder
