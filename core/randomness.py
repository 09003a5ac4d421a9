"""Reproducible randomness that is the same in every NumPy version and easy to port.

A stream is SplitMix64, started from the SHA-256 of the words that name it.
"""

import hashlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Epoch:
    """One pass over a client's examples: their order, and a 31-bit seed for dropout."""

    order: NDArray[np.intp]
    seed: int


def stream_key(*words: object) -> int:
    name = "/".join(str(word) for word in words)
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "big")


def draws(count: int, *words: object) -> NDArray[np.uint64]:
    state: NDArray[np.uint64] = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state += np.uint64(stream_key(*words))
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    state ^= state >> np.uint64(31)
    return state


def uniforms(count: int, *words: object) -> NDArray[np.float64]:
    return (draws(count, *words) >> np.uint64(11)).astype(np.float64) / 2.0**53


def permutation(count: int, *words: object) -> NDArray[np.intp]:
    # SplitMix64 repeats no value within a stream, so every sort gives the same order.
    return np.argsort(draws(count, *words))


def sample(names: Collection[str], count: int, *words: object) -> list[str]:
    """A uniform sample without replacement, in random order, that depends on nothing but its arguments."""
    ordered = sorted(names)
    return [ordered[at] for at in permutation(len(ordered), *words)[:count]]


def local_epochs(*, seed: int, round_number: int, client: str, examples: int, epochs: int) -> Iterator[Epoch]:
    for epoch in range(epochs):
        name = (seed, round_number, client, epoch)
        yield Epoch(permutation(examples, "order", *name), stream_key("dropout", *name) >> 33)
