"""Writes the small synthetic datasets of these examples into data/, beside this file."""

from pathlib import Path

import numpy as np

COUNT = 600


def shapes(random):
    """Noisy 16 x 16 pictures of a disc, a square, a cross or a bar. Returns them, their kinds and masks."""
    kinds = random.integers(0, 4, COUNT)
    centres = random.uniform(6, 9, (2, COUNT, 1, 1))
    down, across = np.abs(np.indices((16, 16))[:, None] - centres) / random.uniform(4, 6, (COUNT, 1, 1))
    far, near = np.maximum(down, across), np.minimum(down, across)
    distances = [np.hypot(down, across) * 1.3, far, np.maximum(far, near * 4), np.maximum(across, down * 3)]
    distance = np.choose(kinds[:, None, None], distances)
    pixels = (distance < 1)[..., None] * random.uniform(120, 200, (COUNT, 1, 1, 3))
    pixels += random.uniform(0, 55, pixels.shape)
    return pixels.astype(np.float32), kinds, np.select([distance < 0.7, distance < 1], [1, 2])


def waves(random):
    """Noisy sine, square and sawtooth waves."""
    kinds = random.integers(0, 3, COUNT)
    turns = np.arange(48) / random.uniform(10, 16, (COUNT, 1)) + random.random((COUNT, 1))
    sine = np.sin(2 * np.pi * turns)
    signal = np.choose(kinds[:, None], [sine, np.sign(sine), 2 * (turns % 1) - 1])
    return (signal + random.normal(0, 0.1, signal.shape))[..., None], kinds


def readings(random):
    """Sixteen readings of two sensors, and the first sensor's next one."""
    angle = np.arange(17) * random.uniform(0.2, 0.6, (COUNT, 1)) + random.uniform(0, 7, (COUNT, 1))
    series = np.stack([np.sin(angle), np.cos(angle)], -1) + random.normal(0, 0.05, (COUNT, 17, 2))
    return series[:, :-1], series[:, -1, :1]


def table(random):
    """Five columns, of which three decide the label."""
    x = random.normal(size=(COUNT, 5))
    return x, (x[:, 0] + np.abs(x[:, 1]) - x[:, 2] > 0.8).astype(int)


def reviews(random):
    """Twelve tokens, padded with 0. Tokens 1 to 4 praise, 5 to 8 complain, and the others say nothing."""
    liked = random.integers(0, 2, COUNT)
    opinions = random.integers(1, 5, (COUNT, 12)) + 4 * (1 - liked[:, None])
    tokens = np.where(random.random((COUNT, 12)) < 0.35, opinions, random.integers(9, 40, (COUNT, 12)))
    return tokens * (np.arange(12) < random.integers(8, 13, (COUNT, 1))), liked


def chirps(random):
    """A quarter of a second at 8 kHz of a tone that falls, holds or rises, in noise."""
    kinds, time = random.integers(0, 3, COUNT), np.arange(2000) / 8000
    turns = random.uniform(1000, 2000, (COUNT, 1)) * time + 1600 * (kinds[:, None] - 1) * time**2
    return np.sin(2 * np.pi * turns) + random.normal(0, 0.2, turns.shape), kinds


def write(folder):
    random = np.random.default_rng(0)
    pictures, kinds, masks = shapes(random)
    datasets = {"shapes": (pictures, kinds), "masks": (pictures, masks)}
    datasets |= {make.__name__: make(random) for make in (waves, readings, table, reviews, chirps)}
    folder.mkdir(exist_ok=True)
    for name, (x, y) in datasets.items():
        np.savez(folder / f"{name}.npz", x=x, y=y)


if __name__ == "__main__":
    write(Path(__file__).parent / "data")
