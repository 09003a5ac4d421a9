"""Two pages and two native devices, over Mosquitto with TLS and ACLs. All the tests share them."""

import contextlib
import dataclasses
import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest

import pocketfed
from pocketfed.broker.transport.address import Access, resolve_access
from pocketfed.commands.demo import QUICKSTART
from pocketfed.commands.gateway import serving_phones
from pocketfed.federated.checkpoint import Checkpoint
from pocketfed.federated.runs.folder import Run
from pocketfed.local.rehearsal import start_devices
from pocketfed.runtime.plan import read_plan, write_plan
from tests.support.brokers import MOSQUITTO, Mosquitto, free_port
from tests.support.fleets import (
    Commands,
    demo_plan,
    finishes,
    recompute,
    relative_error,
    rounds_in,
    write_devices,
)
from tests.support.phones import Page, throttled
from tests.support.programs import require

ANN = "<b>Ann & co</b> #1"
SIZES = {ANN: 400, "bob": 90, "pi": 60, "shed": 45}
# Headless Chromium has no battery and no screen. The page's small packets are recorded. From the round
# `heldFrom` on, its uploads are lost, which keeps that round open for as long as a test needs.
INSTRUMENTS = """
    window.battery = {charging: true};
    navigator.getBattery = async () => battery;
    window.wakeLocks = 0;
    navigator.wakeLock.request = async () => (wakeLocks++, {release: () => wakeLocks--});
    window.sent = [];
    const send = WebSocket.prototype.send;
    WebSocket.prototype.send = function (bytes) {
        if (bytes.length < 1000) sent.push(new TextDecoder().decode(bytes));
        else if (+explanation.innerText.match(/round (\\d+)/)?.[1] >= +sessionStorage.heldFrom) {
            return (window.isHeld = true);
        }
        send.call(this, bytes);
    };
"""


@pytest.fixture(scope="module")
def fleet(browser, tmp_path_factory):
    require(MOSQUITTO, "Mosquitto")
    folder, broker_port, port = tmp_path_factory.mktemp("fleet"), free_port(), free_port()
    files, runs = write_devices(folder, SIZES), itertools.count()
    join = pocketfed.init_broker(
        folder / "broker", "127.0.0.1", port=broker_port, bind="127.0.0.1"
    ).coordinator
    first = pocketfed.add_devices(folder / "broker", ANN, gateway=f"http://localhost:{port}")
    others = pocketfed.add_devices(folder / "broker", "bob", "pi", "shed", gateway=f"http://127.0.0.1:{port}")

    def restart_gateway():
        gateway.close()
        access = resolve_access(broker=None, join=join, fleet=None)
        gateway.enter_context(serving_phones(access, f"127.0.0.1:{port}"))

    def serve(plan, devices=4):
        run = folder / f"run-{next(runs)}"
        write_plan(plan, run.with_suffix(".plan"))
        options = "--join", join, "--min-devices", devices, "--no-page"
        process = commands.start("serve", run.with_suffix(".plan"), "--out", run, *options)
        process.run = run
        return process

    with (
        Mosquitto(first.config, broker_port) as broker,
        Commands(folder) as commands,
        contextlib.ExitStack() as gateway,
    ):
        native = [
            commands.device(name, files[name], "--join", others.devices[name], "--forever")
            for name in ("pi", "shed")
        ]
        restart_gateway()
        with (
            Page(browser, first.links[ANN], before=INSTRUMENTS) as ann,
            Page(browser, others.links["bob"]) as bob,
        ):
            ann.join(files[ANN])
            bob.join(files["bob"])
            yield SimpleNamespace(
                folder=folder,
                files=files,
                broker=broker,
                native=native,
                ann=ann,
                bob=bob,
                serve=serve,
                restart_gateway=restart_gateway,
                links=first.links | others.links,
            )


def whole_rounds(**changes):
    """A plan whose rounds need every device."""
    return demo_plan(**{"training__rounds": 1, "fleet__quorum": 1.0, "fleet__heartbeat": 3} | changes)


def update_of(plan, run):
    return Run(run).checkpoint().weights - Checkpoint.initial(plan).weights


def test_the_login_leaves_the_address_bar_and_names_stay_text(fleet):
    assert "password=" in fleet.links[ANN]
    assert fleet.ann.driver.current_url == fleet.links[ANN].partition("#")[0]
    assert ANN in fleet.ann.text("who")


@pytest.mark.parametrize("level", ["none", "safe"])
def test_a_round_matches_one_of_native_devices(fleet, mosquitto, tmp_path, level):
    plan = whole_rounds(compression__level=level)
    mixed = fleet.serve(plan)
    write_plan(plan, tmp_path / "plan")
    with start_devices(fleet.files, Access(broker=mosquitto.url), tmp_path / "state"):
        native = pocketfed.serve(tmp_path / "plan", tmp_path / "run", broker=mosquitto.url, min_devices=4)
    finishes(mixed)
    assert Run(mixed.run).metrics()[0].clients == 4
    assert relative_error(Run(mixed.run).checkpoint().weights, native.checkpoint().weights) < 1e-4
    # With compression, a last digit can move a value to the next step of the quantiser.
    tolerance = 1e-4 if level == "none" else 1e-2
    assert relative_error(update_of(plan, mixed.run), update_of(plan, native.path)) < tolerance


def test_a_reload_a_frozen_tab_and_restarts_in_mid_round_lose_nothing(fleet):
    ann = fleet.ann

    def freeze():
        ann.command("Emulation.setFocusEmulationEnabled", enabled=False)  # A visible page is never frozen.
        ann.command("Page.setWebLifecycleState", state="frozen")
        status = serve.run / "status.json"
        ann.until(
            lambda: any(each["state"] == "offline" for each in json.loads(status.read_text())["devices"])
        )
        ann.command("Page.setWebLifecycleState", state="active")
        ann.command("Emulation.setFocusEmulationEnabled", enabled=True)

    def restart_broker():
        fleet.broker.kill()
        fleet.broker.start()

    upsets = ann.browser.refresh, freeze, fleet.restart_gateway, restart_broker
    plan = whole_rounds(training__rounds=len(upsets), training__learning_rate=0.01, fleet__heartbeat=1)
    ann.run("sessionStorage.heldFrom = 1")
    serve = fleet.serve(plan)
    for number, upset in enumerate(upsets, 1):
        ann.until(lambda: ann.run("return window.isHeld"))
        assert rounds_in(serve.run) == number - 1
        upset()
        ann.run(
            "sessionStorage.heldFrom = arguments[0]; isHeld = false",
            number + 1 if number < len(upsets) else "none",
        )
    finishes(serve, seconds=300)
    *_, expected = recompute(plan, fleet.files, [SIZES] * len(upsets))
    assert relative_error(update_of(plan, serve.run), expected - Checkpoint.initial(plan).weights) < 1e-3
    assert [each.clients for each in Run(serve.run).metrics()] == [4] * len(upsets)


def test_the_page_shows_the_models_own_score_and_predictions(fleet):
    finishes(serve := fleet.serve(whole_rounds(training__rounds=2, training__epochs=3)))
    bob, data = fleet.bob, fleet.files["bob"]
    labels = [each.label for each in pocketfed.predict(data, model=serve.run)]
    accuracy = np.mean(np.array(labels, int) == np.load(data)["y"])
    bob.until(lambda: "from round 2" in bob.text("score-note"))
    assert bob.text("score") == f"{accuracy:.0%} right"
    bob.choose(data, "try-file")
    shown = bob.until(
        lambda: bob.run("return [...predictions.querySelectorAll('span')].map((e) => e.innerText)")
    )
    assert shown == [f"{at}. {label}" for at, label in enumerate(labels[:20], 1)]


def statuses(page):
    """The status messages that the page has sent since this was last called."""
    packets = page.run("return sent.splice(0)")
    return [json.loads(packet.partition("PF\x01\x02")[2]) for packet in packets if "PF\x01\x02" in packet]


def test_pausing_and_the_charger_reach_the_fleet_and_release_the_screen(fleet):
    ann = fleet.ann

    def becomes(state, *, resting):
        ann.reaches(state)
        ann.until(lambda: [each.get("resting", False) for each in statuses(ann)][-1:] == [resting])
        assert ann.run("return wakeLocks") == (not resting)

    ann.tap("#pause")
    becomes("paused", resting=True)
    ann.tap("#pause")
    becomes("ready", resting=False)
    ann.tap("#charger")
    ann.run("battery.charging = false; battery.onchargingchange()")
    becomes("unplugged", resting=True)
    ann.run("battery.charging = true; battery.onchargingchange()")
    becomes("ready", resting=False)


def test_it_rejoins_after_being_offline(fleet):
    ann = fleet.ann
    for is_offline, state in (True, "connecting"), (False, "ready"):
        ann.command("Network.enable")
        ann.command(
            "Network.emulateNetworkConditions",
            offline=is_offline,
            latency=0,
            downloadThroughput=-1,
            uploadThroughput=-1,
        )
        ann.reaches(state)


def test_a_second_tab_keeps_out_of_the_first_ones_storage(fleet):
    with Page(fleet.ann.browser, fleet.links[ANN]) as second:
        second.reaches("unusable")
        assert second.text("headline") == "Already open"


def test_a_file_that_does_not_fit_is_named(fleet, tmp_path):
    bob = fleet.bob
    (tmp_path / "cat.jpg").write_bytes(b"")
    bob.choose(tmp_path / "cat.jpg")
    assert "photos" in bob.until(lambda: bob.text("trouble-text"))
    bob.tap("#trouble-close")
    np.savez(tmp_path / "other.npz", x=np.zeros((500, 3)), y=np.zeros(500, int))
    bob.choose(tmp_path / "other.npz")
    bob.until(lambda: "use these yet: other.npz" in bob.text("data-summary"))
    bob.tap("#files li:last-child button")
    bob.until(lambda: bob.text("data-summary").startswith("90 examples"))


def test_a_revoked_link_is_refused_and_everything_can_be_deleted(fleet):
    bob, stored = fleet.bob, "return indexedDB.databases().then((all) => [all.length, localStorage.length])"
    assert pocketfed.revoke(fleet.folder / "broker", "bob").reloaded
    bob.reaches("denied")
    assert bob.text("headline") == "This link no longer works"
    assert bob.run(stored) == [2, 1]
    bob.tap("#delete")
    bob.tap("#really-delete")
    bob.reaches("deleted")
    assert bob.run(stored) == [0, 0]


def test_the_cnn_trains_four_times_slower_with_heartbeats_all_along(fleet, tmp_path):
    for process in fleet.native:
        process.kill()
    if fleet.bob.text("leave"):
        fleet.bob.tap("#leave")
    changes = {"model.name": "cnn", "training.rounds": 1, "training.epochs": 3, "fleet.heartbeat": 2}
    pocketfed.export(pocketfed.read_experiment(QUICKSTART, changes), tmp_path / "plan")
    statuses(fleet.ann)
    serve = fleet.serve(read_plan(tmp_path / "plan"), devices=1)
    with throttled(fleet.ann.browser, 4):
        fleet.ann.until(lambda: rounds_in(serve.run), seconds=600)
    finishes(serve)
    assert Run(serve.run).metrics()[0].attempts == 1
    assert {each["progress"] for each in statuses(fleet.ann) if 0.1 < each.get("progress", 0) < 0.99}


@pytest.mark.parametrize("need", ["secure aggregation", "photos"])
def test_a_plan_that_needs_more_is_refused_by_name(fleet, need):
    ann, plan = fleet.ann, demo_plan(privacy__secure_aggregation=need != "photos", fleet__heartbeat=0.5)
    if need == "photos":
        schema = dataclasses.replace(plan.manifest.schema, image_shape=(28, 28, 3))
        plan = dataclasses.replace(plan, manifest=dataclasses.replace(plan.manifest, schema=schema))
    serve = fleet.serve(plan, devices=10)
    ann.until(lambda: serve.log())
    if ann.state == "stopped":
        ann.tap("#retry")
    ann.until(lambda: f"uses {need}, which this page does not support" in ann.text("explanation"))
    serve.terminate()
    serve.wait()
