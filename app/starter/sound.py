"""The layers of a first model for sound, which takes raw samples."""

import math

_FRAME_SECONDS = 0.032
_MOST_FRAMES = 200
_MEL_BINS = 32


def sound_layers(rate: int, samples: int) -> tuple[str, ...]:
    """Returns lines of Python: a log-mel spectrogram, and convolutions along its time."""
    frame = 2 ** round(math.log2(rate * _FRAME_SECONDS))
    stride = min(max(frame // 2, samples // _MOST_FRAMES), frame)
    bins = min(_MEL_BINS, frame // 8)
    return (
        f"layers.MelSpectrogram({frame}, {stride}, sampling_rate={rate}, num_mel_bins={bins})",
        # Standardising each clip's decibels takes out how loud its microphone is.
        "layers.LayerNormalization(axis=(1, 2), center=False, scale=False)",
        "layers.Permute((2, 1))",
        'layers.Conv1D(64, 5, strides=2, padding="same", activation="relu")',
        "layers.LayerNormalization()",
        'layers.Conv1D(64, 5, strides=2, padding="same", activation="relu")',
        "layers.LayerNormalization()",
        'layers.Conv1D(96, 3, padding="same", activation="relu")',
        "layers.GlobalMaxPool1D()",
        "layers.Dropout(0.2)",
    )
