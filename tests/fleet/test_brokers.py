"""Names that brokers other than Mosquitto treat specially."""

import pytest

import pocketfed
from tests.support.fleets import finishes, write_demo_plan, write_devices
from tests.support.proxy import Proxy


def assert_trains(commands, folder, url, fleet, ids):
    plan = write_demo_plan(folder, training__rounds=2, fleet__min_devices=len(ids))
    access = "--broker", url, "--fleet", fleet
    serve = commands.start("serve", plan, "--out", folder / "run", *access)
    files = write_devices(folder, dict.fromkeys(ids, 10))
    for process in [*[commands.device(name, path, *access) for name, path in files.items()], serve]:
        finishes(process)
    assert [metrics.cohort for metrics in pocketfed.Run(folder / "run").metrics()] == [ids] * 2


@pytest.mark.parametrize("fleet", ["default", "lab.example"])
def test_a_fleet_trains_on_nats_whatever_its_names(nats, commands, tmp_path, fleet):
    assert_trains(commands, tmp_path, nats.url, fleet, ("$ *>/#+~.", "pi.local", "plain"))


class DotsToSlashes(Proxy):
    """Changes the topics of delivered messages as RabbitMQ does."""

    async def _write(self, writer, packet):
        if packet[0] >> 4 == 3 and writer.get_extra_info("peername")[1] != self._target:
            start = packet.index(b"pocketfed/")
            end = start + int.from_bytes(packet[start - 2 : start])
            packet = packet[:start] + packet[start:end].replace(b".", b"/") + packet[end:]
        await super()._write(writer, packet)


def test_a_fleet_trains_where_dots_come_back_as_slashes(mosquitto, commands, tmp_path):
    with DotsToSlashes(mosquitto.port) as proxy:
        assert_trains(commands, tmp_path, proxy.url, "lab.example", ("pi.local",))


def test_dots_stay_where_they_work_as_existing_acls_and_devices_expect(mosquitto, commands, tmp_path):
    with Proxy(mosquitto.port) as proxy:
        assert_trains(commands, tmp_path, proxy.url, "lab.example", ("pi.local",))
    assert {seen.topic for seen in proxy.seen if "@" not in seen.topic} == {
        f"pocketfed/lab.example/{rest}" for rest in ("beacon", "up/pi.local", "down/pi.local")
    }
