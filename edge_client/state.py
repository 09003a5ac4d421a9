"""Where a device keeps its plans and its last model unless told otherwise."""

from pathlib import Path

import platformdirs

from pocketfed.broker.protocol.topics import DEFAULT_FLEET
from pocketfed.models.names import checked_name, escaped


def default_state(fleet: str = DEFAULT_FLEET) -> Path:
    return platformdirs.user_state_path("pocketfed") / f"fleet-{escaped(checked_name(fleet, 'fleet name'))}"
