"""The systemd unit's command, run in a folder that is laid out as systemd and the manual would."""

import configparser
import json
import re
import shlex
import shutil
from pathlib import Path

import pocketfed
from pocketfed.broker.setup.certificates import issue
from pocketfed.cli.main import main
from tests.support.brokers import Mosquitto, free_port, wait_until
from tests.support.fleets import finishes, write_demo_plan, write_devices

ROOT = Path(__file__).parents[2]


def test_the_service_finds_its_certificates_and_anyone_can_use_its_model(needs_mosquitto, commands, tmp_path):
    def arguments(command):
        return [f"{tmp_path}{word}" if word[0] == "/" else word for word in shlex.split(command)[1:]]

    unit = configparser.ConfigParser(interpolation=None)
    unit.read(ROOT / "deploy/pocketfed-device.service")
    service, port = unit["Service"], free_port()
    etc, data = tmp_path / "etc/pocketfed", tmp_path / "srv/pocketfed/data"
    state = tmp_path / "var/lib" / service["StateDirectory"]
    for folder in etc, data, state:
        folder.mkdir(parents=True)
    # A dynamic user's state lies in /var/lib/private, which only root can enter.
    state.chmod(0o700 if service.getboolean("DynamicUser") else int(service["StateDirectoryMode"], 8))

    logins = pocketfed.init_broker(tmp_path / "broker", "127.0.0.1", port=port, bind="127.0.0.1")
    join = json.loads(pocketfed.add_devices(tmp_path / "broker", "pi").devices["pi"].read_text())
    pair = issue(["pi"])
    (etc / "pi.crt").write_bytes(pair.broker)
    (etc / "pi.key").write_bytes(pair.broker_key)
    (etc / "join.json").write_text(json.dumps(join | {"certificate_file": "pi.crt", "key_file": "pi.key"}))
    (examples,) = write_devices(data, {"pi": 40}).values()

    plan = write_demo_plan(tmp_path, training__rounds=1, fleet__min_devices=1)
    with Mosquitto(logins.config, port):
        device = commands.start(*arguments(service["ExecStart"]), umask=int(service["UMask"], 8))
        coordinator = commands.start("serve", plan, "--out", tmp_path / "run", "--join", logins.coordinator)
        finishes(coordinator)
        device.terminate()
        finishes(device, 130)

    for path in state, *state.rglob("*"):
        assert path.stat().st_mode & 0o007 == (0o005 if path.is_dir() else 0o004), path
    (predict,) = re.findall(r"^/opt/\S+ predict .*", (ROOT / "docs/deployment.md").read_text(), re.M)
    assert main([str(examples) if word == "new.csv" else word for word in arguments(predict)]) == 0


def test_the_coordinators_unit_starts_before_its_broker_and_stops_cleanly(
    needs_mosquitto, commands, tmp_path
):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(ROOT / "deploy/pocketfed-serve.service")
    service, port = unit["Service"], free_port()
    words = shlex.split(service["ExecStart"].replace(":8080", ":0"))[1:]
    state = tmp_path / "var/lib" / service["StateDirectory"]
    shutil.copytree(ROOT / "tests/stored/format-1/plan", state / "plan")
    logins = pocketfed.init_broker(tmp_path / "broker", "127.0.0.1", port=port, bind="127.0.0.1")
    (tmp_path / "etc/pocketfed").mkdir(parents=True)
    shutil.copy(logins.coordinator, tmp_path / "etc/pocketfed/coordinator.json")
    coordinator = commands.start(*(f"{tmp_path}{word}" if word[0] == "/" else word for word in words))
    wait_until(lambda: "waiting for the broker" in coordinator.log())
    wait_until(lambda: (state / "run/status.json").exists())
    assert not pocketfed.status(state / "run").connected
    with Mosquitto(logins.config, port):
        wait_until(lambda: pocketfed.status(state / "run").connected)
        coordinator.terminate()
        finishes(coordinator, int(service["SuccessExitStatus"]))
