import contextlib
import http.client
import select
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from pocketfed.broker.coordinator.status import DeviceStatus, FleetStatus, write_status
from pocketfed.core.errors import PocketfedError
from pocketfed.pages import live_view
from pocketfed.pages.live import MOST_CONNECTIONS, MOST_WAITING_TABS, live_page
from pocketfed.pages.live_view import LiveView
from tests.app.pages.runs import PRIVATE, append, make_run, metrics_line


def ask(url, path="/", method="GET", **headers):
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.headers, response.read().decode()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with live_page(make_run(tmp_path_factory.mktemp("live") / "run"), "127.0.0.1:0") as address:
        yield address


def test_the_page_comes_with_a_strict_policy(url):
    status, headers, page = ask(url)
    policy = headers["Content-Security-Policy"]
    assert (status, "72.64%" in page) == (200, True)
    assert policy.startswith("default-src 'none';") and "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy
    assert ask(url, method="HEAD")[0] == 200


@pytest.mark.parametrize("path", ["/run.json", "/plan/manifest.json", "/../run/metrics.jsonl", "/page.js"])
def test_no_file_is_served(url, path):
    assert ask(url, path)[0] == 404


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE"])
def test_the_page_is_read_only(url, method):
    assert ask(url, method=method)[0] == 501


@pytest.mark.parametrize(
    "host", ["example.com", "localhost.example.com:80", "127.0.0.1.example.com", "", "["]
)
def test_a_foreign_host_is_refused(url, host):
    status, _, page = ask(url, Host=host)
    assert (status, "72.64%" in page) == (421, False)


@pytest.mark.parametrize("host", ["localhost:9000", "LOCALHOST", "[::1]:9000"])
def test_a_tunnel_from_another_port_is_welcome(url, host):
    assert ask(url, Host=host)[0] == 200


@pytest.mark.parametrize("count", [MOST_CONNECTIONS - 1, MOST_CONNECTIONS])
def test_idle_connections_hold_nobody_up_until_the_limit(tmp_path, count):
    with live_page(tmp_path, "127.0.0.1:0") as url, contextlib.ExitStack() as idle:
        for _ in range(count):
            idle.enter_context(socket.create_connection(("127.0.0.1", urlsplit(url).port)))
        with pytest.raises(ConnectionError) if count == MOST_CONNECTIONS else contextlib.nullcontext():
            assert ask(url)[0] == 200


@pytest.mark.parametrize(
    "address", ["", "8080", ":8080", "localhost", "localhost:99999", "http://localhost:1"]
)
def test_a_malformed_address_is_explained(tmp_path, address):
    with pytest.raises(PocketfedError, match="must be HOST:PORT"), live_page(tmp_path, address):
        pass


def test_a_port_is_refused_while_in_use_and_free_afterwards(tmp_path):
    with live_page(tmp_path, "127.0.0.1:0") as url:
        taken = urlsplit(url).netloc
        with pytest.raises(PocketfedError, match=f"{taken}: .*in use"), live_page(tmp_path, taken):
            pass
    with live_page(tmp_path, taken) as again:
        assert again == url


def test_open_pages_get_the_final_state_and_leave_a_browser_connections_to_poll_with(tmp_path):
    run = make_run(tmp_path / "run")
    with contextlib.ExitStack() as stack:
        with live_page(run, "127.0.0.1:0") as url:
            ask(url)
            tabs = []
            for _ in range(MOST_WAITING_TABS + 1):
                connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)
                connection.request("GET", "/?end")
                tabs.append(stack.enter_context(connection.getresponse()))
            released = select.select(tabs, [], [], 30)[0]
            assert released[0].read() == b"later"
            append(run, metrics_line(6, test_accuracy=0.99))
        pages = [tab.read().decode() for tab in tabs if tab is not released[0]]
    assert all("99.00%" in page and ">The run is over<" in page for page in pages)


def test_nothing_heavy_is_imported_before_a_look_and_matplotlib_never(tmp_path):
    script = """
import pathlib, sys, urllib.request
from pocketfed.pages import live
def heavy(): print(*sorted({"jinja2", "matplotlib", "numpy", "tensorflow"} & set(sys.modules)))
with live.live_page(pathlib.Path(sys.argv[1]), "127.0.0.1:0") as url:
    heavy()
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read()
    heavy()
"""
    output = subprocess.check_output([sys.executable, "-c", script, make_run(tmp_path / "run")], text=True)
    assert output.splitlines() == ["", "jinja2 numpy"]


def test_looks_in_quick_succession_share_one_page(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(live_view.time, "monotonic", lambda: now[0])
    run = make_run(tmp_path / "run")
    view = LiveView(run)
    first = view.page()
    append(run, metrics_line(6, test_accuracy=0.99))
    assert view.page() is first
    now[0] += 5
    assert b"99.00%" in view.page()


def status_of(*devices):
    return FleetStatus(fleet="f", activity="", rounds_done=5, rounds=12, received=0, goal=0, devices=devices)


def test_devices_in_trouble_come_first(tmp_path):
    run = make_run(tmp_path / "run")
    states = {"p-10": "online", "p-2": "training", "p-30": "offline", "p-40": "rejected"}
    write_status(run, status_of(*(DeviceStatus(name, state, "", 1) for name, state in states.items())))
    page = LiveView(run).page().decode()
    assert sorted(states, key=lambda name: page.index(f">{name}<")) == ["p-40", "p-30", "p-2", "p-10"]


def test_a_private_run_shows_epsilon_and_no_counts_for_devices(tmp_path):
    run = make_run(tmp_path / "run", **PRIVATE)
    write_status(run, status_of(DeviceStatus("phone", "online", "", 0)))
    page = LiveView(run).page().decode()
    assert "ε 2.5" in page and ">phone<" in page
    assert not any(word in page for word in ("Updates", "drift", "Uploaded", "Time in rounds"))


@pytest.mark.parametrize(
    ("rounds", "changes", "shown"),
    [
        (0, {}, "No round has been scored yet."),
        (4, {"test_accuracy": None, "spread": None}, "<dt>Test loss</dt><dd>1</dd>"),
        (4, {"test_accuracy": None, "test_loss": None}, "<dt>Training loss</dt><dd>0.25</dd>"),
        (4, {"seconds": "soon"}, "line 1 is not a round"),
    ],
)
def test_the_page_makes_do_with_what_there_is(tmp_path, rounds, changes, shown):
    assert shown in LiveView(make_run(tmp_path / "run", rounds, **changes)).page().decode()
