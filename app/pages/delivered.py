"""What a report says of the model that a run delivers."""

from dataclasses import dataclass

from pocketfed.cli.scores import Rows, caption, confusion_table, figures_table, rows_table
from pocketfed.federated.metrics.summary import Summary
from pocketfed.federated.runs.folder import CHECKPOINT, Run
from pocketfed.federated.runs.follow_up import read_follow_up

_SHADES = 5


@dataclass(frozen=True)
class Delivered:
    """`shades` has, for each count of `confusion`, its share of its row in fifths."""

    round: int
    summary: Summary
    warnings: list[str]
    notes: list[str]
    figures: Rows
    rows: Rows
    confusion: Rows
    shades: list[list[int]]


def delivered(run: Run) -> Delivered | None:
    """None if no round has been scored, or if an earlier release scored the best."""
    best = run.checkpoint().progress.best if (run.path / CHECKPOINT).exists() else None
    if best is None or (summary := best.summary) is None:
        return None
    columns, warnings, notes = {"Model": summary}, summary.warnings, [caption(summary)]
    if summary != best.measured:
        notes.append("The model's figures leave out what it owes to being picked as the best of many rounds.")
    follow_up = read_follow_up(run)
    if follow_up and follow_up.unseen:
        columns["Unseen clients"] = follow_up.unseen.summary
        count = len(follow_up.unseen.clients)
        notes.append(f"The unseen clients ({count:,}) were left out of a second training, and then scored.")
        if follow_up.unseen.summary.beats_baseline is False:
            warnings.append("on clients that it never trained on, the model does not beat its baseline")
    if follow_up and (own := follow_up.personalization):
        columns["Personalised"] = own.personalized
        notes.append(f"{own.adapted:,} of {own.clients:,} clients do better with a personalised model.")
    shades = [[round(_SHADES * count / max(1, sum(row))) for count in row] for row in summary.confusion]
    tables = figures_table(columns), rows_table(summary), confusion_table(summary)
    return Delivered(best.round, summary, warnings, notes, *tables, shades)
