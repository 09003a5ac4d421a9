"""Every file that the gateway serves: the page, its runtime, and the Python that is installed here."""

import functools
import gzip
import hashlib
import importlib.util
import io
import tarfile
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from pocketfed.broker.gateway import WebFile
from pocketfed.edge_client.browser.parts import LITERT, NUMPY, PYODIDE, RuntimePart, read_part

_LAYERS = ("core", "runtime", "inputs", "federated", "broker", "edge_client")
_PACKAGES = (
    "pocketfed",
    *(f"pocketfed.{layer}" for layer in _LAYERS),
    "paho.mqtt",
    "filelock",
    "platformdirs",
    "tqdm",
)
_PYODIDE_FILES = (
    "pyodide.mjs",
    "pyodide.asm.mjs",
    "pyodide.asm.wasm",
    "python_stdlib.zip",
    "pyodide-lock.json",
)
_LITERT_BUILDS = ("litert_wasm_internal", "litert_wasm_compat_internal")  # With relaxed SIMD, and without.
_NEEDS_TENSORFLOW = ("pocketfed/models", "pocketfed/tff_pipeline")
_UNUSED_IN_NUMPY = {"tests", "f2py", "include", "_examples", "_pyinstaller"}
_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript",
    ".json": "application/json",
    ".mjs": "text/javascript",
    ".svg": "image/svg+xml",
    ".wasm": "application/wasm",
    ".zip": "application/zip",
}


@functools.cache
def site_files() -> dict[str, WebFile]:
    """Returns the files by their path in a URL."""
    page = (Path(__file__).parent / "page").iterdir()
    contents = {path.name: path.read_bytes() for path in page if path.suffix in _MEDIA_TYPES}
    contents |= {"runtime/device.zip": _zipped(_sources()), "runtime/numpy.zip": _zipped(_numpy())}
    contents |= _unpacked(PYODIDE, _PYODIDE_FILES)
    contents |= _unpacked(LITERT, tuple(build + end for build in _LITERT_BUILDS for end in (".js", ".wasm")))
    for build in _LITERT_BUILDS:  # These are classic scripts, which a module worker cannot load.
        contents[f"runtime/{build}.js"] += b"\nexport default ModuleFactory;\n"
    with ThreadPoolExecutor() as pool:
        return dict(zip(contents, pool.map(_web_file, contents, contents.values()), strict=True))


def _web_file(name: str, content: bytes) -> WebFile:
    media_type, etag = _MEDIA_TYPES[PurePosixPath(name).suffix], hashlib.sha256(content).hexdigest()[:32]
    return WebFile(media_type, gzip.compress(content, compresslevel=5, mtime=0), etag)


def _unpacked(part: RuntimePart, names: tuple[str, ...]) -> dict[str, bytes]:
    with tarfile.open(fileobj=io.BytesIO(read_part(part))) as archive:
        return {
            f"runtime/{name}": file.read()
            for member in archive
            if (name := PurePosixPath(member.name).name) in names and (file := archive.extractfile(member))
        }


def _sources() -> Iterator[tuple[str, bytes]]:
    """Only modules, and only from inside packages: a file that a user keeps beside them is not served."""
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        assert spec is not None and spec.origin is not None, package
        yield from _modules(Path(spec.origin).parent, package.replace(".", "/"))


def _modules(folder: Path, name: str) -> Iterator[tuple[str, bytes]]:
    """Unlike `rglob`, this follows links, of which a developer's install is made."""
    for path in sorted(folder.iterdir()):
        if path.suffix == ".py":
            yield f"{name}/{path.name}", path.read_bytes()
        elif (path / "__init__.py").exists() and f"{name}/{path.name}" not in _NEEDS_TENSORFLOW:
            yield from _modules(path, f"{name}/{path.name}")


def _numpy() -> Iterator[tuple[str, bytes]]:
    with zipfile.ZipFile(io.BytesIO(read_part(NUMPY))) as wheel:
        for path in map(PurePosixPath, wheel.namelist()):
            is_needed = path.suffix in (".py", ".so") and _UNUSED_IN_NUMPY.isdisjoint(path.parts)
            if is_needed or path.name == "LICENSE.txt":
                yield str(path), wheel.read(str(path))


def _zipped(files: Iterator[tuple[str, bytes]]) -> bytes:
    """An archive that depends only on its content. It is gzipped as a whole, for the browser to inflate."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in dict(files).items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()
