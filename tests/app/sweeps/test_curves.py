import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pocketfed.sweeps.results import best_so_far, rounds_to_target


def test_the_crossing_is_interpolated_between_different_rates():
    early, late = [(1, 0.5), (2, 0.8), (3, 0.7), (4, 0.7)], [(1, 0.1), (2, 0.2), (3, 0.6), (4, 1.0)]
    assert best_so_far([early, late]) == [(1, 0.5), (2, 0.8), (3, 0.8), (4, 1.0)]
    assert rounds_to_target([early, late], 0.9) == pytest.approx(3.5)


def test_sparse_evaluations_are_interpolated_over_their_gap():
    assert rounds_to_target([[(10, 0.5), (20, 0.9)]], 0.6) == pytest.approx(12.5)


def test_a_target_met_at_once_or_never():
    assert rounds_to_target([[(5, 0.9)]], 0.5) == 5
    assert rounds_to_target([[(5, 0.4)], []], 0.5) is None


@given(
    st.lists(st.lists(st.integers(0, 100), min_size=8, max_size=8), min_size=1, max_size=4),
    st.integers(0, 99),
)
def test_it_agrees_with_numpy(percentages, below):
    scores, target = np.array(percentages) / 100, (below + 0.5) / 100
    best = np.maximum.accumulate(scores.max(axis=0))
    found = rounds_to_target([list(enumerate(row, 1)) for row in scores.tolist()], target)
    if best[-1] < target:
        assert found is None
    elif best[0] > target:
        assert found == 1
    else:
        assert np.interp(found, np.arange(1, 9), best) == pytest.approx(target)
