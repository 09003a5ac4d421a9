"""`pocketfed.init_broker`, `pocketfed.add_devices` and `pocketfed.revoke`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pocketfed.broker.protocol.topics import DEFAULT_FLEET
from pocketfed.broker.transport.address import TLS_PORT
from pocketfed.core.names import checked_name
from pocketfed.extras import require


@dataclass(frozen=True)
class Logins:
    """Mosquitto's `config`, the join files, and whether a running Mosquitto `reloaded` its logins."""

    config: Path
    coordinator: Path
    devices: dict[str, Path]
    reloaded: bool


def init_broker(
    folder: str | Path, *hosts: str, port: int = TLS_PORT, bind: str | None = None, fleet: str = DEFAULT_FLEET
) -> Logins:
    """Write a Mosquitto set-up with TLS for `hosts`. It listens on the address `bind`, or else on all."""
    require("server")
    from pocketfed.broker.setup.folder import BrokerFolder

    checked_name(fleet, "fleet name")
    BrokerFolder.create(Path(folder), hosts, port=port, bind=bind)
    return add_devices(folder, fleet=fleet)


def add_devices(folder: str | Path, *ids: str, fleet: str = DEFAULT_FLEET) -> Logins:
    """Give each device a login and a join file. A new `fleet` also gets its coordinator's."""
    return _change(Path(folder), fleet, added=ids)


def revoke(folder: str | Path, *ids: str, fleet: str = DEFAULT_FLEET) -> Logins:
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
