"""Fills the templates in assets/. They escape all that they are given, and a page loads nothing else."""

import base64
import hashlib
from pathlib import Path

import jinja2

from pocketfed.pages.history import Column

_ASSETS = Path(__file__).parent / "assets"
_STYLE = (_ASSETS / "page.css").read_text("utf-8")
_SCRIPT = "\n".join((_ASSETS / name).read_text("utf-8") for name in ("page.js", "readout.js", "live.js"))


def content_policy(*, live: bool) -> str:
    """Returns a policy that allows only our own style and script, and a live page's own requests."""
    style, script = (
        base64.b64encode(hashlib.sha256(text.encode()).digest()).decode() for text in (_STYLE, _SCRIPT)
    )
    return (
        f"default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; img-src data:; "
        "base-uri 'none'; form-action 'none'" + "; connect-src 'self'" * live
    )


def render(template: str, *, live: bool = False, **values: object) -> bytes:
    page = _TEMPLATES.get_template(template).render(
        style=_STYLE, script=_SCRIPT, policy=content_policy(live=live), live=live, **values
    )
    return page.encode(errors="replace")


def shortened(name: str, length: int) -> str:
    """Shortens a name in the middle, since names often differ only at one end."""
    half = (length - 1) // 2
    return name if len(name) <= length else f"{name[:half]}…{name[-half:]}"


def _points(x: Column, y: Column) -> str:
    """Returns SVG points in a box of 1,000 by 1,000 whose origin is at the top."""
    return " ".join(
        f"{1000 * a:.0f},{1000 - 1000 * b:.0f}" for a, b in zip(x.tolist(), y.tolist(), strict=True)
    )


def _percent(share: float) -> str:
    return f"{100 * share:.4g}%"


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_ASSETS),
    autoescape=True,
    auto_reload=False,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(percent=_percent, shortened=shortened, thousands="{:,}".format)
_TEMPLATES.globals.update(points=_points, zip=zip)
