"""Chooses the validation rows, which a client keeps out of training to evaluate the model on.

A row's own inputs decide or, in a log, its time. So it stays on its side as files grow, move and are renamed.
"""

import hashlib

import numpy as np

from pocketfed.core.arrays import Array
from pocketfed.inputs.formats.time_blocks import block_roles
from pocketfed.inputs.reading import FORMATS
from pocketfed.runtime.schema import Schema

_GOLDEN_STEP = np.uint64(0x9E3779B97F4A7C15)


def row_keys(x: Array, schema: Schema) -> Array:
    """Returns what decides the role of each stored row: its time, or else a 64-bit hash."""
    if not schema.has_validation:
        return np.zeros(len(x), np.uint64)
    if schema.block is not None:
        return FORMATS[schema.kind].times(x, schema)
    x = FORMATS[schema.kind].identity(x, schema)
    rows = np.ascontiguousarray(x.reshape(-1, 1) if x.ndim == 1 else x)
    return np.frombuffer(b"".join([hashlib.blake2b(row, digest_size=8).digest() for row in rows]), "<u8")


def row_roles(keys: Array, schema: Schema, earlier: Array | int = 0) -> Array:
    """Returns the `Role` of each row of a file, given its `row_keys` and how often each came `earlier`."""
    if schema.has_validation and schema.block is not None:
        return block_roles(keys, schema.block, schema.holdout)
    return validation_mask(keys, schema, earlier).astype(np.uint8)


def validation_mask(keys: Array, schema: Schema, earlier: Array | int = 0) -> Array:
    """Marks the validation rows of one file that is split row by row, given their hashes."""
    if schema.has_validation and not FORMATS[schema.kind].keeps_copies_together:
        # Where inputs take few values, equal rows are separate observations, and each side needs its share
        # of them. Equal images are copies, and stay together.
        keys = keys + (_earlier_copies(keys) + earlier) * _GOLDEN_STEP
    return keys < np.uint64(int(schema.holdout * 2**64))


def _earlier_copies(keys: Array) -> Array:
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    copies = np.empty(len(keys), np.uint64)
    copies[order] = np.arange(len(keys)) - np.searchsorted(ordered, ordered)
    return copies
