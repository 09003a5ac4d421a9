"""follow-up.json: a finished simulation's scores on unseen clients, and with personalised models."""

from dataclasses import dataclass
from typing import Literal

from pocketfed.core.errors import explained
from pocketfed.core.files import read_json, to_json, write_atomically
from pocketfed.core.records import Count, Whole
from pocketfed.federated.metrics.summary import Summary, beside_baselines, figure_text
from pocketfed.federated.runs.folder import Run

FOLLOW_UP = "follow-up.json"
_FORMAT: Literal[1] = 1


@dataclass(frozen=True)
class UnseenClients:
    """The score on all the rows of some `clients`, of a second model that was trained without them."""

    clients: tuple[str, ...]
    summary: Summary


@dataclass(frozen=True)
class Personalization:
    """Scores on the validation rows of so many `clients`, of which `adapted` kept a model of their own."""

    clients: Count
    adapted: Whole
    shared: Summary
    personalized: Summary


@dataclass(frozen=True, kw_only=True)
class FollowUp:
    """It holds for the run as it stood after so many `rounds`."""

    format: Literal[1] = _FORMAT
    rounds: Count
    unseen: UnseenClients | None = None
    personalization: Personalization | None = None

    def remarks(self) -> list[str]:
        found = []
        if self.unseen is not None:
            count, summary = len(self.unseen.clients), self.unseen.summary
            verdict = ", no better than the baseline" * (summary.beats_baseline is False)
            found.append(
                f"on {count:,} client{'s' * (count != 1)} never trained on: {summary.text()}{verdict}"
            )
        if (own := self.personalization) is not None and (
            name := own.shared.headline[-1]
        ) in own.shared.figures:
            after = beside_baselines([name], own.personalized.figures, {})
            found.append(f"personalised: {after} (shared {figure_text(name, own.shared.figures[name])})")
        return found


def read_follow_up(run: Run) -> FollowUp | None:
    """None if there is none, or if the run has gone on since."""
    if not (run.path / FOLLOW_UP).exists():
        return None
    found = read_json(FollowUp, run.path / FOLLOW_UP, newest_format=_FORMAT)
    return found if found.rounds == run.checkpoint().rounds_done else None


def write_follow_up(run: Run, found: FollowUp) -> None:
    with explained(f"cannot write to {run.path}"):
        write_atomically(run.path / FOLLOW_UP, to_json(found))
