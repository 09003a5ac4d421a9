"""Composes the commented experiment.toml that `init` writes."""

import json
import os
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path

from pocketfed.starter.findings import Findings
from pocketfed.starter.recipes import Recipe

_MOST_EPOCHS = 5
_COMMENT_COLUMN = 28

_DATA_COMMENTS = {
    "path": "a sample to simulate with; devices bring their own data of this form",
    "test_path": "scored after each round, and never trained on",
    "label": "the column to predict",
    "label_from": "the name of the file, or of its folder, is the label",
    "name_pattern": "the parts of a file's name: {label}, {client}, and * for the rest",
    "columns": "the names of the columns, for files with no header",
    "encoding": "of every file, on devices too",
    "sample_rate": "recordings are brought to this rate; model.py must agree",
    "duration": "and to so many seconds",
    "client": "the column that says whose row it is",
    "per_client": "each file or folder inside path is one client's",
    "decimal": "for numbers such as 1,234 that could be read either way",
    "time": "when each row was recorded",
    "date_order": "for dates such as 03/04/2026",
    "window": "the readings in one example; model.py must agree",
    "period": "the time between readings, to which every device's are brought",
    "horizon": "how many readings ahead to forecast",
    "bins": "each number is encoded between so many quantiles; model.py must agree",
    "pool_below": "rarer category values share one input, and stay out of the plan",
    "block": "the length of a validation block: in seconds, or rows if there is no time",
    "scaling": "none, pixels (0 to 255 becomes 0 to 1), or standard (mean 0, deviation 1)",
    "image_size": "images are scaled and cropped to this square; model.py must agree",
    "partition": "iid, shards or dirichlet: how the simulation deals the sample out",
    "clients": "",
}


def experiment_text(findings: Findings, recipe: Recipe, folder: Path) -> str:
    sizes = findings.federation.sizes.values()
    epochs = min(max(round(recipe.steps * recipe.batch_size / statistics.median(sizes)), 1), _MOST_EPOCHS)
    is_touchy = findings.task == "regression" and recipe.server_rate is None
    rate = recipe.learning_rate / 5 if is_touchy else recipe.learning_rate
    weights = findings.class_weights
    lines = [
        "# Paths are relative to this file.",
        "\n[model]",
        _line("file", "model.py:build"),
        _line("task", findings.task),
        "\n[data]",
        *_data_lines(findings, folder),
        "\n[training]",
        _line("rounds", recipe.rounds),
        _line(
            "fraction",
            min(float(f"{recipe.cohort / len(sizes):.1g}"), 1.0),
            "C: the share of clients in a round",
        ),
        _line("epochs", epochs, "E: passes over a client's data in a round"),
        _line("batch_size", recipe.batch_size, 'B, or "full"'),
        *([_line("optimizer", recipe.optimizer, "on clients")] if recipe.optimizer else []),
        _line("learning_rate", round(rate, 6), "lower it if the loss jumps about or grows"),
        _line("learning_rate_decay", 0.99, "multiplies the rate after each round"),
        *([_line("class_weight", weights, 'or "balanced", which is stronger')] if weights else []),
        _line("seed", 0),
        "\n[server]",
        _line(
            "optimizer",
            "adam" if recipe.server_rate else "momentum",
            "sgd (plain FedAvg), momentum, adam or yogi",
        ),
        *(
            [_line("learning_rate", recipe.server_rate, "for adam; remove it with sgd or momentum")]
            if recipe.server_rate
            else []
        ),
        "\n[fleet]",
        "# " + _line("min_devices", len(sizes), "`serve` starts once so many have joined"),
        "\n[compression]",
        _line("level", "safe", "none, safe or max"),
    ]
    return "\n".join(lines) + "\n"


def _data_lines(findings: Findings, folder: Path) -> Iterator[str]:
    data, choices = findings.data, findings.choices
    for key, comment in _DATA_COMMENTS.items():
        if value := getattr(data, key):
            yield _line(key, _relative(value, folder) if key.endswith("path") else value, comment)
    yield _line("holdout", findings.federation.schema.holdout, "the share that each client keeps for scoring")
    yield from _list_lines(
        "drop", dict.fromkeys(data.drop, "") | choices.drop, "columns that the model ignores"
    )
    if data.missing:
        yield _line("missing", data.missing, "values that stand for a missing cell")
    yield from _list_lines("categories", choices.categories, "columns of numbers to read as words")


def _list_lines(key: str, reasons: Mapping[str, str], comment: str) -> Iterator[str]:
    if reasons:
        yield _commented(f"{key} = [", comment)
        yield from (_commented(f"    {_value(name)},", why and f"it {why}") for name, why in reasons.items())
        yield "]"


def _relative(path: str, folder: Path) -> str:
    """Relative where the two lie close together, so that they can be moved together."""
    target, base = Path(path).parent.resolve() / Path(path).name, folder.resolve()
    is_near = any(target.is_relative_to(parent) for parent in (base, *base.parents[:-1][:2]))
    return Path(os.path.relpath(target, base) if is_near else target).as_posix()


def _line(key: str, value: object, comment: str = "") -> str:
    return _commented(f"{key} = {_value(value)}", comment)


def _commented(text: str, comment: str) -> str:
    return f"{text:{_COMMENT_COLUMN - 2}}  # {comment}" if comment else text


def _value(value: object) -> str:
    """JSON's scalars are TOML's, except that TOML also wants the delete character escaped."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_value(key)} = {_value(item)}" for key, item in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
