"""Turns a phone's motion readings into rows of the table that a windowed plan expects."""

import csv
import io
import re
from collections.abc import Sequence

from pocketfed.core.errors import PocketfedError
from pocketfed.inputs.parsing.categories import as_cell
from pocketfed.runtime.schema import Schema

# A reading is its Unix time, and then x, y and z of each of these; see page/motion.js.
_SENSORS = (
    r"|a|acc|accel|acceleration|accelerometer",  # With gravity, in m/s².
    r"(lin|linear|user)(acc|accel|acceleration)?",  # Without.
    r"g|w|gyr|gyro|gyroscope|rotation|rotationrate",  # In rad/s.
)

Reading = Sequence[float | None]


def _position(column: str) -> int | None:
    """Where in a reading the column's value is, if its name is that of a sensor and an axis."""
    name = re.sub(r"[^a-z0-9]", "", column.lower())
    for at, sensor in enumerate(_SENSORS):
        if found := re.fullmatch(f"(?:{sensor})(?P<last>[xyz])|(?P<first>[xyz])(?:{sensor})", name):
            return 1 + 3 * at + "xyz".index(found["last"] or found["first"])
    return None


def why_not_sensed(schema: Schema) -> str | None:
    """Returns why a phone's sensors cannot supply this plan's inputs, or None if they can."""
    if schema.kind != "signal":
        return "this model does not read motion"
    if unknown := [column.name for column in schema.numbers if _position(column.name) is None]:
        return f"this model reads {unknown[0]!r}, which is not one of a phone's motion sensors"
    if len(schema.time) != 1:
        return "this model does not say how often it takes a reading"
    return None


def as_rows(readings: Sequence[Reading], schema: Schema) -> list[dict[str, object]]:
    if reason := why_not_sensed(schema):
        raise PocketfedError(reason)
    positions = {schema.time[0]: 0} | {column.name: _position(column.name) or 0 for column in schema.numbers}
    for name, at in positions.items():
        if readings and all(reading[at] is None for reading in readings):
            raise PocketfedError(f"this phone has no sensor for {name!r}, which the model reads")
    return [{name: reading[at] for name, at in positions.items()} for reading in readings]


def as_table(readings: Sequence[Reading], label: str, schema: Schema) -> bytes:
    """A recording as a CSV file. A plan without classes takes no `label`."""
    rows = as_rows(readings, schema)
    labels = {schema.label: as_cell(label)} if schema.label_names else {}
    writer = csv.DictWriter(text := io.StringIO(), [*rows[0], *labels], lineterminator="\n")
    writer.writeheader()
    writer.writerows(row | labels for row in rows)
    return text.getvalue().encode()
