"""The page, `status` and /metrics follow a real coordinator through the loss of its broker and a restart."""

import re
import signal

from pocketfed.commands.status import main
from tests.app.pages.looking import texts, wait_for
from tests.app.pages.test_live import ask
from tests.app.pages.test_prometheus import parsed
from tests.support.brokers import free_port, wait_until
from tests.support.fleets import finishes, write_demo_plan, write_devices


def test_a_fleet_that_loses_its_broker_and_its_coordinator(browser, mosquitto, commands, tmp_path, capsys):
    def status():
        main(tmp_path / "run")
        return capsys.readouterr().out

    plan = write_demo_plan(tmp_path, training__rounds=2, fleet__min_devices=1, fleet__heartbeat=2.0)
    files, address = write_devices(tmp_path, {"good": 20, "test": 20}), f"127.0.0.1:{free_port()}"
    (unfit := tmp_path / "unfit.csv").write_text("a,b\n1,2\n")
    serve = "serve", plan, "--broker", mosquitto.url, "--out", tmp_path / "run", "--page", address
    serve += "--forever", "--test-data", files["test"]
    coordinator = commands.start(*serve)
    commands.device("부엌", files["good"], "--broker", mosquitto.url, "--forever")
    shed = commands.device("shed", unfit, "--broker", mosquitto.url)
    wait_until(lambda: "live page" in coordinator.log())
    browser.get(url := f"http://{address}/")
    wait_for(browser, "#activity", "resting until devices have new data")
    wait_for(browser, "#devices", "does not fit")
    wait_until(lambda: re.search(r"2 rounds done; resting.*\nrelease \d, of round", status()))
    shed.kill()

    coordinator.send_signal(signal.SIGTERM)
    finishes(coordinator, 130)
    wait_for(browser, "#connection", "The run was stopped")
    assert "it was stopped while resting" in status() and "as last known" in status()

    commands.start(*serve)
    wait_for(browser, "#connection", "Live")
    wait_for(browser, ".states", "1 online")
    wait_until(lambda: "\n부엌    online" in status())  # The file is written a moment after the page.
    assert "\nshed    rejected" in status()
    assert texts(browser, "#devices tbody th") == ["shed", "부엌"]
    assert "does not fit" in texts(browser, "#devices tbody tr")[0]
    assert texts(browser, "#devices tbody td:last-child")[1] == "2"

    mosquitto.kill()
    wait_for(browser, "#connection", "No contact with the broker")
    wait_for(browser, ".states", "1 unknown")
    wait_until(lambda: "waiting for the broker" in status())
    assert parsed(ask(url, "/metrics")[2])["broker_connected",] == 0
