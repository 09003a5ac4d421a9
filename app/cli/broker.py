"""Set up Mosquitto for a fleet: TLS, a login for each device, and ACLs that keep devices apart."""

import argparse
import shlex
import shutil
from pathlib import Path

from pocketfed.broker.protocol.topics import DEFAULT_FLEET
from pocketfed.broker.transport.address import TLS_PORT
from pocketfed.cli.arguments import count
from pocketfed.operations.logins import Logins, add_devices, init_broker, revoke


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True, title="actions")
    for name, action, summary in (
        ("init", _init, "write a new broker's folder"),
        ("add-device", _add, "give devices a login and a join file"),
        ("revoke", _revoke, "withdraw devices' logins"),
    ):
        command = actions.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        command.set_defaults(action=action)
        command.add_argument("folder", metavar="DIR", type=Path, help="the broker's folder")
        command.add_argument("--fleet", metavar="NAME", default=DEFAULT_FLEET, help="(default: %(default)s)")
        if action is not _init:
            command.add_argument("ids", metavar="ID", nargs="+", help="a device's id")
            continue
        command.add_argument(
            "--host", action="append", required=True, help="a name or address of the broker (may be repeated)"
        )
        command.add_argument("--port", type=count, default=TLS_PORT, help="(default: %(default)s)")
        command.add_argument(
            "--bind", metavar="ADDRESS", help="listen only here (default: on every interface)"
        )


def run(arguments: argparse.Namespace) -> None:
    arguments.action(arguments)


def _init(arguments: argparse.Namespace) -> None:
    logins = init_broker(
        arguments.folder, *arguments.host, port=arguments.port, bind=arguments.bind, fleet=arguments.fleet
    )
    fleet = [] if arguments.fleet == DEFAULT_FLEET else ["--fleet", arguments.fleet]
    print("Start the broker: ", _command(_mosquitto(), "-c", logins.config))
    print("Add a device:     ", _command("pocketfed", "broker", "add-device", arguments.folder, "ID", *fleet))
    print(
        "Coordinate:       ",
        _command("pocketfed", "serve", "PLAN", "--out", "RUN", "--join", logins.coordinator),
    )


def _add(arguments: argparse.Namespace) -> None:
    logins = add_devices(arguments.folder, *arguments.ids, fleet=arguments.fleet)
    for device, file in logins.devices.items():
        print(f"{device}: {file}")
    print("A join file holds a password. On its device, run: pocketfed device --join FILE --data PATH")
    _say_whether_reloaded(logins)


def _revoke(arguments: argparse.Namespace) -> None:
    _say_whether_reloaded(revoke(arguments.folder, *arguments.ids, fleet=arguments.fleet))


def _say_whether_reloaded(logins: Logins) -> None:
    unreached = (
        "No running Mosquitto was found; one that is running needs a restart or SIGHUP to see the change."
    )
    print("Mosquitto has been told to reload its logins." if logins.reloaded else unreached)


def _mosquitto() -> str:
    """Debian and Homebrew install it in folders that are not on an ordinary user's path."""
    elsewhere = shutil.which("mosquitto", path="/usr/sbin:/usr/local/sbin:/opt/homebrew/sbin")
    return elsewhere if elsewhere and not shutil.which("mosquitto") else "mosquitto"


def _command(*words: object) -> str:
    return shlex.join(map(str, words))
