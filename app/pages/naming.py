"""Names for runs that are drawn together: the folder's, and then the settings that it does not tell."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pocketfed.core.records import plain
from pocketfed.core.settings import Settings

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
    *("training.rounds", "training.target_accuracy", "training.evaluate_every"),
    *("data.dir", "fleet.min_devices", "fleet.heartbeat"),
)

Flat = Mapping[str, str]


def flattened(settings: Settings, *, skip_defaults: bool = False) -> dict[str, str]:
    """The text of each setting that has a value, by its dotted key."""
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
    folders = _shortest_distinct(paths)
    keys = [key for key in differing(settings) if key not in _INCIDENTAL] or differing(settings)
    runs = list(zip(folders, settings, strict=True))
    untold = [
        key
        for key in _most_telling(keys, settings)
        if not all(_tells(folder, key, each[key]) for folder, each in runs if key in each)
    ]
    details = [
        ", ".join(f"{_short(key)}={shortened(each[key], 30)}" for key in untold if key in each)
        for each in settings
    ]
    return [f"{name} ({detail})" if detail else name for name, detail in zip(folders, details, strict=True)]


def shortened(name: str, length: int) -> str:
    """Cut from the middle, since names often differ only at one end."""
    half = (length - 1) // 2
    return name if len(name) <= length else f"{name[:half]}…{name[-half:]}"


def in_numeric_order(name: str) -> str:
    """A sort key that puts phone-2 before phone-10, and rate=0.05 before rate=0.1."""
    return re.sub(r"(?<![\d.])\d+", lambda digits: digits[0].zfill(20), name)


def _shortest_distinct(paths: Sequence[Path]) -> list[str]:
    parts = [path.resolve().parts for path in paths]
    names = []
    for own in parts:
        depth = 1
        while any(other != own and other[-depth:] == own[-depth:] for other in parts):
            depth += 1
        names.append(Path(*own[-depth:]).as_posix().encode(errors="replace").decode())
    return names


def _most_telling(keys: list[str], settings: Sequence[Flat]) -> list[str]:
    """Where there are too many, those are kept that tell the most runs apart."""
    chosen: list[str] = []

    def told_apart(key: str) -> int:
        return len({tuple(map(each.get, [*chosen, key])) for each in settings})

    for _ in range(min(len(keys), _MOST_SETTINGS)):
        chosen.append(max((key for key in keys if key not in chosen), key=told_apart))
    return sorted(chosen, key=keys.index)


def _tells(folder: str, key: str, value: str) -> bool:
    """A word speaks for itself, as in "cnn-shards". A number needs its key, as in "E5" or "epochs=5"."""
    keys = "|".join(re.escape(name) for name in (_short(key), key.partition(".")[2]))
    numbers = re.findall(rf"(?<![a-z])(?:{keys})[ =_-]?(\d+(?:\.\d+)?(?:e-\d+)?)", folder, re.IGNORECASE)
    if value[:1].isdigit() and numbers:
        return any(value in (number, _text(float(number))) for number in numbers)
    word = rf"(?<![a-z])(?:{keys})?{re.escape(value)}(?![a-z])"
    return any(map(str.isalpha, value)) and bool(re.search(word, folder, re.IGNORECASE))


def _short(key: str) -> str:
    return _SHORT.get(key, key.partition(".")[2])


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
