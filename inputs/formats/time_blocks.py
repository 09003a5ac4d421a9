"""Divides time into blocks for training and for validation."""

import enum

import numpy as np

from pocketfed.core.arrays import Array

_GOLDEN_RATIO = (5**0.5 - 1) / 2
_GAP = 0.2  # Of a validation block.


class Role(enum.IntEnum):
    TRAINING = 0
    VALIDATION = 1
    GAP = 2  # Neither: too close to validation rows to train on.


def block_roles(times: Array, block: float, holdout: float) -> Array:
    """Returns the `Role` of each time, which depends on nothing else. A missing time is for training.

    Time is cut into periods of `block / holdout`. Each has one validation block, with a gap on both sides.
    Its place moves from period to period, so that it does not always fall on the same hour or weekday.
    """
    period, phase = np.divmod(times * (holdout / block), 1)
    gap = _GAP * min(holdout, 1 - holdout)
    since_start = phase - gap - (period * _GOLDEN_RATIO % 1) * (1 - holdout - 2 * gap)
    roles = np.full(len(times), Role.TRAINING, np.uint8)
    roles[(since_start >= -gap) & (since_start < holdout + gap)] = Role.GAP
    roles[(since_start >= 0) & (since_start < holdout)] = Role.VALIDATION
    return roles
