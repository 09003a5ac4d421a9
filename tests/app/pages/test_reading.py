"""Reading a value, a target and the best run off a page."""

import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from pocketfed.commands.report import report
from pocketfed.federated.runs.folder import Run
from pocketfed.pages.live import live_page
from pocketfed.pages.png import chart_png
from pocketfed.pages.report_page import compare
from tests.app.pages.looking import as_phone, is_in_sight, texts, wait_for
from tests.app.pages.runs import HOSTILE, append, make_run, metrics_line

# Where on the screen the chart's first line has its point number arguments[1].
PLACE = """
const line = document.querySelector(`${arguments[0]} polyline`);
line.closest("figure").scrollIntoView({block: "center"});
const {x, y} = line.points[arguments[1]].matrixTransform(line.getScreenCTM());
return {x, y};
"""


def test_a_chart_gives_its_values_by_pointer_keyboard_and_touch(browser, tmp_path):
    runs = make_run(tmp_path / "a", 25), make_run(tmp_path / "b", 9, test_accuracy=0.5)
    browser.get(report(runs, tmp_path / "out", names=[HOSTILE, "b"], images=False).page.as_uri())
    place = browser.execute_script(PLACE, "#accuracy-rounds", 3)
    browser.execute_cdp_cmd("Input.dispatchMouseEvent", {"type": "mouseMoved", **place})
    wait_for(browser, "#readout", "Round 4")
    assert texts(browser, "#readout p") == [f"{HOSTILE}70.00%", "b50.00%"]
    assert texts(browser, "img") == []

    browser.find_element(By.CSS_SELECTOR, "#accuracy-bytes .plot").send_keys(Keys.END)
    assert texts(browser, "#readout b") == ["Round 25, 75 MB", "85.00%"]
    ActionChains(browser).send_keys(Keys.PAGE_DOWN, Keys.RIGHT).perform()
    assert texts(browser, "#readout b") == ["Round 16, 48 MB", "82.50%"]
    ActionChains(browser).send_keys(Keys.ESCAPE).perform()
    assert not browser.find_element(By.ID, "readout").is_displayed()

    as_phone(browser)
    place = browser.execute_script(PLACE, "#test-loss-rounds", 15)
    for kind, points in ("touchStart", [place]), ("touchEnd", []):
        browser.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    wait_for(browser, "#readout", "Round 16")
    assert texts(browser, "#readout b") == ["Round 16", "0.5"]
    box = browser.find_element(By.ID, "readout").rect
    assert 0 <= box["x"] < box["x"] + box["width"] <= 390
    assert browser.get_log("browser") == []


def test_a_live_chart_keeps_its_reading_as_rounds_arrive(browser, tmp_path):
    run = make_run(tmp_path / "run")
    with live_page(run, "127.0.0.1:0") as url:
        browser.get(url)
        plot = browser.find_element(By.CSS_SELECTOR, "#accuracy-rounds .plot")
        plot.send_keys(Keys.END, Keys.LEFT)
        append(run, b"".join(map(metrics_line, range(6, 26))))
        wait_for(browser, "#rounds", "25")
        assert texts(browser, "#readout b") == ["Round 4", "70.00%"]
        plot.send_keys(Keys.END)
        assert texts(browser, "#readout b") == ["Round 25", "85.00%"]


def test_a_phone_shows_the_winner_at_once_and_every_figure_of_every_run(browser, tmp_path):
    for at in range(12):
        rate = {"training.learning_rate": (at + 1) / 100}
        make_run(
            tmp_path / "grid" / f"rate={at}", 4, settings=rate, **{"test_accuracy": 0.9} if at == 10 else {}
        )
    as_phone(browser)
    browser.get(report(tmp_path / "grid", tmp_path / "out", target=0.68, images=False).page.as_uri())
    assert texts(browser, "#winner") == ["rate=10 (rate=0.11) reaches the target first, in round 1."]
    assert is_in_sight(browser, "#winner")
    assert texts(browser, ".winner th") == ["rate=10 (rate=0.11)"]
    cut_off = """return [...document.querySelectorAll(".scrolls:has(.runs)")]
      .map((box) => [box.scrollWidth - box.clientWidth, box.scrollHeight - box.clientHeight])"""
    assert browser.execute_script(cut_off) == [[0, 0], [0, 0]]
    assert texts(browser, "#accuracy-rounds figcaption .target") == ["target 68%"]
    assert not any("target" in text for text in texts(browser, ".plot text"))


def test_a_pictures_target_and_baseline_labels_cover_no_curve(tmp_path, monkeypatch):
    run, figures, save = make_run(tmp_path / "run", baselines={"accuracy": 0.5}), [], Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda figure, *a, **k: (save(figure, *a, **k), figures.append(figure))
    )
    chart_png(compare([Run(run)], None, None, {"accuracy": 0.6}).charts[0])
    labels = {text.get_text(): text for text in figures[0].findobj(Text)}
    for label in "target 60%", "baseline 50%":
        assert not labels[label].get_window_extent().overlaps(figures[0].axes[0].bbox)


@pytest.mark.parametrize("target", [0.7, "0.7", "70%", "Accuracy = 0.7", {"accuracy": 0.7}], ids=str)
def test_a_target_takes_the_place_of_the_runs_own(tmp_path, target):
    run = make_run(tmp_path / "run", 9, settings={"training.target_accuracy": 0.5})
    page = report(run, tmp_path / "out", target=target, images=False).page.read_text("utf-8")
    assert "70% in round 4" in page and "target 70%" in page and "target 50%" not in page


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        ({"test_accuracy": 0.8}, (1, "has the best accuracy, 80.00%")),
        ({}, (0, "has the best accuracy, 70.00%, as another run does")),
        ({"test_accuracy": None}, None),
        ({"test_accuracy": 0.8, "settings": {"data.max_test_examples": 10}}, None),
    ],
)
def test_the_winner_is_named_only_among_comparable_runs(tmp_path, second, expected):
    runs = [Run(make_run(tmp_path / "a", 4)), Run(make_run(tmp_path / "b", 4, **second))]
    assert compare(runs, None, None).winner == expected


def test_without_an_accuracy_the_lowest_loss_wins(tmp_path):
    runs = [Run(make_run(tmp_path / str(loss), test_accuracy=None, test_loss=loss)) for loss in (3, 1, 2)]
    assert compare(runs, None, None).winner.at == 1
