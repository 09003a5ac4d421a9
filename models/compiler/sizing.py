"""Choosing how many examples a signature takes in one call: enough to be fast, few enough to fit a device."""

import math
from collections.abc import Callable

from pocketfed.models.compiler.flatbuffer import Signature
from pocketfed.models.training.learner import SPLIT_BATCH_NORM, Learner
from pocketfed.models.training.stateless import refusal

_MB = 2**20
_TRAINING_BYTES = 64 * _MB  # For the activations of one step.
_WHOLE_BATCH_BYTES = 1024 * _MB  # The same, for a batch that cannot be split.
_SCORING_BYTES = 4 * _MB  # Little enough to stay in the processor's cache.
_MOST_TRAINING_ROWS = 256
_ROUND_NUMBERS = (1, 2, 5, 10, 20, 25, 50, 100, 250, 500)
_MOST_STEPS, _ROWS_PER_CALL = 5, 100
_OPS_PER_CALL = 4000  # Loading takes time and memory for each op.
_FROZEN_BYTES = 16 * _MB  # Each copy of an op packs its frozen kernel anew.
# A prime, so that the values which grow with the batch are known by their size.
_PROBE_ROWS = 101


def training_size(learner: Learner, build: Callable[[int], Signature]) -> tuple[int, int]:
    """The steps in a call and the rows in a step. `build` makes a single step of so many rows."""
    copies, row_bytes = _cost(build)
    batch = learner.spec.batch_size
    most_rows = max(1, min(_TRAINING_BYTES // row_bytes, _MOST_TRAINING_ROWS))
    if batch == "full":
        return 1, _round(min(most_rows, _ROWS_PER_CALL))
    if learner.batch_norms:
        most_rows = max(1, _WHOLE_BATCH_BYTES // row_bytes)
        if batch > most_rows:
            reason = f"a batch of {batch:,} would take over {_WHOLE_BATCH_BYTES // _MB:,} MB"
            raise refusal(learner.batch_norms[0], SPLIT_BATCH_NORM.format(reason, f"at most {most_rows:,}"))
    if batch > most_rows:
        return 1, math.ceil(batch / math.ceil(batch / most_rows))
    return max(1, min(_MOST_STEPS, _ROWS_PER_CALL // batch, copies)), batch


def scoring_size(build: Callable[[int], Signature]) -> tuple[int, int]:
    """The blocks in a call and the rows in a block. `build` makes a single block of so many rows."""
    copies, row_bytes = _cost(build)
    if copies < 2:  # Then only more rows can spread the cost of a call.
        return 1, _round(min(_TRAINING_BYTES // 4 // row_bytes, _ROWS_PER_CALL))
    rows = _round(_SCORING_BYTES // row_bytes)
    return _round(min(_ROWS_PER_CALL // rows, copies)), rows


def _round(most: int) -> int:
    """Datasets tend to come in round numbers, and a call costs the same however few of its rows are used."""
    return max(number for number in _ROUND_NUMBERS if number <= max(most, 1))


def _cost(build: Callable[[int], Signature]) -> tuple[int, int]:
    """How many copies of the graph a call can afford, and the bytes that a row adds at the graph's peak."""
    order = [value for value in build(_PROBE_ROWS).in_order() if not value.is_constant]
    sizes = {value: value.size * value.dtype.itemsize for value in order if value.size % _PROBE_ROWS == 0}
    last_user = {each: value for value in order for each in value.inputs}
    live = peak = 0
    for value in order:
        live += sizes.get(value, 0)
        peak = max(peak, live)
        live -= sum(sizes.get(each, 0) for each in set(value.inputs) if last_user[each] is value)
    frozen = sum(value.inputs[1].data.nbytes for value in order if value.op == "CONV_2D")
    return min(_OPS_PER_CALL // len(order), _FROZEN_BYTES // max(frozen, 1)), peak // _PROBE_ROWS
