"""The gateway, links and the runtime's parts, without a browser."""

import contextlib
import dataclasses
import gzip
import http.client
import io
import socket
import ssl
import stat
import zipfile
from urllib.parse import parse_qs, urlsplit

import pytest
from cryptography import x509
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import pocketfed
from pocketfed.broker import gateway
from pocketfed.broker.setup.certificates import gateway_certificate
from pocketfed.broker.setup.links import checked_gateway_url
from pocketfed.broker.transport.address import Access, resolve_access
from pocketfed.cli.main import main
from pocketfed.commands.gateway import serving_phones
from pocketfed.core.errors import PocketfedError
from pocketfed.edge_client.browser.parts import FOLDER_VARIABLE, LITERT, read_part
from tests.support.brokers import wait_until


@pytest.fixture
def broker():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        yield listener


def access_to(broker):
    return Access(broker=f"mqtt://127.0.0.1:{broker.getsockname()[1]}")


@pytest.fixture
def host(parts, broker):
    with serving_phones(access_to(broker), "127.0.0.1:0") as url:
        yield f"127.0.0.1:{urlsplit(url).port}"


def get(host, path, **headers):
    with contextlib.closing(http.client.HTTPConnection(host, timeout=30)) as client:
        client.request("GET", path, headers=headers)
        response = client.getresponse()
        return response.status, response.headers, response.read()


def pipe(host, path="/mqtt", **options):
    return connect(f"ws://{host}{path}", proxy=None, **{"origin": f"http://{host}"} | options)


def test_files_come_under_a_strict_policy_and_are_sent_once(host):
    status, headers, body = get(host, "/")
    assert status == 200 and b"What leaves this phone" in gzip.decompress(body)
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert "'unsafe-" not in headers["Content-Security-Policy"]
    assert get(host, "/", **{"If-None-Match": headers["Etag"]})[::2] == (304, b"")
    names = zipfile.ZipFile(io.BytesIO(gzip.decompress(get(host, "/runtime/device.zip")[2]))).namelist()
    assert "pocketfed/edge_client/device.py" in names and all(name.endswith(".py") for name in names)


@pytest.mark.parametrize(
    "path", ["/phone.py", "/../phone.py", "/%2e%2e/site.py", "/runtime/", "/runtime/console.html"]
)
def test_no_other_file_is_served(host, path):
    assert get(host, path)[0] == 404


def test_another_sites_name_or_origin_is_refused(host):
    assert get(host, "/", Host="other.example")[0] == 403
    for origin in "https://other.example", f"https://{host}", "http://127.0.0.1:1", "null", None:
        with pytest.raises(InvalidStatus, match="403"), pipe(host, origin=origin):
            pass


def test_bytes_pass_unchanged_and_either_end_closes_the_other(host, broker):
    with pipe(host) as page, broker.accept()[0] as served:
        page.send(content := bytes(range(256)) * 200)
        assert served.recv(len(content), socket.MSG_WAITALL) == content
        served.sendall(b"reply")
        assert page.recv(30) == b"reply"
        served.close()
        with pytest.raises(ConnectionClosed):
            page.recv(30)
    with pipe(host) as page, broker.accept()[0] as served:
        page.send(bytes(gateway.MAX_FRAME_BYTES + 1))
        assert served.recv(1) == b""


def test_a_page_that_does_not_read_holds_the_broker_back(host, broker):
    with pipe(host, max_queue=1, close_timeout=0), broker.accept()[0] as served, pytest.raises(TimeoutError):
        served.settimeout(0.5)
        for _ in range(100):
            served.sendall(bytes(2**20))


def test_connections_are_bounded(host, monkeypatch):
    monkeypatch.setattr(gateway, "MAX_CONNECTIONS", 2)

    def is_served():
        with contextlib.suppress(OSError):
            return get(host, "/")[0] == 200

    with pipe(host), pipe(host):
        assert not is_served()
    wait_until(is_served)


def test_beyond_loopback_it_needs_tls(capsys):
    assert main(["gateway", "--broker", "mqtt://127.0.0.1:1", "--listen", "gateway.invalid:8765"]) == 1
    assert "needs TLS" in capsys.readouterr().err


def test_its_own_certificate_suits_phones_and_is_kept(parts, broker, tmp_path):
    certificate, authority = gateway_certificate(tmp_path, "https://127.0.0.1:8765")
    issued = x509.load_pem_x509_certificate(content := certificate.read_bytes())
    assert (issued.not_valid_after_utc - issued.not_valid_before_utc).days <= 825
    assert stat.S_IMODE(certificate.stat().st_mode) == 0o600
    assert gateway_certificate(tmp_path, "https://127.0.0.1")[0].read_bytes() == content
    with serving_phones(access_to(broker), "127.0.0.1:0", certificate=certificate) as url:
        host, trust = f"127.0.0.1:{urlsplit(url).port}", ssl.create_default_context(cafile=authority)
        with connect(f"wss://{host}/mqtt", origin=f"https://{host}", ssl=trust, proxy=None) as page:
            page.send(b"!")
            with broker.accept()[0] as served:
                assert served.recv(1) == b"!"


def test_a_link_holds_the_login_in_its_fragment_and_goes_when_revoked(tmp_path, capsys):
    folder, name = tmp_path / "broker", "a&b=c #+é"
    pocketfed.init_broker(folder, "localhost")
    assert (
        main(
            [
                "broker",
                "add-device",
                str(folder),
                name,
                "--fleet",
                "x y",
                "--gateway",
                "https://FL.example:443/",
            ]
        )
        == 0
    )
    (link,) = (word for word in capsys.readouterr().out.split() if word.startswith("https://"))
    address, _, fragment = link.partition("#")
    (join,), (picture,) = folder.glob("*/device-*.json"), folder.glob("*/*.png")
    access = resolve_access(broker=None, join=join, fleet=None)
    assert address == "https://fl.example/"
    assert parse_qs(fragment) == {
        "id": [name],
        "fleet": ["x y"],
        "username": [access.username],
        "password": [access.password],
    }
    assert stat.S_IMODE(picture.stat().st_mode) == 0o600
    pocketfed.revoke(folder, name, fleet="x y")
    assert not picture.exists()


@pytest.mark.parametrize(
    "url",
    ["http://fl.example", "fl.example", "https://fl.example/page", "https://u@fl.example", "https://a:b", ""],
)
def test_a_link_never_leads_to_an_unencrypted_or_malformed_address(url):
    with pytest.raises(PocketfedError, match="must be https"):
        checked_gateway_url(url)


def test_a_part_is_fetched_once_and_only_with_its_pinned_hash(parts, tmp_path, monkeypatch):
    (genuine := tmp_path / "genuine").write_bytes(read_part(LITERT))
    (tmp_path / "npm").write_text(f"#!/bin/sh\n/bin/cp '{genuine}' {LITERT.file}\n")
    (tmp_path / "npm").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv(FOLDER_VARIABLE, str(cache := tmp_path / "cache"))
    with pytest.raises(PocketfedError, match="pinned SHA-256"):
        read_part(dataclasses.replace(LITERT, sha256="0" * 64))
    assert not cache.exists()
    read_part(LITERT)
    (tmp_path / "npm").unlink()
    assert read_part(LITERT) == genuine.read_bytes()
    (cache / LITERT.file).write_bytes(b"damaged")
    with pytest.raises(PocketfedError, match="install npm"):
        read_part(LITERT)
