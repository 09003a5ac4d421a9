"""Builds a command's parser from the signatures of its two functions, so that each option is written once.

A parameter that is annotated with an `Option` is on the command line, with the parameter's default. Options
that only the terminal has go on the command's `main`, which is called with all of them as keywords.
"""

import argparse
import inspect
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, get_args, get_origin

from pocketfed.core.errors import PocketfedError
from pocketfed.core.experiment import Experiment, read_experiment


class Option:
    """How a parameter is given on the command line. Several on one parameter exclude each other.

    `usage` names the value, so "PATH" on the parameter `test_data` makes `--test-data PATH`. It may spell out
    another flag, as in "--set KEY=VALUE". A flag alone, such as "--central", gives True or its `const`.

    The parameter's type says how to read the value: as a Path, a count (int), a float, one of a Literal's
    choices, or repeatedly (Sequence[str]). Any `details` go to argparse's `add_argument`.
    """

    def __init__(self, usage: str, help: str, **details: Any) -> None:
        self.usage, self.help, self.details = usage, help, details

    def __repr__(self) -> str:
        return repr(self.help)  # Python's help() shows it in the function's signature.


class Argument(Option):
    """A parameter that is given by its position, with no flag."""


ExperimentSource = Annotated[
    str | Path | Experiment, Argument("EXPERIMENT", "an experiment file, or its folder")
]
RunFolder = Annotated[str | Path, Option("RUN", "the run folder")]
Broker = Annotated[str | None, Option("URL", "mqtts://HOST[:PORT], or mqtt://HOST[:PORT] for no TLS")]
JoinFile = Annotated[str | Path | None, Option("FILE", "a join file from `pocketfed broker`")]
FleetName = Annotated[str | None, Option("NAME", "which of the broker's fleets (default: default)")]
Changes = Annotated[
    Sequence[str],
    Option("--set KEY=VALUE", "replace a setting, as in training.epochs=5 (may be repeated)"),
]
PageAddress = Annotated[
    str | None,
    Option("HOST:PORT", "the live page (default: a free loopback port)"),
    Option("--no-page", "serve no live page", const=None),
]
FREE_LOOPBACK_PORT = "127.0.0.1:0"


class CommandParser(argparse.ArgumentParser):
    """A parser that reports a mistake in one line, and refuses an option that is given twice."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("action", None, _StoreOnce)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see `{self.prog} --help`)\n")

    def add_command(self, function: Callable[..., object], main: Callable[..., None]) -> None:
        """Adds the options of both functions. Where both annotate one parameter, `main`'s counts."""
        parameters = {
            name: parameter
            for each in (function, main)
            for name, parameter in inspect.signature(each).parameters.items()
            if hasattr(parameter.annotation, "__metadata__")
        }
        for name, parameter in parameters.items():
            kind, *options = get_args(parameter.annotation)
            group = self.add_mutually_exclusive_group() if len(options) > 1 else self
            for option in options:
                flags, details = _for_argparse(name, kind, parameter.default, option)
                group.add_argument(*flags, **details | option.details, dest=name, help=option.help)
        self.set_defaults(main=main)


def _for_argparse(
    name: str, kind: object, default: object, option: Option
) -> tuple[list[str], dict[str, Any]]:
    types, is_required = (kind, *get_args(kind)), default is inspect.Parameter.empty
    details: dict[str, Any] = {"default": None if is_required else default}
    usage = option.usage if option.usage.startswith("--") else f"--{name.replace('_', '-')} {option.usage}"
    flag, _, value = usage.partition(" ")
    if not value:
        return [flag], details | {"action": "store_const", "const": True}
    details["metavar"] = value
    details["type"] = Path if Path in types else _count if int in types else float if float in types else str
    details["choices"] = next((get_args(each) for each in types if get_origin(each) is Literal), None)
    if Sequence[str] in types:
        details |= {"action": "append", "default": None if default is None else []}
    if isinstance(option, Argument):
        return [], details | {"nargs": None if is_required else "?"}
    return [flag], details | {"required": is_required}


class _StoreOnce(argparse.Action):
    """Stores an option's value, and refuses a second one, which argparse would silently put in its place."""

    _filled: argparse.Namespace | None = None

    def __call__(
        self, parser: object, namespace: argparse.Namespace, values: Any, *_: Any, **__: Any
    ) -> None:
        if self._filled is namespace:
            raise argparse.ArgumentError(self, "is given twice, but takes one value")
        self._filled = namespace
        setattr(namespace, self.dest, values)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r:.40}")
    return int(text)


def read_changed(path: Path, assignments: Sequence[str], *, varied: Sequence[str] = ()) -> Experiment:
    """Reads an experiment with the changes of `--set`. `varied` are the keys of a sweep's `--vary`."""
    changes = parse_changes(assignments)
    if twice := changes.keys() & varied:
        raise PocketfedError(f"{min(twice)!r:.60} is given to both --set and --vary; keep one")
    return read_experiment(path, changes, varied=varied)


def parse_changes(assignments: Sequence[str]) -> dict[str, Any]:
    """Returns the settings that `--set` replaces, by their dotted keys."""
    changes: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise PocketfedError(f"--set takes KEY=VALUE, not {assignment!r:.60}")
        key, value = key.strip(), setting_value(text)
        for earlier in changes:  # A whole table would replace its keys too.
            if earlier.startswith(f"{key}.") or (earlier == key and changes[key] != value):
                raise PocketfedError(f"--set gives {earlier!r:.60} two values; keep one")
        changes[key] = value
    return changes


def setting_value(text: str) -> Any:
    """Returns a TOML value, or else the text itself, since the shell removes a string's quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text.strip()
