"""A private certificate authority, and the certificate of a broker or a gateway."""

import contextlib
import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.files import write_atomically
from pocketfed.core.names import escaped

ANDROID_EMULATOR_HOST = "10.0.2.2"
_LIFETIME = timedelta(days=3650)
_PHONE_LIFETIME = timedelta(days=820)  # Apple's devices refuse a certificate that lasts over 825.
_RENEWAL = timedelta(days=30)
_START = datetime(2020, 1, 1, tzinfo=UTC)  # A Pi has no clock of its own, and may boot far in the past.
_HOST_NAME = re.compile(r"(?=.{1,253}$)[a-z0-9_]([a-z0-9_-]*[a-z0-9])?(\.[a-z0-9_]([a-z0-9_-]*[a-z0-9])?)*")
_USAGES = (
    "digital_signature content_commitment key_encipherment data_encipherment key_agreement key_cert_sign "
    "crl_sign encipher_only decipher_only"
)


@dataclass(frozen=True)
class Certificates:
    """All in PEM. The authority's key is thrown away, so nobody can ever issue another under its name."""

    authority: bytes
    broker: bytes
    broker_key: bytes


def issue(hosts: Sequence[str], *, for_phones: bool = False) -> Certificates:
    now, role = datetime.now(UTC), "gateway" if for_phones else "broker"
    start, end = (now - timedelta(days=1), now + _PHONE_LIFETIME) if for_phones else (_START, now + _LIFETIME)
    names = list(dict.fromkeys(_name(host) for host in (*hosts, ANDROID_EMULATOR_HOST)))
    authority_key, broker_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))

    def draft(subject: str, key: ec.EllipticCurvePrivateKey, usage: str) -> x509.CertificateBuilder:
        return (
            x509.CertificateBuilder(
                _called("pocketfed authority"),
                _called(subject),
                key.public_key(),
                x509.random_serial_number(),
                start,
                end,
            )
            .add_extension(x509.BasicConstraints(ca=key is authority_key, path_length=None), critical=True)
            .add_extension(x509.KeyUsage(**{name: name == usage for name in _USAGES.split()}), critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
            .add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()), False
            )
        )

    authority = draft("pocketfed authority", authority_key, "key_cert_sign")
    broker = (
        draft(f"pocketfed {role}", broker_key, "digital_signature")
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
    )
    pem = serialization.Encoding.PEM
    return Certificates(
        authority.sign(authority_key, hashes.SHA256()).public_bytes(pem),
        broker.sign(authority_key, hashes.SHA256()).public_bytes(pem),
        broker_key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )


def gateway_certificate(folder: Path, url: str) -> tuple[Path, Path]:
    """Returns the files of a certificate with its key, and of its authority. Both are reused while valid."""
    host = urlsplit(url).hostname or ""
    certificate, authority = folder / f"{escaped(host)}.pem", folder / f"{escaped(host)}-authority.crt"
    with contextlib.suppress(OSError, ValueError):
        end = x509.load_pem_x509_certificate(certificate.read_bytes()).not_valid_after_utc
        if authority.is_file() and end > datetime.now(UTC) + _RENEWAL:
            return certificate, authority
    issued = issue([host], for_phones=True)
    with explained(f"cannot keep the gateway's certificate in {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(authority, issued.authority)
        write_atomically(certificate, issued.broker + issued.broker_key, mode=0o600)
    return certificate, authority


def _called(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not _HOST_NAME.fullmatch(host.lower()):
            raise PocketfedError(
                f"{host!r:.80} is not a host name or an IP address; leave out any scheme or port"
            ) from None
        return x509.DNSName(host.lower())
