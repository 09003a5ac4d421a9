"""The live page of a fleet's run."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from pocketfed.extras import require
from pocketfed.pages.live import live_page


@contextlib.contextmanager
def watched(run: Path, page: str | None) -> Iterator[str | None]:
    """Serve the page on the address `page`, if there is one, and yield the line that announces it."""
    if page is None:
        yield None
        return
    require("server")
    with live_page(run, page) as url:
        yield f"live page: {url}"
