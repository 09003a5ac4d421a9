"""Where a device keeps its plans and models unless told otherwise: a folder for each fleet of each broker."""

import glob
import hashlib
from pathlib import Path

import platformdirs

from pocketfed.broker.protocol.topics import DEFAULT_FLEET
from pocketfed.broker.transport.address import Access, parse_url
from pocketfed.core.errors import PocketfedError
from pocketfed.core.names import checked_name, escaped
from pocketfed.edge_client.device_state import DeviceState


def default_state(access: Access) -> Path:
    endpoint, unnamed = parse_url(access.broker), _without_broker(access.fleet)
    host = escaped(endpoint.host)
    if len(host) > 100:  # File names end at 255 bytes.
        host = f"{host[:80]}-{hashlib.sha256(host.encode()).hexdigest()[:16]}"
    return unnamed.with_name(f"{unnamed.name}@{host}-{endpoint.port}")


def find_state(fleet: str | None) -> Path:
    """The default state folder that holds a fleet's model, whichever broker it came through."""
    unnamed = _without_broker(fleet or DEFAULT_FLEET)
    folders = sorted(unnamed.parent.glob(f"{glob.escape(unnamed.name)}@*"))
    for candidates, finished in (folders, True), ([unnamed], True), (folders, False):
        found = [folder for folder in candidates if DeviceState(folder).has_model(finished=finished)]
        if len(found) > 1:
            raise PocketfedError(
                f"this device has a model from each of {len(found)} brokers; "
                f"give the folder of the one to use as MODEL: {', '.join(map(str, found))}"
            )
        if found:
            return found[0]
    return unnamed


def _without_broker(fleet: str) -> Path:
    """Release 0.1 kept a fleet's state here, whatever its broker."""
    return platformdirs.user_state_path("pocketfed") / f"fleet-{escaped(checked_name(fleet, 'fleet name'))}"
