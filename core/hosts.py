"""Hosts and ports, as users write them."""

import contextlib
import ipaddress
from urllib.parse import urlsplit

from pocketfed.core.errors import PocketfedError


def listen_address(address: str, whose: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port is not None and parts.netloc == address and "@" not in address:
            return parts.hostname, parts.port
    raise PocketfedError(f"{whose} address must be HOST:PORT, as in 127.0.0.1:8080, not {address!r:.60}")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
