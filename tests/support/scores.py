import numpy as np
import pytest
from sklearn import metrics as sk

from pocketfed.core.arrays import Examples
from pocketfed.federated.metrics import MetricSet
from pocketfed.federated.metrics.score import Score
from pocketfed.runtime.model_spec import ModelSpec
from pocketfed.runtime.schema import Schema


def score_of(runtime, weights, examples):
    return Score.of(runtime, weights, examples, MetricSet(runtime.spec, Schema()))


class Replay:
    """Stands in for a runtime whose predictions are its inputs, to test what is made of them."""

    def __init__(self, spec):
        self.spec = spec

    def evaluate(self, weights, examples):
        x, y = examples.x, examples.y
        if self.spec.task == "regression":
            loss, correct = ((x - y) ** 2).reshape(len(y), -1).sum(1), np.zeros(len(y))
        else:
            chances = np.column_stack([1 - x, x]) if self.spec.task == "binary" else x
            loss, correct = -np.log(chances[np.arange(len(y)), y] + 1e-30), chances.argmax(1) == y
        return {"loss": loss, "correct": correct, "predictions": x}


def metrics_for(task, classes=None, label_shape=(), *, targets=None, **schema):
    spec = ModelSpec(tensors=(), task=task, input_shape=(1,), label_shape=label_shape, classes=classes)
    return MetricSet(spec, Schema(**schema), targets)


def replayed(metrics, predictions, labels):
    return Score.of(Replay(metrics.spec), None, Examples(np.float32(predictions), labels), metrics)


def noisy_chances(random, labels, classes, skill=2.0):
    odds = np.exp(skill * np.eye(classes)[labels] + random.normal(size=(len(labels), classes)))
    return np.float32(odds / odds.sum(1, keepdims=True))


def by_scikit_learn(labels, chances):
    """The figures for two classes, of which the second is positive, or for more."""
    answers, is_binary = chances.argmax(1), chances.shape[1] == 2
    average = "binary" if is_binary else "macro"
    means = sk.precision_recall_fscore_support(labels, answers, average=average, zero_division=0)
    truth, ranks = (labels, chances[:, 1]) if is_binary else (np.eye(chances.shape[1])[labels], chances)
    return {
        "accuracy": pytest.approx(sk.accuracy_score(labels, answers), rel=1e-5),
        "balanced_accuracy": pytest.approx(sk.balanced_accuracy_score(labels, answers), rel=1e-5),
        "loss": pytest.approx(sk.log_loss(labels, chances), rel=1e-4),
        **{k: pytest.approx(v, rel=1e-5) for k, v in zip(("precision", "recall", "f1"), means, strict=False)},
        "roc_auc": pytest.approx(sk.roc_auc_score(truth, ranks), abs=0.001),
        "average_precision": pytest.approx(sk.average_precision_score(truth, ranks), abs=0.01),
    }
