"""Gathers what a report says about its runs, names them, and writes the report's folder."""

import hashlib
import json
import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.files import write_atomically
from pocketfed.core.records import plain
from pocketfed.core.settings import Settings
from pocketfed.federated.metrics import figure_of
from pocketfed.federated.metrics.base import Figures
from pocketfed.federated.metrics.summary import beside_baselines
from pocketfed.federated.runs.folder import ClientMix, Run
from pocketfed.pages.charts import BYTES, SECONDS, Chart, Series, Unit, charts, pens
from pocketfed.pages.delivered import Delivered, delivered
from pocketfed.pages.history import History, column_of
from pocketfed.pages.label_mix import LabelMix, label_mix
from pocketfed.pages.markup import shortened
from pocketfed.pages.winner import Winner, winner
from pocketfed.sweeps.summary import PROBLEM_KEYS

Table = dict[str, list[str | None]]
_MOST_SETTINGS = 4
_SHORT = {
    "training.fraction": "C",
    "training.epochs": "E",
    "training.batch_size": "B",
    "training.learning_rate": "rate",
    "training.learning_rate_decay": "decay",
    "server.learning_rate": "server rate",
    "compression.level": "compression",
    "model.name": "model",
    "model.file": "model",
    "data.name": "data",
    "data.path": "data",
}
# These say when a run stops or is scored, or where it finds things, rather than how it learns.
_INCIDENTAL = (
    *("training.rounds", "training.target_accuracy", "training.target", "training.evaluate_every"),
    *("data.dir", "fleet.min_devices", "fleet.heartbeat"),
)

Flat = Mapping[str, str]
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_OLD_FILE_LIST = ".pocketfed-report.json"  # Version 0.1.0 listed its files' hashes here, and signed none.


@dataclass(frozen=True)
class ReportContent:
    """All that the page shows. A table has, under each heading, one cell for each run."""

    runs: list[Series]
    summary: Table
    winner: Winner | None
    models: list[tuple[Series, Delivered]]
    charts: list[Chart]
    mixes: list[LabelMix]
    differences: Table
    shared: dict[str, str]


def compare(
    runs: Sequence[Run], names: Sequence[str] | None, floor: float | None, target: Figures | None = None
) -> ReportContent:
    """A `target` takes the place of the runs' own."""
    manifests = [run.manifest() for run in runs]
    settings = [manifest.settings for manifest in manifests]
    flat = [flattened(each) for each in settings]
    names = names or run_names([run.path for run in runs], flat)
    series = [
        Series(name, pen, History(run.path))
        for run, name, pen in zip(runs, names, pens(len(runs)), strict=True)
    ]
    for name in target or {}:
        if not any(each.history.has(column_of(name)) for each in series):
            raise PocketfedError(f"no run has measured {name}; give --target a score that the report draws")
    rows, models, summaries = [], [], []
    holders: dict[tuple[tuple[ClientMix, ...], tuple[str, ...]], list[str]] = {}
    for run, manifest, each in zip(runs, manifests, series, strict=True):
        record = run.record()
        row = figures(each.history, target or manifest.settings.training.targets)
        if (model := delivered(run)) is not None:
            models.append((each, model))
            name = model.summary.headline[-1]  # The highest of many rounds' scores would flatter the model.
            row |= {
                "best": None,
                "delivered": beside_baselines([name], model.summary.figures, model.summary.baselines),
            }
        summaries.append(model.summary if model else None)
        rows.append({"delivered": None, **row, "kind": record.kind})
        if record.label_mix:
            holders.setdefault((record.label_mix, manifest.schema.label_names), []).append(each.name)
    targets = {tuple(each.training.targets.items()) for each in settings} - {()}
    aim = target or (dict(targets.pop()) if len(targets) == 1 else {})
    varied = differing(flat)
    is_one_problem = not set(varied) & set(PROBLEM_KEYS)
    chosen = {key for each in settings for key in flattened(each, skip_defaults=True)}
    return ReportContent(
        runs=series,
        summary={
            key.replace("_", " ").capitalize(): [row[key] for row in rows]
            for key in rows[0]
            if any(row[key] for row in rows)
        },
        winner=winner([each.history for each in series], summaries, aim) if is_one_problem else None,
        models=models,
        charts=charts(series, targets=aim, floor=floor),
        mixes=[label_mix(clients, labels, held_by) for (clients, labels), held_by in holders.items()],
        differences={key: [each.get(key) for each in flat] for key in varied},
        shared={
            key: value
            for key, value in flat[0].items()
            if key not in varied and (key in chosen or key.startswith("training."))
        },
    )


def figures(history: History, targets: Figures) -> dict[str, str | None]:
    """Returns a run's row of the summary table. What it did not measure is None."""

    def latest(name: str, form: str) -> str | None:
        return None if (value := history.latest(name)) is None else format(value, form)

    def total(name: str, unit: Unit) -> str | None:
        return None if not history or (value := history.total(name)) is None else unit.text(value)

    reached = None
    is_by_accuracy = history.has("test_accuracy") and history.headline in ((), ("accuracy",))
    if targets and any(history.has(column_of(name)) for name in targets):
        first = history.reached(targets)
        reached = ", ".join(
            f"{100 * value:g}%" if name == "accuracy" else f"{figure_of(name).title} {value:g}"
            for name, value in targets.items()
        ) + (" not reached" if first is None else f" in round {first:,}")
    return {
        "accuracy": latest("test_accuracy", ".2%"),
        "best": f"{np.nanmax(history['test_accuracy']):.2%}" if is_by_accuracy else None,
        "target": reached,
        "test_loss": latest("test_loss", ".4g"),
        "training_loss": None if history.has("test_loss") else latest("train_loss", ".4g"),
        "epsilon": latest("epsilon", ".3g"),
        "rounds": f"{len(history):,}",
        "uploaded": total("bytes_up", BYTES),
        "downloaded": total("bytes_down", BYTES),
        "time": total("seconds", SECONDS),
    }


def flattened(settings: Settings, *, skip_defaults: bool = False) -> dict[str, str]:
    """Returns the text of each setting that has a value, by its dotted key."""
    return {
        f"{table}.{key}": _text(value)
        for table, keys in plain(settings, skip_defaults=skip_defaults).items()
        for key, value in (keys or {}).items()
        if value not in (None, [])
    }


def differing(settings: Sequence[Flat]) -> list[str]:
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if len({each.get(key) for each in settings}) > 1]


def run_names(paths: Sequence[Path], settings: Sequence[Flat]) -> list[str]:
    """Names each run by its folder and the first few settings that differ, as in "run2 (E=5, B=10)"."""
    keys = [key for key in differing(settings) if key not in _INCIDENTAL] or differing(settings)
    labels = {key: _SHORT.get(key, key.partition(".")[2]) for key in keys[:_MOST_SETTINGS]}
    names = []
    for folder, own in zip(_shortest_distinct(paths), settings, strict=True):
        details = [f"{label}={shortened(own[key], 30)}" for key, label in labels.items() if key in own]
        names.append(f"{folder} ({', '.join(details)})" if details else folder)
    return names


def _shortest_distinct(paths: Sequence[Path]) -> list[str]:
    parts = [path.resolve().parts for path in paths]
    names = []
    for own in parts:
        depth = 1
        while any(other != own and other[-depth:] == own[-depth:] for other in parts):
            depth += 1
        names.append(Path(*own[-depth:]).as_posix().encode(errors="replace").decode())
    return names


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def replace_report(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes `files` in place of an earlier report's. No other file is overwritten or deleted.

    Each file ends in a checksum of its name and content, so an edited or renamed one is the user's.
    """
    with explained(f"cannot write a report to {folder}"):
        if folder.exists() and not folder.is_dir():
            raise PocketfedError("it is a file; a report is a folder")
        earlier = {path.name for path in (*folder.glob("*.html"), *folder.glob("*.png")) if _is_ours(path)}
        for name in files:
            if name not in earlier and os.path.lexists(folder / name):
                raise PocketfedError(f"its {name} is not as an earlier report left it; choose another --out")
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            body = content.removesuffix(_PNG_END)
            write_atomically(folder / name, body + _ending(name, body))
        for name in *(earlier - set(files)), _OLD_FILE_LIST:
            (folder / name).unlink(missing_ok=True)


def _ending(name: str, body: bytes) -> bytes:
    """Returns the checksum as an HTML comment, or as a PNG's text chunk and end."""
    digest = hashlib.sha256(os.fsencode(name) + body).hexdigest().encode()
    if name.endswith(".html"):
        return b"<!-- pocketfed %s -->\n" % digest
    chunk = b"tEXtpocketfed\0" + digest
    return (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) + _PNG_END


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file() or not os.access(path, os.R_OK):
        return False
    content, old_list = path.read_bytes(), path.with_name(_OLD_FILE_LIST)
    listed = old_list.read_text(errors="replace") if old_list.exists() else ""
    if f'"{path.name}"' in listed and hashlib.sha256(content).hexdigest() in listed:
        return True
    return content.endswith(_ending(path.name, content[: -len(_ending(path.name, b""))]))
