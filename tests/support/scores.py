from pocketfed.federated.metrics import MetricSet
from pocketfed.federated.metrics.score import Score
from pocketfed.runtime.schema import Schema


def score_of(runtime, weights, examples):
    return Score.of(runtime, weights, examples, MetricSet(runtime.spec, Schema()))
