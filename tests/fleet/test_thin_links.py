"""The real commands over Mosquitto, through a proxy that holds a link to a rate, with default timers."""

import threading

import pytest

import pocketfed
from pocketfed.broker.protocol.messages import Chunk
from pocketfed.broker.transport.address import Access
from pocketfed.edge_client.runner import run_rehearsed_devices
from pocketfed.edge_client.state import DeviceState
from tests.support.brokers import wait_until
from tests.support.fleets import finishes, rounds_in, write_demo_plan, write_devices
from tests.support.links import overheads
from tests.support.proxy import Proxy


def assert_thrifty(link, run, devices):
    (metrics,) = pocketfed.Run(run).metrics()
    assert (len(metrics.cohort), metrics.attempts) == (devices, 1)
    up, down = overheads([(seen.topic, seen.payload) for seen in link.seen])
    print(f"up {up:.3f}, down {down:.3f}")
    assert max(up, down) < 1.05


def one_slow_round(mosquitto, commands, folder, rate, **settings):
    plan = write_demo_plan(folder, training__rounds=1, fleet__min_devices=1, **settings)
    with Proxy(mosquitto.port, bits_per_second=rate) as link:
        device = commands.device("a", write_devices(folder, {"a": 200})["a"], "--broker", link.url)
        commands.start("serve", plan, "--broker", mosquitto.url, "--out", folder / "run")
        wait_until(lambda: rounds_in(folder / "run"), seconds=60 + 2e7 / rate)
        assert "lost the broker" not in device.log()
    return link


def test_no_chunk_travels_twice(mosquitto, commands, tmp_path):
    link = one_slow_round(mosquitto, commands, tmp_path, 320e3, compression__level="safe")
    chunks = [seen.payload for seen in link.seen if isinstance(seen.message, Chunk)]
    assert len(chunks) == len(set(chunks)) > 5


@pytest.mark.long
@pytest.mark.parametrize("rate", [20e3, 40e3])
def test_a_slow_device_counts_and_wastes_little(mosquitto, commands, tmp_path, rate):
    assert_thrifty(one_slow_round(mosquitto, commands, tmp_path, rate), tmp_path / "run", 1)


@pytest.mark.long
def test_forty_devices_share_the_coordinators_link(mosquitto, commands, tmp_path):
    plan = write_demo_plan(tmp_path, training__rounds=1, fleet__min_devices=40)
    files = write_devices(tmp_path, {f"d{at}": 5 for at in range(40)})
    fleet = files, Access(broker=mosquitto.url), DeviceState(tmp_path / "state")
    threading.Thread(target=run_rehearsed_devices, args=fleet, daemon=True).start()
    with Proxy(mosquitto.port, bits_per_second=8 * 512 * 1024) as link:
        finishes(commands.start("serve", plan, "--broker", link.url, "--out", tmp_path / "run"), seconds=900)
    assert_thrifty(link, tmp_path / "run", 40)
