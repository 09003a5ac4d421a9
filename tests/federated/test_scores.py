import dataclasses
import json
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

from pocketfed import PocketfedError, RoundMetrics
from pocketfed.broker.protocol.scores import decode_score, encode_score
from pocketfed.core.errors import PeerError
from pocketfed.federated.evaluation import BestRound, Evaluation, best_after
from pocketfed.federated.metrics import MetricSet
from pocketfed.federated.metrics.score import Score, total
from pocketfed.federated.metrics.summary import Summary
from pocketfed.runtime.schema import Scaling, Schema
from tests.support.scores import by_scikit_learn, metrics_for, noisy_chances, replayed

BINARY = metrics_for("binary", 2)


@pytest.fixture
def random():
    return np.random.default_rng(0)


def over_the_wire(metrics, predictions, labels, devices=5):
    shares = np.array_split(np.arange(len(labels)), devices)
    sent = [encode_score(replayed(metrics, predictions[rows], labels[rows])) for rows in shares]
    return total(decode_score(*each, metrics) for each in sent)


@pytest.mark.parametrize(
    ("task", "shares"),
    [("binary", [0.95, 0.05]), ("classification", [0.7, 0.3]), ("classification", [0.5, 0.3, 0.15, 0.05])],
)
def test_figures_and_baselines_of_classes_are_scikit_learns(random, task, shares):
    classes = len(shares)
    labels = random.choice(classes, 2000, p=shares)
    chances = noisy_chances(random, labels, classes)
    score = over_the_wire(metrics_for(task, classes), chances[:, 1] if task == "binary" else chances, labels)
    assert score.figures == by_scikit_learn(labels, chances)
    assert score.baselines == by_scikit_learn(labels, np.tile(np.bincount(labels) / 2000, (2000, 1)))
    summary = Summary.of(score)
    np.testing.assert_array_equal(summary.confusion, sk.confusion_matrix(labels, chances.argmax(1)))
    table = [[row[name] for row in summary.rows.values()] for name in ("precision", "recall", "f1", "labels")]
    np.testing.assert_allclose(table, sk.precision_recall_fscore_support(labels, chances.argmax(1)))


def test_the_rare_class_is_the_positive_one_even_if_it_comes_first(random):
    labels = random.choice(2, 2000, p=[0.05, 0.95])
    chances = noisy_chances(random, labels, 2)
    summary = Summary.of(
        replayed(metrics_for("binary", 2, label_names=("fault", "ok")), chances[:, 1], labels)
    )
    assert (summary.positive, summary.figures) == ("fault", by_scikit_learn(1 - labels, chances[:, ::-1]))


def test_errors_are_scikit_learns_in_each_outputs_own_units(random):
    scaled = np.float32(random.normal(0.3, 1, size=(500, 2)))
    guesses = np.float32(scaled + random.normal(size=(500, 2)) * [0.2, 0.7])
    spec = metrics_for("regression", None, (2,)).spec
    metrics = MetricSet(spec, Schema(targets=(Scaling(1e8, 3), Scaling(-5, 0.01))))
    score = over_the_wire(metrics, guesses, scaled)
    truth, answers = (np.float64(each) * [3, 0.01] + [1e8, -5] for each in (scaled, guesses))
    for name, reference in (
        ("rmse", sk.root_mean_squared_error),
        ("mae", sk.mean_absolute_error),
        ("r2", sk.r2_score),
    ):
        each = reference(truth, answers, multioutput="raw_values")
        assert [row[name] for row in score.rows.values()] == pytest.approx(each, rel=1e-6)
        assert score.figures[name] == pytest.approx(each.mean(), rel=1e-6)
    assert (score.baselines["rmse"], score.baselines["r2"]) == (pytest.approx(truth.std(0).mean()), 0)


def test_a_model_with_many_classes_sends_little(random):
    for classes, figures in (300, {"f1", "accuracy"}), (5000, {"accuracy"}):
        labels = random.integers(classes, size=400)
        odds = random.random((400, classes))
        chances, metrics = odds / odds.sum(1, keepdims=True), metrics_for("classification", classes)
        chances[np.arange(200), labels[:200]] = 1
        score = replayed(metrics, chances, labels)
        assert len(encode_score(score)[1]) < 2000
        assert score.figures.keys() & {"f1", "accuracy", "roc_auc"} == figures
        if "f1" in figures:
            assert score.figures["f1"] == pytest.approx(
                sk.f1_score(labels, chances.argmax(1), average="macro")
            )


def test_a_released_device_counts_in_loss_and_accuracy_alone(random):
    labels = random.choice(2, 300)
    new = replayed(BINARY, noisy_chances(random, labels, 2)[:, 1], labels)
    answer, _ = encode_score(new)
    old = decode_score(dataclasses.replace(answer, accuracy=0.0, loss=0.0), b"", BINARY)
    for both in old + new, new + old:
        assert both.figures == pytest.approx(
            new.figures | {"accuracy": new.accuracy / 2, "loss": new.loss / 2}
        )
        assert both.baselines == new.baselines
    assert best_after(None, 1, Evaluation(None, {"old": old}, 1)).summary.beats_baseline is None


@pytest.mark.parametrize("task", ["binary", "regression"])
@pytest.mark.parametrize("spoil", [lambda sums: -sums, lambda sums: 3 * sums + 1, lambda sums: sums * np.nan])
def test_impossible_sums_are_rejected(random, task, spoil):
    metrics = BINARY if task == "binary" else metrics_for(task)
    honest = replayed(metrics, random.random(50), random.choice(2, 50))
    for name in honest.sums:
        parts = ({**honest.parts[0], name: spoil(honest.parts[0][name])}, honest.parts[1])
        with pytest.raises(PeerError):
            decode_score(*encode_score(Score(metrics, honest.sums, parts)), metrics)


JSON = st.recursive(st.none() | st.integers() | st.floats() | st.text(max_size=3), st.lists, max_leaves=6)


@given(st.binary(max_size=20) | st.dictionaries(st.sampled_from(list(BINARY.sizes)), JSON) | JSON)
def test_other_content_is_a_peers_error(content):
    answer, _ = encode_score(replayed(BINARY, [0.2, 0.9], np.array([0, 1])))
    content = content + b"x" if isinstance(content, bytes) else zlib.compress(json.dumps(content).encode())
    with pytest.raises(PeerError):
        decode_score(answer, content, BINARY)


@pytest.mark.parametrize(("task", "share"), [("binary", 0.5), ("binary", 0.05), ("regression", 0.5)])
def test_skill_beats_the_baseline_and_luck_seldom_does(random, task, share):
    metrics = BINARY if task == "binary" else metrics_for(task)

    def verdict(skill):
        labels = np.int32(random.random(600) < share)
        return Summary.of(
            replayed(metrics, noisy_chances(random, labels, 2, skill)[:, 1], labels)
        ).beats_baseline

    assert sum(verdict(0) for _ in range(40)) <= 2
    assert all(verdict(2.5) for _ in range(10))


def test_a_detector_that_never_fires_is_named_however_well_it_ranks():
    labels = np.int32(np.arange(1000) % 25 == 0)
    (warning,) = Summary.of(replayed(BINARY, 0.1 + 0.3 * labels, labels)).warnings
    assert "does not beat its baseline" in warning
    assert "always answers '0'" in warning


def test_a_score_that_swings_between_periods_is_not_trusted(random):
    labels = random.choice(2, 3000)

    def warnings(accuracies, **schema):
        is_right = random.random(3000) < np.repeat(accuracies, 500)
        chances = 0.1 + 0.8 * (labels == is_right)
        return " ".join(Summary.of(replayed(metrics_for("binary", 2, **schema), chances, labels)).warnings)

    assert warnings([0.8] * 6, time="when") == ""
    assert warnings([1, 1, 0.6, 0.9, 0.6, 0.9], time="when").startswith("the score varies too much")
    swings = [1, 0.1, 0.9, 0.2, 1, 0.3]
    assert "does not beat" in warnings(swings, time="when")
    assert warnings(swings) == ""


def test_the_best_of_many_useless_rounds_is_not_reported_as_better_than_chance(random):
    measured, reported = [], []
    for _ in range(12):
        labels, best = random.permutation(100) % 2, None
        for number in range(1, 31):
            best = best_after(best, number, Evaluation(replayed(BINARY, random.random(100), labels)))
        measured.append(best.measured.figures["accuracy"])
        reported.append(best.summary.figures["accuracy"])
    assert np.mean(measured) > 0.58
    assert np.mean(reported) == pytest.approx(0.5, abs=0.035)


def parts(metrics, labels, chances, liar=None):
    scores = {f"c{at}": replayed(metrics, chances[at::4], labels[at::4]) for at in range(4)}
    return Evaluation(None, scores | ({} if liar is None else {"liar": liar})).parts


@pytest.mark.parametrize("targets", [None, {"f1": 0.9}])
def test_with_a_rare_class_the_model_that_detects_it_wins_and_no_one_device_decides(random, targets):
    metrics, labels = metrics_for("binary", 2, targets=targets), np.int32(random.random(2000) < 0.04)
    blind, alert = np.full(2000, 0.3), np.where(labels | (random.random(2000) < 0.06), 0.6, 0.01)
    assert replayed(metrics, blind, labels).accuracy > replayed(metrics, alert, labels).accuracy
    many = np.int32(np.arange(20_000) % 5 == 0)
    perfect, wrong = replayed(metrics, 0.01 + 0.98 * many, many), replayed(metrics, 0.99 - 0.98 * many, many)
    for praise, blame in (None, None), (perfect, wrong):
        worse, better = parts(metrics, labels, blind, praise), parts(metrics, labels, alert, blame)
        assert BestRound(1, worse).is_matched_by(better, asked=5)
        assert not BestRound(1, better).is_matched_by(worse, asked=5)


def test_a_target_counts_only_if_the_baseline_misses_it():
    metrics = RoundMetrics(
        round=1, test_accuracy=0.97, scores={"f1": 0.6, "mae": 2}, baselines={"accuracy": 0.966, "f1": 0}
    )
    reached = [{"accuracy": 0.968}, {"f1": 0.6}, {"mae": 3}, {"accuracy": 0.95, "f1": 0.5}]
    missed = [{"accuracy": 0.95}, {"f1": 0.7}, {"mae": 1}, {"accuracy": 0.968, "f1": 0.7}, {"r2": 0}, {}]
    assert [targets for targets in reached + missed if metrics.is_on_target(targets)] == reached


@pytest.mark.parametrize(
    ("targets", "advice"),
    [({"F1": 0.8}, "did you mean 'f1'"), ({"rmse": 1}, "choose from"), ({"f1": 80}, "at most 1")],
)
def test_a_target_that_cannot_be_met_is_refused(targets, advice):
    with pytest.raises(PocketfedError, match=advice):
        metrics_for("binary", 2, targets=targets).check_targets()


def test_classes_that_come_in_turn_and_differ_in_difficulty_are_no_change_over_time(random):
    labels = np.repeat([0, 1, 2], 1000)
    answers = np.where(random.random(3000) < np.array([1, 0.6, 0.9])[labels], labels, 0)
    metrics = metrics_for("classification", 3, time="when")
    assert Summary.of(replayed(metrics, 0.1 + 0.7 * np.eye(3)[answers], labels)).warnings == []
