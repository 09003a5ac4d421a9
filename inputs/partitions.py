"""Deals the rows of a training set to simulated clients."""

from collections.abc import Iterable

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.core.errors import PocketfedError
from pocketfed.core.randomness import permutation, stream_key
from pocketfed.inputs.formats.base import Partition


def client_sizes(examples: int, *, clients: int, imbalance: float = 0.0, least: int = 1, seed: int) -> Array:
    """Draws log-normal sizes that add up to `examples`. With an `imbalance` of 0 they are equal."""
    if examples < clients * least:
        raise PocketfedError(f"{examples:,} examples are too few for {clients:,} clients; lower data.clients")
    weights = _generator("sizes", seed).lognormal(0, imbalance, clients)
    return least + _apportion(examples - clients * least, weights)


def iid(sizes: Array, *, seed: int) -> Partition:
    """Shuffles the rows and deals them out."""
    return _numbered(_cut(permutation(int(sizes.sum()), "iid", seed), sizes))


def shards(labels: Array, sizes: Array, *, each: int, seed: int) -> Partition:
    """The paper's non-IID split: sort by label, cut into shards, and give each client `each` at random."""
    shares = permutation(len(sizes) * each, "shards", seed).reshape(len(sizes), each)
    lengths = np.empty(shares.size, np.int64)
    lengths[shares] = (sizes[:, np.newaxis] + np.arange(each)) // each
    cut = _cut(np.argsort(_one_per_row(labels), kind="stable"), lengths)
    return _numbered(np.concatenate([cut[shard] for shard in share]) for share in shares)


def dirichlet(labels: Array, sizes: Array, *, alpha: float, seed: int) -> Partition:
    """A client draws its mix of classes from Dirichlet(alpha, ..., alpha) and fills it from what is left."""
    shuffled = permutation(len(labels), "dirichlet", seed)
    by_class = shuffled[np.argsort(_one_per_row(labels)[shuffled], kind="stable")]
    left = np.unique(labels, return_counts=True)[1]
    ends = np.cumsum(left)
    generator, shares = _generator("mixes", seed), []
    for size in sizes:
        # Gamma variates, as logarithms: with a small alpha most of them would round to zero.
        log_mix = (
            np.log(generator.gamma(alpha + 1, size=len(left))) - generator.exponential(size=len(left)) / alpha
        )
        taken = np.zeros_like(left)
        while missing := size - taken.sum():
            available = np.where(taken < left, log_mix, -np.inf)
            taken = np.minimum(taken + _apportion(missing, np.exp(available - available.max())), left)
        starts = ends - left
        shares.append(np.concatenate([by_class[starts[at] :][: taken[at]] for at in np.flatnonzero(taken)]))
        left = left - taken
    return _numbered(shares)


def _apportion(total: int, weights: Array) -> Array:
    """Whole shares of `total`, each within one of its due."""
    running = np.cumsum(weights)
    ends: Array = np.floor(running / running[-1] * total + 0.5).astype(np.int64)
    return np.diff(ends, prepend=0)


def _cut(rows: Array, sizes: Array) -> list[Array]:
    return np.split(rows, np.cumsum(sizes)[:-1])


def _generator(*words: object) -> np.random.RandomState:
    # Unlike Generator, RandomState promises the same draws in every NumPy version.
    return np.random.RandomState(stream_key(*words) >> 32)


def _one_per_row(labels: Array) -> Array:
    if labels.size != len(labels):
        raise PocketfedError("this partition sorts by label, so it needs a single label for each example")
    return labels.ravel()


def _numbered(shares: Iterable[Array]) -> Partition:
    return {str(number): rows for number, rows in enumerate(shares)}
