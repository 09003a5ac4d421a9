"""/metrics, as Prometheus's own client library reads it."""

import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from pocketfed.broker.coordinator.backend import Phase
from pocketfed.broker.coordinator.status import DeviceStatus, write_status
from pocketfed.pages.live import live_page
from pocketfed.pages.live_view import LiveView
from pocketfed.pages.prometheus import MOST_NAMED
from tests.app.pages.runs import HOSTILE, append, fleet_of, make_run, metrics_line
from tests.app.pages.test_live import ask


def parsed(text):
    return {
        (sample.name.removeprefix("pocketfed_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def scraped(run):
    return parsed(LiveView(run).metrics().decode())


def test_a_scrape_follows_the_run(tmp_path):
    with live_page(tmp_path / "run", "127.0.0.1:0") as url:
        assert ask(url, "/metrics")[::2] == (200, "")
        run = make_run(tmp_path / "run")
        write_status(run, fleet_of(["online", "online", "slow"], phase=Phase.TRAINING))
        _, headers, text = ask(url, "/metrics")
        append(run, metrics_line(6, test_accuracy=0.25))
        write_status(run, fleet_of([], rounds_done=6, connected=False, forever=True, release=2))
        first, second = parsed(text), parsed(ask(url, "/metrics")[2])
        assert ask(url, "/metrics", Host="example.com")[0] == 421
        append(run, b"damaged\n")
        assert ask(url, "/metrics")[0] == 503
    assert headers["Content-Type"].startswith("text/plain; version=0.0.4")
    assert "# TYPE pocketfed_rounds_total counter" in text
    expected = {
        ("fleet_info", HOSTILE): 1,
        ("phase", "training"): 1,
        ("phase", "resting"): 0,
        ("broker_connected",): 1,
        ("rounds_total",): 5,
        ("rounds_planned",): 12,
        ("answers_received",): 3,
        ("devices", "online"): 2,
        ("devices", "rejected"): 0,
        ("device_in_trouble", "phone-2", "slow"): 1,
        ("uploaded_bytes_total",): 5e6,
    }
    assert {key: first[key] for key in expected} == expected
    assert (second["score", "accuracy"], second["broker_connected",], second["release",]) == (0.25, 0, 2)
    assert ("rounds_planned",) not in second


def test_ids_stay_text_and_a_large_fleet_adds_no_series(tmp_path):
    run = make_run(tmp_path / "run")
    ids = [HOSTILE, 'a"} 1\npocketfed_release 9', "back\\n", "거실의라즈베리파이"]
    sizes = []
    for count in MOST_NAMED, 20 * MOST_NAMED:
        devices = [DeviceStatus(f"p{at}", "offline", "", 1) for at in range(count)]
        devices += [DeviceStatus(name, "rejected", "", 1) for name in ids]
        write_status(run, fleet_of([], devices=tuple(devices)))
        sizes.append(len(series := scraped(run)))
        assert {key[1] for key in series if key[::2] == ("device_in_trouble", "rejected")} == set(ids)
        assert series["devices", "offline"] == count and ("release",) not in series
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(
    "settings",
    [{"privacy.secure_aggregation": True}, {"privacy.epsilon": 4.0}],
    ids=["secure aggregation", "differential privacy"],
)
def test_a_private_run_publishes_only_what_its_status_has(tmp_path, settings):
    runs = [make_run(tmp_path / str(rounds), rounds, settings=settings) for rounds in (0, 5)]
    for run in runs:
        write_status(run, fleet_of(["online"]))
    assert scraped(runs[0]) == scraped(runs[1])
    assert scraped(runs[1])["devices", "online"] == 1


def test_the_manual_names_every_metric_and_no_other(tmp_path):
    run = make_run(tmp_path / "run", baselines={"accuracy": 0.1})
    write_status(run, fleet_of(["slow"], release=1))
    names = {key[0] for key in scraped(run)}
    write_status(run, fleet_of([], release=1, forever=True))
    manual = (Path(__file__).parents[3] / "docs" / "operating.md").read_text("utf-8")
    assert set(re.findall(r"\bpocketfed_(\w+)", manual)) == names | {key[0] for key in scraped(run)}
