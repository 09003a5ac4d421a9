"""Scoring a round's model: on the server's test set, or on the rows that clients hold back."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from pocketfed.core.randomness import sample
from pocketfed.federated.aggregator import Limits
from pocketfed.federated.aggregators.bounds import most_examples
from pocketfed.federated.best_round import SERVER, ClientScore
from pocketfed.runtime.manifest import Manifest
from pocketfed.runtime.signatures import Score


@dataclass(frozen=True)
class Evaluation:
    """`parts` are what `score` is made of. They came from some of `asked` clients, or from the server."""

    score: Score | None = None
    client_accuracies: tuple[float, ...] = ()
    parts: tuple[ClientScore, ...] = ()
    asked: int = 0

    @classmethod
    def of(
        cls,
        manifest: Manifest,
        limits: Limits,
        on_server: Score | None,
        on_clients: Mapping[str, Score],
        *,
        asked: int,
    ) -> "Evaluation":
        """The server's test set gives the score where there is one; the clients give the spread."""
        most = most_examples(limits.scale) * math.prod(manifest.model.label_shape)
        scores = {  # In order, so that the order of arrival leaves no trace in a sum.
            client: dataclasses.replace(score, count=min(score.count, most))
            if manifest.settings.fleet.bounds
            else score
            for client, score in sorted(on_clients.items())
            if score.count
        }
        accuracies = tuple(score.accuracy for score in scores.values() if score.accuracy is not None)
        if on_server is not None:
            scores, asked = {SERVER: on_server}, 1
        parts = tuple(ClientScore(client, **vars(score)) for client, score in scores.items())
        return cls(on_server or (combined(scores.values()) if scores else None), accuracies, parts, asked)


def evaluators(manifest: Manifest, limits: Limits, eligible: Collection[str], round_number: int) -> list[str]:
    """Who scores this round's model on held-back rows: under privacy nobody, as a score tells on a device."""
    if not manifest.schema.holds_back or manifest.settings.privacy.is_on:
        return []
    settings, trusted = manifest.settings, set(eligible) - set(limits.rejected)
    return sample(trusted, settings.fleet.evaluators, "evaluators", settings.training.seed, round_number)


def combined(scores: Iterable[Score]) -> Score:
    """The score of all the examples together."""
    parts = [score for score in scores if score.count]
    count = sum(score.count for score in parts)
    loss = sum(score.loss * score.count for score in parts) / max(count, 1)
    if not parts or parts[0].accuracy is None:
        return Score(loss, None, count)
    correct = sum((score.accuracy or 0.0) * score.count for score in parts)
    return Score(loss, min(1.0, correct / count), count)
