"""Which rows of a training set each client holds."""

import numpy as np

from pocketfed.models.data.examples import Array
from pocketfed.models.errors import PocketfedError
from pocketfed.models.names import checked_name
from pocketfed.models.rounds.randomness import permutation

Partition = dict[str, Array]
SHARDS_PER_CLIENT = 2


def iid(examples: int, *, clients: int, seed: int) -> Partition:
    """Shuffle, and deal as evenly as the count allows."""
    _require_enough(examples, clients, each=1)
    return _numbered(np.array_split(permutation(examples, "iid", seed), clients))


def shards(labels: Array, *, clients: int, seed: int) -> Partition:
    """The paper's non-IID split: sort by label, cut into shards, and give each client two."""
    _require_enough(len(labels), clients, each=SHARDS_PER_CLIENT)
    cut = np.array_split(np.argsort(_one_per_row(labels), kind="stable"), clients * SHARDS_PER_CLIENT)
    hands = permutation(len(cut), "shards", seed).reshape(clients, SHARDS_PER_CLIENT)
    return _numbered([np.concatenate([cut[shard] for shard in hand]) for hand in hands])


def natural(owners: Array) -> Partition:
    """One client for each distinct owner."""
    if owners.dtype.kind == "f":
        if not np.all(np.isfinite(owners) & (owners == np.round(owners))):
            raise PocketfedError("client must hold whole numbers or text, with none missing")
        owners = owners.astype(np.int64)
    if owners.dtype.kind == "S":
        owners = np.char.decode(owners, "utf-8", "replace")
    names, index, counts = np.unique(
        np.char.strip(owners.astype(str)), return_inverse=True, return_counts=True
    )
    rows = np.split(np.argsort(index, kind="stable"), np.cumsum(counts)[:-1])
    return {checked_name(str(name), "client id"): held for name, held in zip(names, rows, strict=True)}


def _one_per_row(labels: Array) -> Array:
    if labels.size != len(labels):
        raise PocketfedError("this partition sorts by label, so it needs a single label for each example")
    return labels.ravel()


def _require_enough(examples: int, clients: int, *, each: int) -> None:
    if examples < clients * each:
        raise PocketfedError(f"{examples:,} examples are too few for {clients:,} clients; lower data.clients")


def _numbered(hands: list[Array]) -> Partition:
    return {str(number): rows for number, rows in enumerate(hands)}
