"""Serve the page on which a phone joins a fleet, and pipe its connection to the broker.

A phone opens its link from `pocketfed broker add-device`. The first start fetches the page's runtime with npm
and pip. Of a join file, only the broker's address and its certificate authority are used.
"""

import contextlib
import logging
import ssl
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import platformdirs

from pocketfed.broker.setup.links import DEFAULT_LISTEN, checked_gateway_url
from pocketfed.broker.transport.address import Access, resolve_access
from pocketfed.cli.options import Broker, JoinFile, Option
from pocketfed.cli.progress import showing_notices
from pocketfed.core.errors import PocketfedError, explained
from pocketfed.core.hosts import is_loopback, listen_address
from pocketfed.extras import require

log = logging.getLogger("pocketfed")


def gateway(
    *,
    broker: Broker = None,
    join: JoinFile = None,
    listen: Annotated[str, Option("HOST:PORT", "(default: %(default)s)")] = DEFAULT_LISTEN,
    url: Annotated[str | None, Option("URL", "https://HOST[:PORT], as phones reach the gateway")] = None,
    certificate: Annotated[
        str | Path | None, Option("FILE", "its TLS certificate chain (default: make one for --url)")
    ] = None,
    key: Annotated[str | Path | None, Option("FILE", "the certificate's private key")] = None,
) -> None:
    """Serve the phones' page at `listen` until interrupted, for a `broker` URL or a `join` file's broker.

    Beyond loopback it uses TLS, with `certificate` and `key`, or else with one that it makes for `url`.
    """
    access = resolve_access(broker=broker, join=join, fleet=None)
    with serving_phones(access, listen, url=url, certificate=certificate, key=key) as address:
        log.info("the phones' page is at %s; a link ends in #id=NAME, and its login if any", address)
        while True:
            time.sleep(3600)


@contextlib.contextmanager
def serving_phones(
    access: Access,
    listen: str,
    *,
    url: str | None = None,
    certificate: str | Path | None = None,
    key: str | Path | None = None,
) -> Iterator[str]:
    """Runs a gateway in the background, and yields its URL."""
    require("server")
    from pocketfed.broker.gateway import running_gateway
    from pocketfed.edge_client.browser.site import site_files

    host, port = listen_address(listen, "the gateway's")
    url = url and checked_gateway_url(url)
    if key is not None and certificate is None:
        raise PocketfedError("--key goes with --certificate")
    if certificate is None and not is_loopback(host):
        certificate = _own_certificate(url)
    tls = None if certificate is None else _server_context(certificate, key)
    with running_gateway(site_files(), access, host, port, tls=tls, url=url) as port:
        name = "localhost" if host == "127.0.0.1" else f"[{host}]" if ":" in host else host
        yield url or f"{'https' if tls else 'http'}://{name}:{port}"


def _own_certificate(url: str | None) -> Path:
    from pocketfed.broker.setup.certificates import gateway_certificate

    if url is None or not url.startswith("https://"):
        raise PocketfedError(
            "beyond this machine the gateway needs TLS: give --certificate and --key, "
            "or --url https://HOST:PORT to have a certificate made"
        )
    certificate, authority = gateway_certificate(platformdirs.user_state_path("pocketfed") / "gateway", url)
    log.info("phones trust this gateway once they have installed %s", authority)
    return certificate


def _server_context(certificate: str | Path, key: str | Path | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    with explained(f"cannot load {certificate} and {key or 'its key'} as a PEM certificate and its key"):
        context.load_cert_chain(certificate, key)
    return context


def main(**options: Any) -> None:
    with showing_notices():
        gateway(**options)
