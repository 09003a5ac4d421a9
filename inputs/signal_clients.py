"""Deals a sample log out to simulated clients, and cuts each one's share as its device would."""

import dataclasses
import logging

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.core.data_settings import DataSettings
from pocketfed.core.errors import PocketfedError
from pocketfed.core.randomness import permutation
from pocketfed.inputs.formats.base import Partition, Source
from pocketfed.inputs.formats.cutting import Cut, Cutter, too_short
from pocketfed.inputs.formats.signal import as_readings
from pocketfed.inputs.formats.time_blocks import Role

log = logging.getLogger(__name__)

_MOST_CLIENTS = 10
_LEAST_SPANS = 10  # For each client. A span is a window and its horizon.
_BLOCK_SPANS = (2, 4)  # A shorter validation block holds hardly a window, and a longer one is seldom due.
_BLOCKS = 5


def usual_clients(source: Source) -> int:
    return min(max(len(source.examples) // (_LEAST_SPANS * source.schema.windowing.span), 2), _MOST_CLIENTS)


def deal_stretches(source: Source, data: DataSettings, seed: int) -> Partition:
    """Gives each client some whole files or, if there are few, a consecutive stretch of each."""
    clients = data.clients or usual_clients(source)
    files = np.split(np.arange(len(source.examples)), np.cumsum(source.file_sizes)[:-1])
    if len(files) >= 2 * clients:
        order = permutation(len(files), "files", seed)
        shares = [[files[at] for at in np.sort(order[client::clients])] for client in range(clients)]
    else:
        shares = [
            list(share) for share in zip(*(np.array_split(rows, clients) for rows in files), strict=True)
        ]
    return {str(client): np.concatenate(share) for client, share in enumerate(shares)}


def cut_clients(source: Source, rows: Partition) -> tuple[Source, Partition, Array]:
    """Turns a source of readings into one of windows. Also returns who holds which, and their roles."""
    schema, data = source.schema, source.settings
    if data.partition not in (None, "natural") or (data.partition and source.owners is None):
        raise PocketfedError(
            "a log is dealt out in stretches of time, or by its clients; remove data.partition"
        )
    data.refuse(("split", "imbalance"), "has no use with windows")
    if schema.has_validation:
        schema = dataclasses.replace(schema, block=data.block or _usual_block(source))
    else:
        data.refuse(("block",), "has no use without validation rows")
    ends = np.cumsum(source.file_sizes)
    logs = {
        name: [
            source.examples.take(part)
            for part in np.split(share, np.flatnonzero(np.diff(np.searchsorted(ends, share, "right"))) + 1)
        ]
        for name, share in rows.items()
    }
    cuts = {
        name: Cut.joined(found)
        for name, files in logs.items()
        if (found := [cut for stored in files if (cut := Cutter(schema).feed(as_readings(stored, schema)))])
    }
    if not cuts:
        raise PocketfedError(f"{too_short(schema.windowing.span)}; lower data.window or data.clients")
    if len(cuts) < len(rows):
        log.warning("clients left out because no window fits in their readings: %d", len(rows) - len(cuts))
    whole = Cut.joined(list(cuts.values()))
    if schema.has_validation and not whole.is_validation.any():
        raise PocketfedError(
            "the log is too short to hold any window back for validation; record more, or lower data.window"
        )
    bounds = np.cumsum([len(cut.examples) for cut in cuts.values()])
    held = dict(zip(cuts, np.split(np.arange(bounds[-1]), bounds[:-1]), strict=True))
    source = dataclasses.replace(
        source,
        schema=schema,
        examples=whole.examples,
        owners=source.owners and held,
        file_sizes=(),
        logs=logs,
    )
    return source, held, np.where(whole.is_validation, Role.VALIDATION, Role.TRAINING).astype(np.uint8)


def _usual_block(source: Source) -> float:
    window = source.schema.windowing
    spans = np.clip(len(source.examples) * source.schema.holdout // (_BLOCKS * window.span), *_BLOCK_SPANS)
    return float(f"{spans * window.span * (window.period or 1):.4g}")
