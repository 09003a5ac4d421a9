"""Set up Mosquitto for a fleet: TLS, a login for each device, and ACLs that keep devices apart."""

import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pocketfed.broker.protocol.topics import DEFAULT_FLEET
from pocketfed.broker.setup.links import DEFAULT_GATEWAY, checked_gateway_url, qr_text
from pocketfed.broker.transport.address import TLS_PORT
from pocketfed.cli.options import Argument, CommandParser, Option
from pocketfed.core.names import checked_name
from pocketfed.extras import require

_Folder = Annotated[str | Path, Argument("DIR", "the broker's folder")]
_DeviceId = Annotated[str, Argument("ID", "a device's id", nargs="+")]
_Fleet = Annotated[str, Option("NAME", "(default: %(default)s)")]


@dataclass(frozen=True)
class Logins:
    """Mosquitto's `config`, the join files, and whether a running Mosquitto `reloaded` its logins.

    A phone joins by its device's entry in `links`, or by the picture of it in `qr_codes`.
    """

    config: Path
    coordinator: Path
    devices: dict[str, Path]
    reloaded: bool
    links: dict[str, str] = field(default_factory=dict, repr=False)
    qr_codes: dict[str, Path] = field(default_factory=dict)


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


def add_devices(
    folder: _Folder,
    *ids: _DeviceId,
    fleet: _Fleet = DEFAULT_FLEET,
    gateway: Annotated[
        str, Option("URL", "where phones find the gateway (default: %(default)s)")
    ] = DEFAULT_GATEWAY,
) -> Logins:
    """Give each device a login, as a join file and as a link to `gateway`.

    A new `fleet` also gets its coordinator's login.
    """
    return _change(Path(folder), fleet, added=ids, gateway=checked_gateway_url(gateway))


def revoke(folder: _Folder, *ids: _DeviceId, fleet: _Fleet = DEFAULT_FLEET) -> Logins:
    """Withdraw the devices' logins. Mosquitto drops their connections when it reloads."""
    return _change(Path(folder), fleet, revoked=ids)


def _change(
    folder: Path, fleet: str, *, added: Sequence[str] = (), revoked: Sequence[str] = (), gateway: str = ""
) -> Logins:
    require("server")
    from pocketfed.broker.setup.folder import BrokerFolder

    broker = BrokerFolder(folder)
    if revoked:
        broker.revoke(fleet, revoked)
    else:
        broker.add(fleet, added)
    files = {device: broker.join_file(fleet, device) for device in added}
    links = {device: broker.invite(fleet, device, gateway) for device in added}
    codes = {device: broker.qr_file(fleet, device) for device in added}
    return Logins(broker.config, broker.join_file(fleet), files, broker.reload(), links, codes)


def add_actions(parser: CommandParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True, title="actions")
    for name, function, main, summary in (
        ("init", init_broker, _init, "write a new broker's folder"),
        ("add-device", add_devices, _add, "give devices a login, as a join file, a link and a QR code"),
        ("revoke", revoke, _revoke, "withdraw devices' logins"),
    ):
        action = actions.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        action.add_command(function, main)


def _init(folder: Path, hosts: list[str], fleet: str, **options: Any) -> None:
    logins = init_broker(folder, *hosts, fleet=fleet, **options)
    named = [] if fleet == DEFAULT_FLEET else ["--fleet", fleet]
    serve = _command("pocketfed", "serve", "PLAN", "--out", "RUN", "--join", logins.coordinator)
    print("Start the broker: ", _command(_mosquitto(), "-c", logins.config))
    print("Add a device:     ", _command("pocketfed", "broker", "add-device", folder, "ID", *named))
    print("Coordinate:       ", serve)


def _add(folder: Path, ids: list[str], **options: str) -> None:
    logins = add_devices(folder, *ids, **options)
    for device, file in logins.devices.items():
        print(f"{device}: {file}\n  link: {logins.links[device]}\n  QR code: {logins.qr_codes[device]}")
    if len(ids) == 1 and sys.stdout.isatty():
        print(qr_text(logins.links[ids[0]]))
    print("A join file holds a password. On its device, run: pocketfed device --join FILE --data PATH")
    print(
        "So do a link and a QR code. For phones, run:",
        _command("pocketfed", "gateway", "--join", logins.coordinator),
    )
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
