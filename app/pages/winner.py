"""Picks the run that a report's summary names as the best."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pocketfed.federated.metrics import figure_of, merit
from pocketfed.federated.metrics.base import Figures
from pocketfed.federated.metrics.summary import Summary, figure_text
from pocketfed.pages.history import History, column_of


class Winner(NamedTuple):
    """`reason` follows the name of the run, which is the one `at` that place in the report."""

    at: int
    reason: str


def winner(
    histories: Sequence[History], delivered: Sequence[Summary | None], targets: Figures
) -> Winner | None:
    """The first run to meet `targets`, or else the one with the best score. Runs must share their problem."""
    scores, name = _scores(histories, delivered, targets)
    if len(scores) < 2:
        return None
    reached = {at: number for at in scores if targets and (number := histories[at].reached(targets))}
    best = min(reached or scores, key=lambda at: (reached.get(at, 0), -merit(name, scores[at])))
    if reached:
        reason, equals = (
            f"reaches the target first, in round {reached[best]:,}",
            [*reached.values()].count(reached[best]),
        )
    else:
        texts = [figure_text(name, score) for score in scores.values()]
        text = figure_text(name, scores[best])
        reason, equals = f"has the best {figure_of(name).title}, {text}", texts.count(text)
    others = "another run does" if equals == 2 else f"{equals - 1:,} other runs do"
    return Winner(best, reason if equals == 1 else f"{reason}, as {others}")


def _scores(
    histories: Sequence[History], delivered: Sequence[Summary | None], targets: Figures
) -> tuple[dict[int, float], str]:
    """Each run's score, and its name. It is the delivered model's if all have one, else the best round's."""
    usual = "accuracy" if any(each.has("test_accuracy") for each in histories) else "loss"
    name = [*targets, *(each.headline[-1] for each in histories if each.headline), usual][0]
    scored = {at: each[column_of(name)] for at, each in enumerate(histories) if each.has(column_of(name))}
    models = {at: model.figures[name] for at in scored if (model := delivered[at]) and name in model.figures}
    if len(models) == len(scored):
        return models, name
    return {at: float(column[np.nanargmax(merit(name, 1) * column)]) for at, column in scored.items()}, name
