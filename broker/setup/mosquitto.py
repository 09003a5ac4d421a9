"""The text of Mosquitto's configuration, password and ACL files."""

import base64
import getpass
import hashlib
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pocketfed.broker.protocol.messages import MAX_MESSAGE_BYTES
from pocketfed.broker.protocol.topics import Topics
from pocketfed.core.errors import PocketfedError
from pocketfed.core.names import escaped

CONFIG, PASSWORDS, ACL, PID = "mosquitto.conf", "passwords", "acl", "mosquitto.pid"
CERTIFICATE, KEY = "broker.pem", "broker.key"
_HASH_ITERATIONS = 101  # Mosquitto's default. A password of 256 random bits needs no stretching.


@dataclass(frozen=True)
class Login:
    """A device's, or with no `device` its fleet's coordinator's."""

    fleet: str
    device: str | None
    password_hash: str

    @property
    def username(self) -> str:
        who = "coordinator" if self.device is None else f"device.{escaped(self.device)}"
        return f"{who}@{escaped(self.fleet)}"


def hashed(password: str) -> str:
    salt = secrets.token_bytes(12)
    digest = hashlib.pbkdf2_hmac("sha512", password.encode(), salt, _HASH_ITERATIONS)
    return f"$7${_HASH_ITERATIONS}${base64.b64encode(salt).decode()}${base64.b64encode(digest).decode()}"


def config(folder: Path, *, port: int, bind: str | None) -> str:
    if not str(folder).isprintable():
        raise PocketfedError(f"Mosquitto cannot read a path with control characters: {str(folder)!r}")
    return f"""\
listener {port} {bind or ""}
certfile {folder / CERTIFICATE}
keyfile {folder / KEY}

allow_anonymous false
password_file {folder / PASSWORDS}
acl_file {folder / ACL}
# Otherwise any login could evict the coordinator by taking its client id.
use_username_as_clientid true

max_packet_size {MAX_MESSAGE_BYTES + 1024}
set_tcp_nodelay true
persistence false
pid_file {folder / PID}
# Started as root, Mosquitto would switch to a user who cannot read this folder.
user {getpass.getuser()}
"""


def passwords(logins: Iterable[Login]) -> str:
    return "".join(f"{login.username}:{login.password_hash}\n" for login in logins)


def acl(logins: Iterable[Login]) -> str:
    return "".join(
        f"user {login.username}\n" + "".join(f"topic {r}\n" for r in _rights(login)) for login in logins
    )


def _rights(login: Login) -> list[str]:
    topics = Topics(login.fleet)
    if login.device is None:
        return [f"readwrite {topics.root}/#"]
    # A device reads its own up topic to prove, by an echo, that it may write there.
    return [
        f"readwrite {topics.up(login.device)}",
        f"read {topics.down(login.device)}",
        f"read {topics.beacon}",
    ]
