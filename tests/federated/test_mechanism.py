import logging
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats
from scipy.special import logsumexp

from pocketfed import PocketfedError
from pocketfed.federated.aggregators import aggregator_for
from pocketfed.federated.privacy import NOISE_OVER_WEIGHTS, Mechanism, announce, spent
from tests.support.specs import manifest_of, private_plan


def private(size=1000, **changes):
    usual = {
        "privacy__epsilon": 8.0,
        "training__fraction": 0.1,
        "training__rounds": 100,
        "fleet__min_devices": 1000,
    }
    return manifest_of(size, **usual | changes)


def epsilon_by_integration(noise, sampling, rounds, delta, *, sampling_is_public):
    """Rényi divergences summed over a fine grid, then Balle et al.'s (2020) conversion. No library helps."""
    x, step = np.linspace(-40 * noise, 40 * noise + 70, 60_001, retstep=True)
    without, within = stats.norm.logpdf(x, 0, noise), stats.norm.logpdf(x, 1, noise)
    best = math.inf
    for order in [*np.arange(1.25, 8, 0.25), *range(8, 64)]:
        if sampling_is_public:
            sampled = logsumexp(order * within + (1 - order) * without) + math.log(step)
            moment = logsumexp([0, sampled], b=[1 - sampling, sampling])
        else:
            mixed = logsumexp([without, within], b=[[1 - sampling], [sampling]], axis=0)
            moment = logsumexp(order * mixed + (1 - order) * without) + math.log(step)
        best = min(best, (rounds * moment - math.log(delta * order)) / (order - 1) + math.log1p(-1 / order))
    return best


@pytest.mark.parametrize(
    ("epsilon", "sampling", "secure"), [(8, 0.1, False), (1, 0.02, False), (3, 1, False), (8, 0.1, True)]
)
def test_epsilon_matches_an_independent_calculation_and_the_budget_is_used_up(epsilon, sampling, secure):
    manifest = private(
        privacy__epsilon=epsilon, training__fraction=sampling, privacy__secure_aggregation=secure
    )
    noise = manifest.budget.noise_multiplier
    for rounds in 7, 100:
        expected = epsilon_by_integration(noise, sampling, rounds, 1e-5, sampling_is_public=secure)
        if expected > 0.5:  # Below that, the best order lies beyond this calculation's.
            assert spent(manifest, rounds) == pytest.approx(expected, rel=1e-3)
    assert 0.99 * epsilon < spent(manifest, 100) <= epsilon


def test_the_noise_is_gaussian_with_the_stated_deviation_and_no_seed_repeats_it():
    mechanism = Mechanism(manifest := private(400_000, privacy__clip=0.5), None)
    first, second = mechanism.noise(), Mechanism(manifest, None).noise()
    assert stats.kstest(first / (0.5 * manifest.budget.noise_multiplier), "norm").statistic < 0.005
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.01
    assert abs(np.corrcoef(first[:200_000], first[200_001:])[0, 1]) < 0.015


MANIFEST = private(50)


@given(arrays(np.float32, 50, elements=st.floats(width=32)), st.floats(1e-9, 1e6))
def test_no_contribution_exceeds_the_sensitivity_that_the_noise_is_scaled_to(update, clip):
    mechanism = Mechanism(MANIFEST, clip)
    assert np.linalg.norm(np.float64(mechanism.contribution(update))) <= mechanism.sensitivity
    assert mechanism.deviation == MANIFEST.budget.noise_multiplier * mechanism.sensitivity


@pytest.mark.parametrize("median", [1e-3, 0.1, 30])
def test_the_bound_finds_the_median_norm_within_thirty_rounds(median):
    norms, clip = median * np.exp(np.linspace(-1, 1, 100)), None
    for number in range(1, 31):
        mechanism = Mechanism(MANIFEST, clip)
        total = sum(mechanism.contribution(np.full(50, norm / 50**0.5, np.float32)) for norm in norms)
        clip = mechanism.next_clip((total + mechanism.noise()) / 100, np.full(50, 100.0), number)
    assert clip == pytest.approx(median, rel=0.3)


def test_the_bound_stops_where_the_runs_noise_would_drown_the_weights():
    clip, weights = None, np.full(50, 0.05)
    for number in range(1, 101):
        mechanism = Mechanism(MANIFEST, clip)
        clip = mechanism.next_clip(mechanism.contribution(np.full(50, 1e6, np.float32)), weights, number)
    assert mechanism.deviation / mechanism.denominator * 100**0.5 == pytest.approx(NOISE_OVER_WEIGHTS * 0.05)


def test_sampling_is_poisson():
    aggregator = aggregator_for(private(training__fraction=0.1))
    sizes = [len(aggregator.sample("abcdefghij")[0]) for _ in range(20_000)]
    shares = np.bincount(sizes)[:4] / len(sizes)
    np.testing.assert_allclose(shares, stats.binom.pmf(range(4), 10, 0.1), atol=0.02)


@pytest.mark.parametrize(("devices", "is_hopeless"), [(1000, False), (30, True)])
def test_a_hopeless_setting_is_plain_before_training(caplog, devices, is_hopeless):
    with caplog.at_level(logging.INFO, "pocketfed"):
        announce(private(199_210, fleet__min_devices=devices))
    assert "times the strongest signal in a round" in caplog.text
    assert ("noise drowns the signal" in caplog.text) == is_hopeless


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"compression__level": "max"}, "cannot go with .privacy."),
        (
            {"privacy__epsilon": None, "privacy__secure_aggregation": True, "compression__level": "max"},
            "cannot go",
        ),
        ({"fleet__over_selection": 0.3}, "Poisson"),
        ({"training__fraction": 0}, "must be above 0"),
        ({"privacy__epsilon": None, "privacy__delta": 1e-6}, "nothing without privacy.epsilon"),
        ({"privacy__threshold": 5}, "nothing without privacy.secure_aggregation"),
    ],
)
def test_what_cannot_work_is_refused(changes, cause):
    with pytest.raises(PocketfedError, match=cause):
        private(**changes)


def test_serving_another_fleet_size_changes_the_denominator_and_not_the_noise():
    plan = private_plan(privacy__epsilon=8.0, privacy__secure_aggregation=True, training__fraction=0.2)
    budget = plan.amended(min_devices=1000).manifest.budget
    assert (budget.expected_cohort, budget.noise_multiplier) == (200, plan.manifest.budget.noise_multiplier)
    with pytest.raises(PocketfedError, match="needs at least 2 devices a round"):
        plan.amended(min_devices=9)
