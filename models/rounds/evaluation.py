"""Scoring a round's model: on the server's test set, or on the rows that clients hold back."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from pocketfed.models.plan.manifest import Manifest
from pocketfed.models.plan.runtime import Score
from pocketfed.models.rounds.randomness import sample


@dataclass(frozen=True)
class Evaluation:
    score: Score | None = None
    client_accuracies: tuple[float, ...] = ()

    @classmethod
    def of(cls, on_server: Score | None, on_clients: Collection[Score]) -> "Evaluation":
        """The server's test set gives the score where there is one; the clients give the spread."""
        scored = [score for score in on_clients if score.count]
        accuracies = tuple(score.accuracy for score in scored if score.accuracy is not None)
        return cls(on_server or (combined(scored) if scored else None), accuracies)


def evaluators(manifest: Manifest, eligible: Collection[str], round_number: int) -> list[str]:
    """Who scores this round's model on held-back rows: under privacy nobody, as a score tells on a device."""
    if not manifest.schema.holds_back or manifest.settings.privacy.is_on:
        return []
    settings = manifest.settings
    return sample(eligible, settings.fleet.evaluators, "evaluators", settings.training.seed, round_number)


def combined(scores: Iterable[Score]) -> Score:
    """The score of all the examples together."""
    parts = [score for score in scores if score.count]
    count = sum(score.count for score in parts)
    loss = sum(score.loss * score.count for score in parts) / max(count, 1)
    if not parts or parts[0].accuracy is None:
        return Score(loss, None, count)
    correct = sum((score.accuracy or 0.0) * score.count for score in parts)
    return Score(loss, min(1.0, correct / count), count)
