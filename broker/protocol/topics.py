"""Where a fleet's messages go."""

from dataclasses import dataclass
from urllib.parse import unquote

from pocketfed.core.names import checked_name, escaped, is_name

DEFAULT_FLEET = "default"
DOT = "%2E"  # Stands for "." on brokers that take that for a separator, as RabbitMQ and NATS do.
# No escaped name holds "@", so the coordinator can test its access here without meeting a device.
_SELF_TEST = "@coordinator"


@dataclass(frozen=True)
class Topics:
    fleet: str

    def __post_init__(self) -> None:
        checked_name(self.fleet, "fleet name")

    @property
    def root(self) -> str:
        return f"pocketfed/{escaped(self.fleet)}"

    @property
    def beacon(self) -> str:
        return f"{self.root}/beacon"

    @property
    def every_up(self) -> str:
        return f"{self.root}/up/+"

    @property
    def self_test(self) -> tuple[str, ...]:
        return f"{self.root}/up/{_SELF_TEST}", f"{self.root}/down/{_SELF_TEST}"

    def up(self, device: str) -> str:
        return f"{self.root}/up/{escaped(device)}"

    def down(self, device: str) -> str:
        return f"{self.root}/down/{escaped(device)}"

    def sender(self, topic: str) -> str | None:
        """The device whose up topic this is. The broker's ACL vouches for it, so no message repeats it."""
        device = unquote(topic.rpartition("/")[2])
        return device if is_name(device) and topic.replace(DOT, ".") == self.up(device) else None
