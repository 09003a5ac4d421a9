"""How runs and labels are told apart. Each colour stands out from both the light page and the dark."""

from dataclasses import dataclass

COLOURS = (
    *("#2b7bdb", "#d9640a", "#129a6c", "#cf4fa6", "#8a63e0"),
    *("#a88a00", "#159aae", "#e04848", "#7d8796", "#a56f4a"),
)
TINTS = (
    *("#9cc3f2", "#f5b583", "#8fd9bd", "#eeb0da", "#c8b5f3"),
    *("#e3d27a", "#93d8e3", "#f4a9a9", "#d6b9a3", "#c3c9d2"),
)
_DASHES = ((), (7, 4), (1.5, 3.5), (9, 3, 1.5, 3))


@dataclass(frozen=True)
class Pen:
    """`dashes` are lengths of line and gap, in pixels."""

    number: int
    colour: str
    dashes: tuple[float, ...]


def pens(count: int) -> list[Pen]:
    """A few runs differ in dashes too, so that one that coincides with another does not hide it."""
    run_length = 1 if count <= len(_DASHES) else len(COLOURS)
    return [
        Pen(at, COLOURS[at % len(COLOURS)], _DASHES[at // run_length % len(_DASHES)]) for at in range(count)
    ]
