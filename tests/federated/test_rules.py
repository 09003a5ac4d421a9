from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pocketfed.federated.aggregator import invite
from pocketfed.federated.aggregators import aggregator_for, bounds
from pocketfed.federated.aggregators.bounds import RecentUpdates, UpdateSize
from pocketfed.federated.backend import Quota
from pocketfed.runtime.manifest import Scale
from tests.support.fleets import demo_plan
from tests.support.specs import private_plan

TRAINING = demo_plan().manifest.settings.training
SCALE = Scale(typical_client=20, largest_client=500, update_size=1.0, statistics_size=0.0)


@pytest.mark.parametrize(
    ("changes", "eligible", "quota"),
    [
        ({"training__fraction": 0.0}, 100, Quota(1, 1, 1)),
        ({"training__fraction": 0.29}, 100, Quota(29, 29, 15)),
        ({"training__fraction": 0.1, "fleet__over_selection": 0.1}, 100, Quota(11, 10, 5)),
        ({"training__fraction": 1.0}, 4, Quota(4, 10, 5)),
        ({"training__fraction": 1.0, "privacy__secure_aggregation": True}, 30, Quota(30, 30, 21)),
    ],
)
def test_the_quota(changes, eligible, quota):
    assert aggregator_for(demo_plan(**changes).manifest).quota(eligible) == quota


def test_cohorts_are_uniform_and_ignore_the_order_of_joining():
    names = [str(number) for number in range(20)]
    cohorts = [invite(names, 5, seed=1, round_number=number, attempt=0) for number in range(2000)]
    assert invite(names[::-1], 5, seed=1, round_number=7, attempt=0) == cohorts[7]
    assert {len(set(cohort)) for cohort in cohorts} == {5}
    np.testing.assert_allclose(list(Counter(np.ravel(cohorts)).values()), 500, rtol=0.15)


@given(st.integers(3, 500), st.floats(0.3, 3))
def test_honest_updates_pass_and_thousandfold_ones_do_not(examples, size):
    assert bounds.why_rejected(UpdateSize(examples, size, 0, size), SCALE) is None
    assert "more than usual" in bounds.why_rejected(UpdateSize(examples, 1000 * size, 0, size), SCALE)
    assert bounds.influence(UpdateSize(examples, size, 0, size), SCALE, TRAINING) == (examples, 1)


@given(st.integers(1, 10**9), st.floats(0, 30))
def test_whatever_a_client_claims_its_pull_on_the_model_is_bounded(examples, size):
    weight, factor = bounds.influence(UpdateSize(examples, size, 0, size), SCALE, TRAINING)
    most = SCALE.most_examples
    assert 0 < weight <= min(examples, most)
    pull = weight * factor * size * bounds.growth(examples, TRAINING)
    assert pull <= 1.000001 * 30 * SCALE.largest_client * bounds.growth(most, TRAINING)


@given(st.integers(0, 9), st.integers(1, 2000), st.floats(0, 3000), st.booleans())
def test_no_single_device_can_widen_the_bounds(honest, examples, size, committed):
    seen = dict.fromkeys(range(honest), UpdateSize(20, 1.0, 0, 1.0)) | {
        "odd": UpdateSize(examples, size, 0, size)
    }
    scale = SCALE
    for _ in range(20):
        scale = bounds.next_scale(scale, RecentUpdates(10, seen), planned=SCALE, committed=committed)
    assert scale.most_examples == SCALE.most_examples
    assert scale.update_size <= SCALE.update_size


@pytest.mark.parametrize("devices", [1, 3])
def test_a_fleet_far_larger_than_the_plans_sample_soon_gets_in(devices):
    scale, honest, attempts = SCALE, UpdateSize(100_000, 5.0, 0, 5.0), 0
    while bounds.influence(honest, scale, TRAINING) != (100_000, 1):
        recent = RecentUpdates(devices, dict.fromkeys(range(devices), honest))
        scale, attempts = bounds.next_scale(scale, recent, planned=SCALE, committed=False), attempts + 1
        assert attempts <= 5


def test_a_private_sample_too_large_for_a_secure_sum_is_cut_at_random():
    private = {"privacy__epsilon": 8.0, "privacy__secure_aggregation": True, "fleet__min_devices": 3000}
    manifest, names = private_plan(**private).manifest, [f"{at:04}" for at in range(3000)]
    cohort, quota = aggregator_for(manifest).sample(names)
    assert len(set(cohort)) == quota.goal == manifest.budget.expected_cohort == 1000
    assert 230 < sum(name >= "2000" for name in cohort) < 440


@given(st.integers(2, 1000))
def test_the_default_threshold_withstands_a_third_of_the_cohort_colluding(members):
    manifest = demo_plan(privacy__secure_aggregation=True, fleet__min_devices=members).manifest
    assert 2 * aggregator_for(manifest).quota(members).quorum - members > members // 3
