"""Both pages, in Chromium."""

import contextlib
import dataclasses

import pytest
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from pocketfed.broker.coordinator.status import write_status
from pocketfed.commands.report import report
from pocketfed.core.experiment import read_experiment
from pocketfed.federated.round_metrics import Observer
from pocketfed.federated.runs.folder import Run
from pocketfed.inputs.federation import load_federation
from pocketfed.local.rehearsal import run_rehearsal
from pocketfed.pages.live import live_page
from pocketfed.runtime.plan import read_plan
from tests.app.pages.looking import texts, wait_for
from tests.app.pages.runs import HOSTILE, QUICKSTART, append, fleet_of, make_run, metrics_line

# The least contrast between any text and the nearest background behind it, by WCAG's formula.
LEAST_CONTRAST = """
const pixel = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
function luminance(colour) {
  pixel.fillStyle = colour;
  pixel.fillRect(0, 0, 1, 1);
  const [r, g, b] = [...pixel.getImageData(0, 0, 1, 1).data]
    .map((c) => c / 255).map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4));
  return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
}
return Math.min(...[...document.querySelectorAll("header *, main *")]
  .filter((node) => node.checkVisibility() && [...node.childNodes].some((child) => child.data?.trim()))
  .map((node) => {
    let behind = node;
    while (getComputedStyle(behind).backgroundColor === "rgba(0, 0, 0, 0)") behind = behind.parentElement;
    const ink = luminance(getComputedStyle(node)[node instanceof SVGElement ? "fill" : "color"]);
    const paper = luminance(getComputedStyle(behind).backgroundColor);
    return Math.max(ink / paper, paper / ink);
  }));
"""


def test_a_rehearsed_fleet_is_followed_to_its_end_and_a_hostile_name_stays_text(browser, tmp_path):
    federation = load_federation(read_experiment(QUICKSTART / "experiment.toml"))
    names = [HOSTILE, "phone-2", "phone-10"]
    federation = dataclasses.replace(
        federation, rows=dict(zip(names, federation.rows.values(), strict=False))
    )
    plan = read_plan(QUICKSTART / "plan").amended(rounds=2, min_devices=3)
    with live_page(tmp_path / "run", "127.0.0.1:0") as url:
        browser.get(url)
        assert texts(browser, "#activity") == ["Waiting for the run to start."]
        run_rehearsal(plan, federation, tmp_path / "run", None, Observer(), processes=1)
        wait_for(browser, "#activity", "finished")
        assert browser.get_log("browser") == []
    assert sorted(texts(browser, "#devices tbody th")) == sorted(names)
    assert texts(browser, "#devices tbody td:last-child") == ["2", "2", "2"]
    assert texts(browser, "img") == []
    assert texts(browser, "#quality dd")[0] == f"{Run(tmp_path / 'run').metrics()[-1].test_accuracy:.2%}"
    assert texts(browser, "#rounds dd")[0] == "2 of 2"
    wait_for(browser, "#connection", "The run is over")

    browser.get_log("browser")
    browser.get(report(tmp_path / "run", tmp_path / "report", images=False).page.as_uri())
    assert texts(browser, ".clients title")[0].startswith(f"{HOSTILE}, 400 examples; ")
    assert texts(browser, "img") == []
    assert browser.get_log("browser") == []


def test_an_update_keeps_the_readers_place_and_a_stop_is_noticed(browser, tmp_path):
    run = make_run(tmp_path / "run")
    write_status(run, fleet_of(["online"] * 100))
    with contextlib.suppress(KeyboardInterrupt), live_page(run, "127.0.0.1:0") as url:
        browser.get(url)
        roster = browser.find_element(By.CSS_SELECTOR, "#devices .scrolls")
        browser.execute_script("arguments[0].focus(); arguments[0].scrollTop = 500", roster)
        write_status(run, fleet_of(["training"] * 100))
        append(run, metrics_line(6, test_accuracy=0.5))
        wait_for(browser, "#quality", "50.00%")
        assert texts(browser, ".states li") == ["100 training"]
        assert browser.switch_to.active_element == roster
        assert roster.get_property("scrollTop") == 500
        browser.find_element(By.ID, "pause").send_keys(Keys.ENTER)
        wait_for(browser, "#connection", "Paused")
        browser.find_element(By.ID, "pause").send_keys(Keys.ENTER)
        raise KeyboardInterrupt
    wait_for(browser, "#connection", "The run was stopped")
    assert texts(browser, "#quality dd")[0] == "50.00%"


def test_a_report_keeps_names_as_text_and_brings_a_chosen_run_forward(browser, tmp_path):
    names = [HOSTILE, "</title></svg></script><script>alert(1)</script>"]
    runs = [make_run(tmp_path / name, mix={HOSTILE: [1, 2]}, labels=tuple(names)) for name in "ab"]
    browser.get(report(runs, tmp_path / "out", names=names, title=names[1], images=False).page.as_uri())
    assert texts(browser, "#summary tbody th") == texts(browser, ".key li") == names
    assert browser.title == f"{names[1]} · pocketfed"
    assert (len(texts(browser, "script")), texts(browser, "img")) == (1, [])
    browser.find_elements(By.CSS_SELECTOR, ".legend button")[1].send_keys(Keys.ENTER)
    assert texts(browser, "#drift-rounds .behind title") == [f"{HOSTILE}: 1.2 at the end"]
    assert browser.get_log("browser") == []

    browser.execute_script("document.body.insertAdjacentHTML('beforeend', '<style>h1 {color: red}</style>')")
    assert "Content Security Policy" in browser.get_log("browser")[0]["message"]


@pytest.mark.parametrize("page", ["report", "live"])
def test_a_page_fits_a_phone_and_is_legible_light_and_dark(browser, tmp_path, page):
    run = make_run(tmp_path / ("long" * 30), mix={"w" * 100: [1, 2]}, labels=("l" * 100, "b"))
    write_status(run, fleet_of(["online", "training", "slow", "rejected", "offline"]))
    phone = {"width": 340, "height": 700, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    with contextlib.suppress(KeyboardInterrupt), live_page(run, "127.0.0.1:0") as url:
        browser.get(url if page == "live" else report(run, tmp_path / "out", images=False).page.as_uri())
        raise KeyboardInterrupt
    assert browser.execute_script("return document.documentElement.scrollWidth") == 340
    backgrounds = set()
    for scheme in "light", "dark":
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        backgrounds.add(browser.execute_script("return getComputedStyle(document.body).backgroundColor"))
        assert 4.5 <= browser.execute_script(LEAST_CONTRAST) <= 21
    assert len(backgrounds) == 2
