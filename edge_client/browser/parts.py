"""The page's runtime: Pyodide, NumPy and LiteRT.js, pinned by version and hash, and fetched once."""

import hashlib
import importlib.util
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.files import write_atomically

FOLDER_VARIABLE = "POCKETFED_BROWSER_PARTS"
_WHEEL_OPTIONS = "--no-deps --only-binary :all: --python-version 3.14 --platform pyemscripten_2026_0_wasm32"

log = logging.getLogger("pocketfed")


@dataclass(frozen=True)
class RuntimePart:
    client: str
    requirement: str
    file: str
    sha256: str


PYODIDE = RuntimePart(
    "npm",
    "pyodide@314.0.8",
    "pyodide-314.0.8.tgz",
    "9a52704e0ae5b07aaacb8e4fed9f1658e8024694a078695ea45ac79dee4cefcb",
)
# page/litert.js uses this version's synchronous binding, which is not documented.
LITERT = RuntimePart(
    "npm",
    "@litertjs/core@2.5.3",
    "litertjs-core-2.5.3.tgz",
    "a97660833e9e7e1063c95e12016718881240b14f7438728a2f62785e912d30fd",
)
NUMPY = RuntimePart(
    "pip",
    "numpy==2.6.0",
    "numpy-2.6.0-cp314-cp314-pyemscripten_2026_0_wasm32.whl",
    "25d2d483a1f15de63ea4a840f2ba0995bcf6e752a51394d67d3460632022a7fc",
)
PARTS = PYODIDE, LITERT, NUMPY


def parts_folder() -> Path:
    return Path(os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_path("pocketfed") / "browser")


def read_part(part: RuntimePart) -> bytes:
    """Returns the part's archive. It is fetched if it is missing or damaged."""
    path = parts_folder() / part.file
    with explained(f"cannot get {part.requirement} for the phones' page"):
        if path.is_file() and _is_intact(part, content := path.read_bytes()):
            return content
        if not _is_intact(part, content := _fetch(part)):
            raise PocketfedError(f"what {part.client} fetched does not have the pinned SHA-256 hash")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
        return content


def _is_intact(part: RuntimePart, content: bytes) -> bool:
    return hashlib.sha256(content).hexdigest() == part.sha256


def _fetch(part: RuntimePart) -> bytes:
    """Downloads the archive, and runs nothing from it."""
    remedy = f"or copy {part.file} into {parts_folder()}"
    if part.client == "pip" and importlib.util.find_spec("pip"):
        client = [sys.executable, "-m", "pip"]
    elif program := shutil.which(part.client) or shutil.which(f"{part.client}3"):
        client = [program]
    else:
        raise PocketfedError(f"install {part.client}, {remedy}")
    action = ["pack", "--ignore-scripts"] if part.client == "npm" else ["download", *_WHEEL_OPTIONS.split()]
    log.info("fetching %s with %s", part.requirement, part.client)
    with tempfile.TemporaryDirectory(prefix="pocketfed-") as scratch:
        command = [*client, *action, part.requirement]
        result = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace")
        if result.returncode:
            cause = " ".join(result.stderr.split())
            raise PocketfedError(f"{part.client} failed ({cause:.300}); try again, {remedy}")
        return (Path(scratch) / part.file).read_bytes()


if __name__ == "__main__":
    for each in PARTS:
        read_part(each)
