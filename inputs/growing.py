"""Containers for a device's rows, to which adding rows costs only as much as those rows."""

from collections.abc import Sequence

import numpy as np

from pocketfed.core.arrays import Array, Examples
from pocketfed.inputs.formats.base import joined
from pocketfed.runtime.features import read_only

_SPARE_ROOM = 1.25  # Pages that are never written take no memory.
_LONGEST_MERGED_RUN = 2**21


class KeyCounts:
    """Counts how often each key has been seen. The keys lie in a few sorted runs."""

    def __init__(self) -> None:
        self._runs: list[Array] = []

    def of(self, keys: Array) -> Array:
        counts, order = np.zeros(len(keys), np.uint64), np.argsort(keys)
        ordered = keys[order]  # Sorted keys are found several times faster.
        for run in self._runs:
            first = np.searchsorted(run, ordered)
            seen = np.flatnonzero(run[np.minimum(first, len(run) - 1)] == ordered)
            counts[order[seen]] += (np.searchsorted(run, ordered[seen], "right") - first[seen]).astype(
                np.uint64
            )
        return counts

    def add(self, keys: Array) -> None:
        while self._runs and len(self._runs[-1]) <= min(2 * len(keys), _LONGEST_MERGED_RUN - len(keys)):
            keys = np.concatenate([self._runs.pop(), keys])
        self._runs.append(np.sort(keys))


class ExampleBuffer:
    """Joins the blocks of several files into one array, and leaves each file a view, so no row is kept twice.

    Blocks that only follow the others are written into spare room. Rows once given out never change.
    """

    def __init__(self) -> None:
        self._room: Examples | None = None
        self._views: list[Examples] = []

    def join(self, files: Sequence[list[Examples]], source: object) -> Examples:
        blocks = [block for each in files for block in each]
        if blocks and not isinstance(blocks[0].x, np.ndarray):  # Joining windows copies no readings.
            for each in filter(None, files):
                each[:] = [joined(each, source)]
            return joined([each[0] for each in files if each], source)
        empty = joined([block.take(slice(0)) for block in blocks], source)
        if len(blocks) == 1 and not self._views:
            return blocks[0]
        total, kept, room = sum(map(len, blocks)), len(self._views), self._room
        if room is None or total > len(room) or blocks[:kept] != self._views:
            size, kept = int(total * _SPARE_ROOM), 0
            room = Examples(*(np.empty((size, *each.shape[1:]), each.dtype) for each in (empty.x, empty.y)))
        self._room, self._views, end = room, [], 0
        del blocks
        room.x.flags.writeable = True
        for each in filter(None, files):
            start = end
            each.reverse()
            while each:  # Each block is let go as soon as it is copied.
                block = each.pop()
                if (kept := kept - 1) < 0:
                    room.x[end : end + len(block)], room.y[end : end + len(block)] = block.x, block.y
                end += len(block)
            each.append(room.take(slice(start, end)))
            self._views.append(each[0])
        return read_only(room).take(slice(end))
