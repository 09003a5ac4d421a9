"""What a user's model is made from: its file, and the modules, files and variables that its code reads."""

import ast
import contextlib
import contextvars
import hashlib
import importlib
import json
import linecache
import os
import pkgutil
import sys
import threading
import tomllib
import types
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

# The user's file runs under this name, so that whatever it is called it shadows no other module.
_MODULE = "pocketfed_user_model"
_NEVER_SHADOWED = sys.stdlib_module_names | {"keras", "numpy", "pocketfed", "tensorflow"}
# These read a file or a variable only on behalf of whoever called them.
_READERS = ("os", "collections.abc", "pathlib", "configparser", "codecs", "tensorflow.python.autograph")
_IMPORTING = threading.RLock()  # A process has one table of modules.
_active: contextvars.ContextVar["Project | None"] = contextvars.ContextVar("project", default=None)


class Project:
    """The code around a model's file. Its modules are read afresh, and are importable only while `active`."""

    def __init__(self, file: Path) -> None:
        self.file, self._folder = file, _absolute(file.parent)
        beside = {module.name for module in pkgutil.iter_modules([str(self._folder)])}
        self._names = beside - _NEVER_SHADOWED - {file.stem}
        self._modules: dict[str, types.ModuleType] = {}
        self._own = {_MODULE}
        self._files: set[Path] = set()
        self._variables: set[str] = set()

    def run(self) -> types.ModuleType:
        module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
        module.__file__ = str(self.file)
        exec(compile(self.file.read_bytes(), self.file, "exec"), vars(module))
        return module

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with _IMPORTING:
            self._usual_path, environment = sys.path[:], type(os.environ)
            hidden, read_variable = _take_modules(self._names | self._own), environment.__getitem__

            def noting(variables: Any, name: str) -> Any:
                if self._is_caller() and isinstance(name, str):
                    self._variables.add(name)
                return read_variable(variables, name)

            importlib.invalidate_caches()
            linecache.clearcache()  # AutoGraph compiles a layer anew from the lines kept there.
            sys.modules.update(self._modules)
            sys.path.append(str(self._folder))
            sys.meta_path.insert(0, self)
            environment.__getitem__ = noting  # type: ignore[method-assign]
            token = _active.set(self)
            try:
                yield
            finally:
                _active.reset(token)
                environment.__getitem__ = read_variable  # type: ignore[method-assign]
                sys.meta_path.remove(self)
                sys.path[:] = self._usual_path
                self._modules = _take_modules(self._own)
                sys.modules.update(hidden)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        """As `sys.meta_path` asks: find the project's own modules, and leave all others alone."""
        if name in _NEVER_SHADOWED or (path is not None and name.partition(".")[0] not in self._own):
            return None
        spec = PathFinder.find_spec(name, [str(self._folder)] if name in self._names else path)
        if spec is None or not any(map(self._holds, spec.submodule_search_locations or [str(spec.origin)])):
            return None
        self._own.add(name.partition(".")[0])
        if isinstance(spec.loader, SourceFileLoader):
            self._files.add(Path(spec.loader.path))
            spec.loader = _WithoutBytecode(name, spec.loader.path)
        return spec

    def digest(self) -> str:
        """Comments, formatting and the project's place on the disk do not count.

        A file that reads nothing else gives its own digest. Otherwise the second half of that comes first.
        """
        if self.file.suffix.lower() == ".keras":
            return _file_digest(self.file)
        own = _digest(_syntax(self.file.read_bytes()))
        parts = [_file_digest(file) for file in self._files if file.is_file()]
        parts += [f"{name}={os.environ[name]}" for name in self._variables if name in os.environ]
        return own[32:] + _digest(repr(sorted(parts)))[:32] if parts else own

    def note_opened(self, file: str) -> None:
        if not file.endswith((".py", ".pyc")) and (self._holds(file) or self._is_caller()):
            self._files.add(Path(file).absolute())

    def _holds(self, file: str) -> bool:
        """Whether it lies beside the model, or in a folder that the model's code has put on the path."""
        path = _absolute(file)
        folders = [str(self._folder), *(entry for entry in sys.path if entry not in self._usual_path)]
        is_installed = {"site-packages", "dist-packages"} & set(path.parts)
        return not is_installed and any(path.is_relative_to(_absolute(folder)) for folder in folders)

    def _is_caller(self) -> bool:
        frame = sys._getframe()
        while frame.f_back and _is_within(frame.f_globals.get("__name__", ""), (__name__, *_READERS)):
            frame = frame.f_back
        return _is_within(frame.f_globals.get("__name__", ""), tuple(self._own))


class _WithoutBytecode(SourceFileLoader):
    """Cached bytecode passes for current after an edit of the same size in the same second."""

    def get_code(self, fullname: str) -> types.CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100  A link beside the model counts as lying there.


def _is_within(module: str, packages: Sequence[str]) -> bool:
    return f"{module}.".startswith(tuple(f"{package}." for package in packages))


def _take_modules(packages: set[str]) -> dict[str, types.ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}


def _syntax(source: bytes) -> str:
    """The syntax tree as Python 3.11 prints it, so that a run survives a newer Python."""
    options: dict[str, Any] = {"show_empty": True} if sys.version_info >= (3, 13) else {}
    return ast.dump(ast.parse(source), **options).replace(", type_params=[]", "")


def _file_digest(file: Path) -> str:
    content = file.read_bytes()
    with contextlib.suppress(ValueError, SyntaxError):
        if file.suffix == ".py":
            return _digest(_syntax(content))
        if file.suffix in (".json", ".toml"):
            return _digest(repr((json if file.suffix == ".json" else tomllib).loads(content.decode())))
    return hashlib.sha256(content).hexdigest()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and (project := _active.get()):
        file, _, flags = arguments
        if not isinstance(file, int) and not flags & (os.O_WRONLY | os.O_RDWR):
            project.note_opened(os.fsdecode(file))


sys.addaudithook(_audit)
