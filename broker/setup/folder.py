"""A broker's folder: Mosquitto's files, all made from one list of logins, and their join files."""

import contextlib
import dataclasses
import ipaddress
import json
import os
import secrets
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from filelock import FileLock

from pocketfed.broker.setup import mosquitto
from pocketfed.broker.setup.certificates import issue
from pocketfed.broker.setup.links import link, qr_picture
from pocketfed.broker.setup.mosquitto import Login
from pocketfed.broker.transport.address import Access, Endpoint, resolve_access
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.files import new_folder, read_json, to_json, write_atomically
from pocketfed.core.names import checked_name, escaped
from pocketfed.core.records import plain, suggestion

_FORMAT: Literal[1] = 1
_REGISTER = "broker.json"
_PRIVATE = 0o600


@dataclass(frozen=True, kw_only=True)
class _Register:
    format: Literal[1] = _FORMAT
    url: str
    authority: str
    logins: tuple[Login, ...] = ()


class BrokerFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        if not (path / _REGISTER).is_file():
            raise PocketfedError(f"{path} is not a broker's folder; `pocketfed broker init` makes one")

    @classmethod
    def create(cls, path: Path, hosts: Sequence[str], *, port: int, bind: str | None) -> "BrokerFolder":
        """Join files name the first of `hosts`."""
        if not hosts:
            raise PocketfedError("give the host name or address by which devices reach the broker")
        if not 0 < port < 2**16:
            raise PocketfedError(f"the port must be between 1 and 65,535, not {port}")
        with explained("cannot listen there", ValueError):
            bind = bind and str(ipaddress.ip_address(bind))
        issued = issue(hosts)
        url = str(Endpoint(hosts[0].lower(), port, tls=True, username=None))
        with new_folder(path) as draft:
            for name, content in (
                (mosquitto.CONFIG, mosquitto.config(path.resolve(), port=port, bind=bind).encode()),
                (mosquitto.CERTIFICATE, issued.broker),
                (mosquitto.KEY, issued.broker_key),
                (_REGISTER, to_json(_Register(url=url, authority=issued.authority.decode()))),
            ):
                write_atomically(draft / name, content, mode=_PRIVATE)
        return cls(path)

    @property
    def config(self) -> Path:
        return self.path / mosquitto.CONFIG

    def join_file(self, fleet: str, device: str | None = None) -> Path:
        name = "coordinator" if device is None else f"device-{escaped(device)}"
        return self.path / f"fleet-{escaped(fleet)}" / f"{name}.json"

    def qr_file(self, fleet: str, device: str) -> Path:
        return self.join_file(fleet, device).with_suffix(".png")

    def invite(self, fleet: str, device: str, gateway: str) -> str:
        """Returns the link by which the device joins from a phone, and writes its QR code."""
        text = link(gateway, resolve_access(broker=None, join=self.join_file(fleet, device), fleet=None))
        with explained(self.path):
            write_atomically(self.qr_file(fleet, device), qr_picture(text), mode=_PRIVATE)
        return text

    def add(self, fleet: str, devices: Sequence[str]) -> None:
        """Logins for `devices`, and for the fleet's coordinator if it has none yet."""
        checked_name(fleet, "fleet name")
        with self._editing() as (register, logins):
            taken = {str(self.join_file(login.fleet, login.device)).lower() for login in logins}
            has_coordinator = any(login.fleet == fleet for login in logins)
            newcomers: list[str | None] = [*([] if has_coordinator else [None]), *devices]
            for device in newcomers:
                file = self.join_file(fleet, None if device is None else checked_name(device, "device id"))
                if str(file).lower() in taken:  # Some file systems cannot tell letter case apart.
                    raise PocketfedError(
                        f"{device or fleet!r} already has a login, letter case aside; revoke it first"
                    )
                taken.add(str(file).lower())
            logins.extend(self._enrol(register, fleet, device) for device in newcomers)

    def revoke(self, fleet: str, devices: Sequence[str]) -> None:
        with self._editing() as (_, logins):
            known = {login.device for login in logins if login.fleet == fleet and login.device is not None}
            for device in devices:
                if device not in known:
                    raise PocketfedError(
                        f"fleet {fleet!r} has no device {device!r:.60}{suggestion(device, known)}"
                    )
            logins[:] = [login for login in logins if login.fleet != fleet or login.device not in devices]
        for device in devices:
            self.join_file(fleet, device).unlink(missing_ok=True)
            self.qr_file(fleet, device).unlink(missing_ok=True)

    def reload(self) -> bool:
        """Have a Mosquitto that runs from this folder read its logins again. False if none was found."""
        with contextlib.suppress(OSError, ValueError):
            pid = int((self.path / mosquitto.PID).read_text())
            # After a crash the number may be another program's, which SIGHUP would end.
            if Path(f"/proc/{pid}/comm").read_text().strip() == "mosquitto":
                os.kill(pid, signal.SIGHUP)
                return True
        return False

    def _enrol(self, register: _Register, fleet: str, device: str | None) -> Login:
        password = secrets.token_urlsafe(32)
        login = Login(fleet, device, mosquitto.hashed(password))
        access = Access(
            broker=register.url,
            fleet=fleet,
            id=device,
            username=login.username,
            password=password,
            ca=register.authority,
        )
        self.join_file(fleet).parent.mkdir(mode=0o700, exist_ok=True)
        content = json.dumps(
            {key: value for key, value in plain(access).items() if value is not None}, indent=1
        )
        write_atomically(self.join_file(fleet, device), content.encode(), mode=_PRIVATE)
        return login

    @contextlib.contextmanager
    def _editing(self) -> Iterator[tuple[_Register, list[Login]]]:
        try:
            with FileLock(self.path / ".lock"):
                register = read_json(_Register, self.path / _REGISTER, newest_format=_FORMAT)
                logins = list(register.logins)
                yield register, logins
                # The register comes last, so that a revocation cut short can simply be repeated.
                for name, content in (
                    (mosquitto.PASSWORDS, mosquitto.passwords(logins).encode()),
                    (mosquitto.ACL, mosquitto.acl(logins).encode()),
                    (_REGISTER, to_json(dataclasses.replace(register, logins=tuple(logins)))),
                ):
                    write_atomically(self.path / name, content, mode=_PRIVATE)
        except OSError as fault:
            raise PocketfedError(f"cannot write to {self.path}: {fault.strerror}") from fault
