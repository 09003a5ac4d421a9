"""What the live page says, in Chromium, when the run ends or contact is lost."""

import contextlib
import subprocess
import sys

import pytest
from selenium.webdriver.common.by import By

from pocketfed.broker.coordinator.backend import Phase
from pocketfed.broker.coordinator.status import DeviceStatus, write_status
from pocketfed.core.errors import PocketfedError
from pocketfed.pages.live import MOST_WAITING_TABS, live_page
from tests.app.pages.looking import as_phone, is_in_sight, texts, wait_for
from tests.app.pages.runs import append, fleet_of, make_run, metrics_line

ENDINGS = {
    Phase.FINISHED: (None, "finished", "The run is over", "finished, with the model of round 6"),
    Phase.STOPPED: (KeyboardInterrupt, "training", "The run was stopped", "it was stopped while training"),
    Phase.FAILED: (PocketfedError, "failed: it diverged", "The run has failed", "failed: it diverged"),
}


@contextlib.contextmanager
def hidden(browser, urls=("about:blank",)):
    """Opens other tabs in front, as a reader does, and checks that the browser hid the first."""
    tab = browser.current_window_handle
    browser.execute_script("seen = []; document.onvisibilitychange = () => seen.push(document.hidden)")
    try:
        for url in urls:
            browser.switch_to.new_window("tab")
            browser.get(url)
        yield
    finally:
        for other in set(browser.window_handles) - {tab}:
            browser.switch_to.window(other)
            browser.close()
        browser.switch_to.window(tab)
    assert browser.execute_script("return seen[0]") is True


def leave_and_return(browser):
    """A thawed tab counts as hidden until it has been left and chosen again."""
    tab = browser.current_window_handle
    browser.switch_to.new_window("tab")
    browser.close()
    browser.switch_to.window(tab)


@pytest.mark.parametrize(
    ("away", "phase"),
    [
        *(("hidden", phase) for phase in ENDINGS),
        *((away, Phase.FINISHED) for away in ("paused", "frozen", "crowded")),
    ],
)
def test_a_reader_who_was_away_learns_how_the_run_ended(browser, tmp_path, away, phase):
    fault, activity, contact, summary = ENDINGS[phase]
    run = make_run(tmp_path / "run")
    write_status(run, fleet_of(["training"]))
    with (
        contextlib.ExitStack() as absence,
        contextlib.suppress(KeyboardInterrupt, PocketfedError),
        live_page(run, "127.0.0.1:0") as url,
    ):
        browser.get(url)
        write_status(run, fleet_of(["online"]))
        wait_for(browser, ".states", "1 online")
        if away == "paused":
            browser.find_element(By.ID, "pause").click()
        elif away == "frozen":  # As browsers do to a tab that has been hidden for some minutes.
            browser.execute_cdp_cmd("Page.setWebLifecycleState", {"state": "frozen"})
            absence.callback(leave_and_return, browser)
            absence.callback(browser.execute_cdp_cmd, "Page.setWebLifecycleState", {"state": "active"})
        else:
            others = [url] * (MOST_WAITING_TABS + 2) if away == "crowded" else ["about:blank"]
            absence.enter_context(hidden(browser, others))
        append(run, metrics_line(6, test_accuracy=0.99))
        write_status(run, fleet_of(["online"], phase=phase, activity=activity, rounds_done=6))
        if fault:
            raise fault
    wait_for(browser, "#connection", contact)
    if away == "paused":
        assert texts(browser, "#rounds dd")[0] == "5 of 12"
        browser.find_element(By.ID, "pause").click()
    assert texts(browser, "#connection") == [contact]
    assert texts(browser, "#activity")[0].endswith(summary)
    assert [texts(browser, f"#{tile} dd")[0] for tile in ("quality", "answers")] == ["99.00%", "\N{EN DASH}"]


def test_a_lost_broker_and_a_killed_coordinator_stay_in_sight_on_a_phone(browser, tmp_path):
    run = make_run(tmp_path / "run")
    write_status(run, fleet_of(["unknown"], connected=False))
    script = """
import pathlib, sys
from pocketfed.pages.live import live_page
with live_page(pathlib.Path(sys.argv[1]), "127.0.0.1:0") as url:
    print(url, flush=True)
    sys.stdin.read()
"""
    as_phone(browser)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script, run], **pipes) as coordinator:
        browser.get(coordinator.stdout.readline())
        assert texts(browser, "#connection") == ["No contact with the broker"]
        write_status(run, fleet_of(["online"]))
        wait_for(browser, "#connection", "Live")
        assert browser.execute_script("scrollTo(0, 1500); return scrollY") == 1500
        coordinator.kill()
    wait_for(browser, "#connection", "not answering")
    assert is_in_sight(browser, "#connection")


def test_a_run_without_end_shows_its_release_and_no_last_round(browser, tmp_path):
    run = make_run(tmp_path / "run", 20)
    devices = tuple(DeviceStatus(name, "online", "", 1, has_release=name != "c") for name in "abc")
    resting = {"phase": Phase.RESTING, "activity": "resting until devices have new data", "goal": 0}
    write_status(run, fleet_of([], devices=devices, forever=True, release=4, best_round=15, **resting))
    with live_page(run, "127.0.0.1:0") as url:
        browser.get(url)
        assert texts(browser, "#activity")[0].endswith(resting["activity"])
    assert texts(browser, "#rounds dd") == ["20"]
    assert texts(browser, "#release dd") == ["4 of round 15", "on 2 of 3 devices"]
    assert texts(browser, "#quality dd")[1] == "latest round"
