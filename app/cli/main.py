"""The `pocketfed` command. Only the chosen command's module is imported, so each starts quickly."""

import argparse
import contextlib
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, TextIO

from pocketfed.cli import COMMANDS
from pocketfed.cli.options import CommandParser
from pocketfed.core.errors import PocketfedError, reporting_shortages
from pocketfed.core.records import suggestion


class _LossyStream:
    """A stream that drops what it cannot write, so that a full disk or a lost reader ends no run."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = CommandParser(prog="pocketfed", description="Federated learning that reaches real devices.")
    if chosen is not None and not chosen.startswith("-") and chosen not in COMMANDS:
        parser.error(f"unknown command {chosen!r:.40}{suggestion(chosen, COMMANDS)}")
    if chosen not in COMMANDS:  # Looking the version up would slow every command's start.
        from importlib.metadata import version

        parser.add_argument("--version", action="version", version=f"pocketfed {version('pocketfed')}")
    commands = parser.add_subparsers(metavar="COMMAND", title="commands")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if name == chosen:
            module = importlib.import_module(f"pocketfed.commands.{name}")
            command.description = module.__doc__
            if hasattr(module, "add_actions"):  # It has commands of its own, as in `broker init`.
                module.add_actions(command)
            else:
                command.add_command(getattr(module, name), module.main)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv`, by default this process's arguments, and returns its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    # No matrix is multiplied in NumPy, so its idle threads would only cost memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A label may have letters that the terminal has not.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Other commands' standard output is their result, which must not be lost in silence.
    for name in ("stderr", "stdout") if argv and argv[0] in ("serve", "device") else ("stderr",):
        if (stream := getattr(sys, name)) is not None and stream is getattr(sys, f"__{name}__"):
            setattr(sys, name, _LossyStream(stream))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # Not under nohup.
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        with reporting_shortages():
            parser = _parser(argv[0] if argv else None)
            options = vars(parser.parse_args(argv))
            if "main" not in options:
                parser.print_help()
                return 2
            options.pop("main")(**options)
            sys.stdout.flush()
    except PocketfedError as fault:
        print(f"pocketfed: {fault}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("pocketfed: stopped", file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0
