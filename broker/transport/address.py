"""Where a broker is and how to log in to it: from a URL, or from a join file."""

import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import unquote, urlsplit

from pocketfed.broker.protocol.topics import DEFAULT_FLEET
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.files import read_json
from pocketfed.core.hosts import is_loopback

JOIN_FORMAT: Literal[1] = 1
PASSWORD_VARIABLE = "POCKETFED_PASSWORD"
PLAIN_PORT, TLS_PORT = 1883, 8883


@dataclass(frozen=True, kw_only=True)
class Access:
    """All that a device or a coordinator needs to reach its fleet. As JSON, this is a join file."""

    format: Literal[1] = JOIN_FORMAT
    broker: str
    fleet: str = DEFAULT_FLEET
    id: str | None = None
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    client_id: str | None = None
    ca: str | None = field(default=None, repr=False)
    certificate_file: str | None = None
    key_file: str | None = None


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    tls: bool
    username: str | None

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'mqtts' if self.tls else 'mqtt'}://{host}:{self.port}"


def parse_url(url: str) -> Endpoint:
    """Without a scheme, only a loopback address goes unencrypted. No error repeats a possible secret."""
    try:
        parts = urlsplit(url if "://" in url else f"//{url}")
        host, port = parts.hostname, parts.port
        (host or "").encode("idna")
    except ValueError:
        raise PocketfedError(
            "the broker's URL has a malformed host or port; write mqtts://HOST:PORT"
        ) from None
    if parts.password is not None:
        raise PocketfedError(
            f"others can see a password in a URL; put it in {PASSWORD_VARIABLE} or a join file"
        )
    if (
        parts.scheme not in ("", "mqtt", "mqtts")
        or not host
        or port == 0
        or parts.path.strip("/")
        or parts.query
    ):
        raise PocketfedError("the broker's URL must be mqtts://HOST[:PORT], or mqtt://HOST[:PORT] for no TLS")
    tls = parts.scheme == "mqtts" if parts.scheme else port == TLS_PORT or not is_loopback(host)
    return Endpoint(
        host, port or (TLS_PORT if tls else PLAIN_PORT), tls, unquote(parts.username or "") or None
    )


def resolve_access(*, broker: str | None, join: str | Path | None, fleet: str | None) -> Access:
    """What a join file says, with `broker` and `fleet` taking its place where they are given."""
    if join is not None:
        stored = vars(read_json(Access, Path(join), newest_format=JOIN_FORMAT)).copy()
        for key in "certificate_file", "key_file":
            stored[key] = stored[key] and str(Path(join).parent / stored[key])
    elif broker is None:
        raise PocketfedError("say where the broker is, with --broker URL or --join FILE")
    else:
        stored = {}
    stored.update({key: value for key, value in (("broker", broker), ("fleet", fleet)) if value is not None})
    stored["username"] = parse_url(stored["broker"]).username or stored.get("username")
    if stored["username"] is not None and stored.get("password") is None:
        stored["password"] = os.environ.get(PASSWORD_VARIABLE)
    return Access(**stored)


def tls_context(access: Access) -> ssl.SSLContext:
    """Verifies the broker's name and chain, against the join file's CA or else the system's."""
    for file in filter(None, (access.certificate_file, access.key_file)):
        with explained(f"cannot load the join file's certificates: {file}", ValueError):
            Path(file).open("rb").close()  # OpenSSL would not say which file it cannot read.
    with explained("cannot load the join file's certificates", ValueError, TypeError):
        context = ssl.create_default_context(cadata=access.ca)
        if access.certificate_file is not None:
            context.load_cert_chain(access.certificate_file, access.key_file)
    return context
