"""Packs an experiment's files and a run as zip archives, for a worker that does not share our disk."""

import contextlib
import io
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from filelock import FileLock, Timeout

from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.experiment import Experiment
from pocketfed.core.files import new_folder, write_atomically
from pocketfed.core.settings import Settings
from pocketfed.federated.runs.folder import CHECKPOINT, LOCK, METRICS, PLAN, RECORD, WEIGHTS
from pocketfed.sweeps.results import DIVERGED

MAX_ARCHIVE_BYTES = 2**30
# What a model's file may import or load. Its other neighbours stay here, since they could be keys.
_MODEL_SUFFIXES = (".py", ".h5", ".keras")
# In the order in which a run commits them, so that being cut short loses nothing.
_RUN_FILES = (RECORD, METRICS, CHECKPOINT, WEIGHTS, DIVERGED)

Sources = tuple[tuple[str, Path], ...]  # Each setting that names a file or folder, and where that is.


def sources_of(experiment: Experiment) -> Sources:
    model, data = experiment.settings.model, experiment.settings.data
    named = {
        "model.file": model.file and model.source[0],
        "data.dir": data.dir,
        "data.path": data.path,
        "data.test_path": data.test_path,
    }
    return tuple((key, experiment.locate(path).absolute()) for key, path in named.items() if path is not None)


def relocated(experiment: Experiment) -> Settings:
    """Returns the settings with paths into the unpacked inputs. File names stay, since a run records them."""
    paths = {key: f"{key}/{path.name}" for key, path in sources_of(experiment)}
    if file := (model := experiment.settings.model).file:
        paths["model.file"] += file.removeprefix(model.source[0])
    return experiment.changed(paths).settings


def pack_inputs(sources: Sources) -> bytes:
    files: dict[str, Path] = {}
    for key, path in sources:
        with explained(f"{key}: {path}"):
            is_folder = path.is_dir()
            found = list(_visible_files(path)) if is_folder else [path]
            path.stat()
            if key == "model.file":
                found += [file for file in path.parent.iterdir() if file.suffix in _MODEL_SUFFIXES]
                for package in path.parent.glob("*/__init__.py"):
                    found += package.parent.rglob("*.py")
        files |= {f"{key}/{file.relative_to(path.parent).as_posix()}": file for file in found}
    return _zipped(files, "the experiment's files")


def pack_run(folder: Path) -> bytes:
    files = [*(folder / name for name in _RUN_FILES), *(folder / PLAN).glob("[!.]*")]
    begun = [file for file in files if file.is_file() and (folder / CHECKPOINT).exists()]
    return _zipped({file.relative_to(folder).as_posix(): file for file in begun}, str(folder))


def unpack(content: bytes, folder: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        archive.extractall(folder)


def update_run(content: bytes, folder: Path) -> None:
    """Bring our copy of a run up to a worker's."""
    if not (folder / RECORD).exists():
        with new_folder(folder) as draft:
            unpack(content, draft)
        return
    with zipfile.ZipFile(io.BytesIO(content)) as archive, _writing(folder):
        names = archive.namelist()
        plan = [f"{PLAN}/{Path(name).name}" for name in names if name.startswith(f"{PLAN}/")]
        (folder / PLAN).mkdir(exist_ok=True)
        for name in *plan, *_RUN_FILES:
            if name in names:
                write_atomically(folder / name, archive.read(name))


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    with explained(f"cannot write to {folder}"):
        try:
            with FileLock(folder / LOCK, timeout=0.5):
                yield
        except Timeout:
            raise PocketfedError("another pocketfed process is writing this run") from None


def _visible_files(folder: Path) -> Iterator[Path]:
    for entry in folder.iterdir():
        if not entry.name.startswith("."):
            yield from _visible_files(entry) if entry.is_dir() else [entry]


def _zipped(files: Mapping[str, Path], what: str) -> bytes:
    buffer = io.BytesIO()
    with explained(f"cannot send {what}"), zipfile.ZipFile(buffer, "w", strict_timestamps=False) as archive:
        if sum(file.stat().st_size for file in files.values()) > MAX_ARCHIVE_BYTES:
            raise PocketfedError(f"a cluster is sent at most {MAX_ARCHIVE_BYTES // 2**30} GB")
        for name, file in files.items():
            archive.write(file, name)
    return buffer.getvalue()
