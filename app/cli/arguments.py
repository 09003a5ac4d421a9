"""Arguments that several commands share."""

import argparse
import tomllib
from pathlib import Path
from typing import Any

from pocketfed.core.errors import PocketfedError
from pocketfed.core.experiment import Experiment, read_experiment


class StoreOnce(argparse.Action):
    """Stores an option's value, and refuses a second one, which argparse would silently put in its place."""

    _filled: argparse.Namespace | None = None

    def __call__(
        self, parser: object, namespace: argparse.Namespace, values: Any, *_: Any, **__: Any
    ) -> None:
        if self._filled is namespace:
            raise argparse.ArgumentError(self, "is given twice, but takes one value")
        self._filled = namespace
        setattr(namespace, self.dest, values)


class StrictParser(argparse.ArgumentParser):
    """A parser whose options, and those of its subcommands, are `StoreOnce` unless they name an action."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("action", None, StoreOnce)


def add_experiment(parser: argparse.ArgumentParser, *, out: str, out_help: str) -> None:
    parser.add_argument(
        "experiment", metavar="EXPERIMENT", type=Path, help="an experiment file, or its folder"
    )
    parser.add_argument("--out", metavar=out, type=Path, required=True, help=out_help)
    add_changes(parser)


def add_changes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="replace a setting, as in training.epochs=5 (may be repeated)",
    )


def chosen_experiment(arguments: argparse.Namespace) -> Experiment:
    varied = [axis.partition("=")[0].strip() for axis in getattr(arguments, "vary", ())]
    changes = chosen_changes(arguments)
    if twice := changes.keys() & varied:
        raise PocketfedError(f"{min(twice)!r:.60} is given to both --set and --vary; keep one")
    return read_experiment(arguments.experiment, changes, varied=varied)


def chosen_changes(arguments: argparse.Namespace) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for assignment in arguments.set:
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
    """A TOML value, or else the text itself, since the shell has eaten its quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text.strip()


def add_access(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--broker", metavar="URL", help="mqtts://HOST[:PORT], or mqtt://HOST[:PORT] for no TLS"
    )
    parser.add_argument("--join", metavar="FILE", type=Path, help="a join file from `pocketfed broker`")
    parser.add_argument("--fleet", metavar="NAME", help="which of the broker's fleets (default: default)")


def add_page(parser: argparse.ArgumentParser) -> None:
    page = parser.add_mutually_exclusive_group()
    page.add_argument(
        "--page",
        metavar="HOST:PORT",
        default="127.0.0.1:0",
        help="the live page (default: a free loopback port)",
    )
    page.add_argument("--no-page", dest="page", action="store_const", const=None, help="serve no live page")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r:.40}")
    return int(text)
