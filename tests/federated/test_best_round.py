from hypothesis import given
from hypothesis import strategies as st

from pocketfed.federated.evaluation import SERVER, BestRound, ClientScore

shares = st.floats(0, 1)


def scores(accuracies, counts=None, first=0):
    counts = counts or [100] * len(accuracies)
    return tuple(
        ClientScore(f"c{first + at}", 1 - accuracy, accuracy, count)
        for at, (accuracy, count) in enumerate(zip(accuracies, counts, strict=True))
    )


@given(
    st.lists(st.floats(0.1, 0.9), min_size=2, max_size=8),
    st.booleans(),
    shares,
    shares,
    st.integers(1, 10**9),
)
def test_no_claim_of_one_client_overturns_what_the_others_agree_on(honest, improves, then, now, count):
    counts = [100] * len(honest) + [count]
    later = [accuracy + (0.01 if improves else -0.01) for accuracy in honest]
    best = BestRound(1, scores([*honest, then], counts))
    assert best.is_matched_by(scores([*later, now], counts), asked=len(counts)) == improves


def test_a_hard_client_that_joins_or_leaves_changes_no_verdict():
    assert BestRound(1, scores([0.9, 0.9, 0.9])).is_matched_by(scores([0.91, 0.91, 0.91, 0.1, 0.1]), asked=5)
    assert not BestRound(1, scores([0.9, 0.9, 0.9, 0.1, 0.1])).is_matched_by(scores([0.8] * 3), asked=3)


def test_rounds_scored_by_different_clients_are_compared_by_their_means():
    best = BestRound(1, scores([0.7, 0.8, 0.9]))
    assert best.is_matched_by(scores([0.0, 0.85, 0.9], first=3), asked=3)
    assert not best.is_matched_by(scores([0.6, 0.7, 1.0], first=3), asked=3)


def test_a_lone_answer_decides_only_in_a_fleet_of_one():
    best = BestRound(1, scores([0.5, 0.5, 0.5]))
    assert [best.is_matched_by(scores([1.0]), asked=asked) for asked in (3, 1)] == [False, True]
    assert not best.is_matched_by((), asked=0)


def test_loss_decides_without_an_accuracy_or_at_a_tie():
    for accuracy in None, 0.9:
        best = BestRound(1, (ClientScore(SERVER, 0.5, accuracy, 10),))
        verdicts = [
            best.is_matched_by([ClientScore(SERVER, loss, accuracy, 10)], asked=1) for loss in (0.4, 0.6)
        ]
        assert verdicts == [True, False]
