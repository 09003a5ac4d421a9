"""The link by which a phone joins. Its login is in the fragment, which a browser sends to no server."""

import contextlib
import io
from urllib.parse import quote, urlencode, urlsplit

from pocketfed.broker.protocol.topics import DEFAULT_FLEET
from pocketfed.broker.transport.address import Access
from pocketfed.core.errors import PocketfedError
from pocketfed.core.hosts import is_loopback

DEFAULT_PORT = 8765
DEFAULT_LISTEN, DEFAULT_GATEWAY = f"127.0.0.1:{DEFAULT_PORT}", f"http://localhost:{DEFAULT_PORT}"


def checked_gateway_url(url: str) -> str:
    """Returns the gateway's origin, spelt as browsers spell it."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna").decode()
        is_secure = parts.scheme == "https" or (parts.scheme == "http" and is_loopback(host))
        if (
            host
            and is_secure
            and not (parts.path.strip("/") or parts.query or parts.fragment or parts.username)
        ):
            port = "" if parts.port in (None, 443 if parts.scheme == "https" else 80) else f":{parts.port}"
            return f"{parts.scheme}://{f'[{host}]' if ':' in host else host}{port}"
    raise PocketfedError(
        f"the gateway's URL must be https://HOST[:PORT], or http://localhost:PORT, not {url!r:.60}"
    )


def link(gateway: str, access: Access) -> str:
    fleet = None if access.fleet == DEFAULT_FLEET else access.fleet
    fields = {"id": access.id, "fleet": fleet, "username": access.username, "password": access.password}
    given = {name: value for name, value in fields.items() if value is not None}
    return f"{gateway}/#{urlencode(given, quote_via=quote)}"


def qr_picture(text: str) -> bytes:
    """A QR code as a PNG file."""
    import segno

    segno.make_qr(text).save(picture := io.BytesIO(), kind="png", scale=8)
    return picture.getvalue()


def qr_text(text: str) -> str:
    """A QR code for a terminal, white on black whatever the terminal's own colours are."""
    import segno

    segno.make_qr(text).terminal(out=(drawing := io.StringIO()), compact=True)
    return "\n".join(f"\x1b[97;40m{line}\x1b[0m" for line in drawing.getvalue().splitlines())
