"""Describes the figure of each client's share of each label, with few enough rows and labels to read."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pocketfed.core.errors import PocketfedError
from pocketfed.federated.runs.folder import ClientMix
from pocketfed.pages.charts import COLOURS, TINTS

MOST_NAMED, MOST_ROWS = 40, 120
_FILLS = COLOURS + TINTS


@dataclass(frozen=True)
class Row:
    """`shares` has one entry for each of the figure's labels, and adds up to 1 unless `size` is 0."""

    client: str
    size: int
    shares: tuple[float, ...]


@dataclass(frozen=True)
class LabelMix:
    """`labels` are (name, colour). `runs` names the runs whose clients these are."""

    runs: tuple[str, ...]
    labels: tuple[tuple[str, str], ...]
    rows: tuple[Row, ...]
    note: str

    @property
    def named(self) -> bool:
        return len(self.rows) <= MOST_NAMED

    @property
    def largest(self) -> int:
        return max(1, *(row.size for row in self.rows))


def label_mix(clients: Sequence[ClientMix], label_names: Sequence[str], runs: Sequence[str]) -> LabelMix:
    if len({len(client.counts) for client in clients}) != 1 or not clients[0].counts:
        raise PocketfedError(f"{runs[0]}: its clients do not all count the same labels")
    counts = np.array([client.counts for client in clients], float)
    names = [_visible(label_names[at]) if at < len(label_names) else str(at) for at in range(counts.shape[1])]
    sizes = counts.sum(axis=1)
    if len(names) > len(_FILLS):
        common = np.sort(np.argsort(-counts.sum(axis=0), kind="stable")[: len(_FILLS) - 1])
        counts = np.column_stack([counts[:, common], sizes - counts[:, common].sum(axis=1)])
        names = [*(names[at] for at in common), f"{len(names) - len(common):,} others"]
    shares = counts / np.maximum(sizes, 1)[:, None]

    low, high = int(sizes.min()), int(sizes.max())
    note = f"{len(clients):,} client{'s' * (len(clients) != 1)} with "
    note += f"{low:,} examples each." if low == high else f"{low:,} to {high:,} examples."
    order = np.arange(len(clients))
    if len(clients) > MOST_NAMED:
        order = np.lexsort((-shares.max(axis=1), shares.argmax(axis=1)))
        note += " One row each, sorted by commonest label."
    if len(clients) > MOST_ROWS:  # Real clients, since averages of neighbours would look more alike.
        order = order[np.linspace(0, len(order) - 1, MOST_ROWS).round().astype(int)]
        note += f" {MOST_ROWS} are shown, evenly spaced in that order."
    rows = tuple(Row(clients[at].client, int(sizes[at]), tuple(shares[at].tolist())) for at in order.tolist())
    return LabelMix(tuple(runs), tuple(zip(names, _FILLS, strict=False)), rows, note)


def _visible(label: str) -> str:
    """In text, a label may be a space or a line break."""
    return label if label.strip() and label.isprintable() else repr(label)
