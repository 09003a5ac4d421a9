"""Which rows of a training set each client holds."""

from collections.abc import Iterable, Sequence

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.core.errors import PocketfedError
from pocketfed.core.names import checked_name
from pocketfed.core.randomness import permutation, stream_key
from pocketfed.inputs.words import in_order

Partition = dict[str, Array]


def client_sizes(examples: int, *, clients: int, imbalance: float = 0.0, least: int = 1, seed: int) -> Array:
    """Sizes that add up to `examples`: log-normal with the deviation `imbalance`, so equal at 0."""
    if examples < clients * least:
        raise PocketfedError(f"{examples:,} examples are too few for {clients:,} clients; lower data.clients")
    weights = _generator("sizes", seed).lognormal(0, imbalance, clients)
    return least + _apportion(examples - clients * least, weights)


def iid(sizes: Array, *, seed: int) -> Partition:
    """Shuffle and deal."""
    return _numbered(_cut(permutation(int(sizes.sum()), "iid", seed), sizes))


def shards(labels: Array, sizes: Array, *, each: int, seed: int) -> Partition:
    """The paper's non-IID split: sort by label, cut into shards, and give each client `each` at random."""
    hands = permutation(len(sizes) * each, "shards", seed).reshape(len(sizes), each)
    lengths = np.empty(hands.size, np.int64)
    lengths[hands] = (sizes[:, np.newaxis] + np.arange(each)) // each
    cut = _cut(np.argsort(_one_per_row(labels), kind="stable"), lengths)
    return _numbered(np.concatenate([cut[shard] for shard in hand]) for hand in hands)


def dirichlet(labels: Array, sizes: Array, *, alpha: float, seed: int) -> Partition:
    """A client draws its mix of classes from Dirichlet(alpha, ..., alpha) and fills it from what is left."""
    shuffled = permutation(len(labels), "dirichlet", seed)
    by_class = shuffled[np.argsort(_one_per_row(labels)[shuffled], kind="stable")]
    left = np.unique(labels, return_counts=True)[1]
    ends = np.cumsum(left)
    generator, hands = _generator("mixes", seed), []
    for size in sizes:
        # Gamma variates, as logarithms: with a small alpha most of them would round to zero.
        liking = (
            np.log(generator.gamma(alpha + 1, size=len(left))) - generator.exponential(size=len(left)) / alpha
        )
        taken = np.zeros_like(left)
        while missing := size - taken.sum():
            available = np.where(taken < left, liking, -np.inf)
            taken = np.minimum(taken + _apportion(missing, np.exp(available - available.max())), left)
        starts = ends - left
        hands.append(np.concatenate([by_class[starts[at] :][: taken[at]] for at in np.flatnonzero(taken)]))
        left = left - taken
    return _numbered(hands)


def natural(owners: Array) -> Partition:
    """One client for each distinct owner."""
    if owners.dtype.kind == "f":
        if not np.all((np.abs(owners) < 2**53) & (owners == np.round(owners))):
            raise PocketfedError("client must hold whole numbers or text, with none missing")
        owners = owners.astype(np.int64)
    names, index = np.unique(
        np.char.strip(owners) if owners.dtype.kind == "U" else owners, return_inverse=True
    )
    return grouped([str(name) for name in names], index)


def grouped(names: Sequence[str], index: Array) -> Partition:
    """The clients `names`, where row r belongs to `names[index[r]]`."""
    hands = _cut(np.argsort(index, kind="stable"), np.bincount(index, minlength=len(names)))
    held = dict(zip(names, hands, strict=True))
    return {checked_name(name, "client id"): held[name] for name in in_order(names)}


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


def _numbered(hands: Iterable[Array]) -> Partition:
    return {str(number): rows for number, rows in enumerate(hands)}
