"""Set up Mosquitto for a fleet: TLS, a login for each device, and ACLs that keep devices apart."""

import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pocketfed.broker.protocol.topics import DEFAULT_FLEET
from pocketfed.broker.transport.address import TLS_PORT
from pocketfed.cli.options import Argument, CommandParser, Option
from pocketfed.core.names import checked_name
from pocketfed.extras import require

_Folder = Annotated[str | Path, Argument("DIR", "the broker's folder")]
_DeviceId = Annotated[str, Argument("ID", "a device's id", nargs="+")]
_Fleet = Annotated[str, Option("NAME", "(default: %(default)s)")]


@dataclass(frozen=True)
class Logins:
    """Mosquitto's `config`, the join files, and whether a running Mosquitto `reloaded` its logins."""

    config: Path
    coordinator: Path
    devices: dict[str, Path]
    reloaded: bool


def init_broker(
    folder: _Folder,
    *hosts: Annotated[
        str, Option("--host HOST", "a name or address of the broker (may be repeated)", action="append")
    ],
    port: Annotated[int, Option("PORT", "(default: %(default)s)")] = TLS_PORT,
    bind: Annotated[str | None, Option("ADDRESS", "listen only here (default: on every interface)")] = None,
    fleet: _Fleet = DEFAULT_FLEET,
) -> Logins:
    """Write a Mosquitto set-up with TLS for `hosts`. It listens on the address `bind`, or else on all."""
    require("server")
    from pocketfed.broker.setup.folder import BrokerFolder

    checked_name(fleet, "fleet name")
    BrokerFolder.create(Path(folder), hosts, port=port, bind=bind)
    return add_devices(folder, fleet=fleet)


def add_devices(folder: _Folder, *ids: _DeviceId, fleet: _Fleet = DEFAULT_FLEET) -> Logins:
    """Give each device a login and a join file. A new `fleet` also gets its coordinator's."""
    return _change(Path(folder), fleet, added=ids)


def revoke(folder: _Folder, *ids: _DeviceId, fleet: _Fleet = DEFAULT_FLEET) -> Logins:
    """Withdraw the devices' logins. Mosquitto drops their connections when it reloads."""
    return _change(Path(folder), fleet, revoked=ids)


def _change(folder: Path, fleet: str, *, added: Sequence[str] = (), revoked: Sequence[str] = ()) -> Logins:
    require("server")
    from pocketfed.broker.setup.folder import BrokerFolder

    broker = BrokerFolder(folder)
    if revoked:
        broker.revoke(fleet, revoked)
    else:
        broker.add(fleet, added)
    files = {device: broker.join_file(fleet, device) for device in added}
    return Logins(broker.config, broker.join_file(fleet), files, broker.reload())


def add_actions(parser: CommandParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True, title="actions")
    for name, function, main, summary in (
        ("init", init_broker, _init, "write a new broker's folder"),
        ("add-device", add_devices, _add, "give devices a login and a join file"),
        ("revoke", revoke, _revoke, "withdraw devices' logins"),
    ):
        action = actions.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        action.add_command(function, main)


def _init(folder: Path, hosts: list[str], fleet: str, **options: Any) -> None:
    logins = init_broker(folder, *hosts, fleet=fleet, **options)
    named = [] if fleet == DEFAULT_FLEET else ["--fleet", fleet]
    serve = _command("pocketfed", "serve", "PLAN", "--out", "RUN", "--join", logins.coordinator)
    print("Start the broker: ", _command(_mosquitto(), "-c", logins.config))
    print("Add a device:     ", _command("pocketfed", "broker", "add-device", folder, "ID", *named))
    print("Coordinate:       ", serve)


def _add(folder: Path, ids: list[str], fleet: str) -> None:
    logins = add_devices(folder, *ids, fleet=fleet)
    for device, file in logins.devices.items():
        print(f"{device}: {file}")
    print("A join file holds a password. On its device, run: pocketfed device --join FILE --data PATH")
    _say_whether_reloaded(logins)


def _revoke(folder: Path, ids: list[str], fleet: str) -> None:
    _say_whether_reloaded(revoke(folder, *ids, fleet=fleet))


def _say_whether_reloaded(logins: Logins) -> None:
    unreached = (
        "No running Mosquitto was found; one that is running needs a restart or SIGHUP to see the change."
    )
    print("Mosquitto has been told to reload its logins." if logins.reloaded else unreached)


def _mosquitto() -> str:
    """Returns the command for Mosquitto, which Debian and Homebrew install off an ordinary user's path."""
    elsewhere = shutil.which("mosquitto", path="/usr/sbin:/usr/local/sbin:/opt/homebrew/sbin")
    return elsewhere if elsewhere and not shutil.which("mosquitto") else "mosquitto"


def _command(*words: object) -> str:
    return shlex.join(map(str, words))
