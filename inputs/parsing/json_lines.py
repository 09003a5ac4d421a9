"""Reads JSON Lines as a table, with a column for each key."""

import json
from collections.abc import Iterator

_MAX_NESTING = 16


def cells_of(line: str) -> dict[str, str] | None:
    """Returns an object's values as cells, named like accel.x and gyro.0, or None if it is no object."""
    try:
        record = json.loads(line.strip("\ufeff \t\n"), parse_float=str, parse_int=str, parse_constant=str)
        return dict(_flattened(record, "", _MAX_NESTING)) if isinstance(record, dict) else None
    except (ValueError, RecursionError):
        return None


def _flattened(value: object, name: str, depth: int) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list):
        if not depth:
            raise RecursionError
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flattened(item, f"{name}.{key}" if name else str(key), depth - 1)
    else:
        yield name, value if isinstance(value, str) else "" if value is None else str(value).lower()
