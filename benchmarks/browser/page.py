"""What the phones' page costs in Chromium: its download, its start, its memory, and its training.

Training is compared by processor time, which other work disturbs less than the clock. It is the
whole tab's against a whole `pocketfed device` process's, in the same rounds of one fleet.
"""

import argparse
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import psutil

import pocketfed
from pocketfed.broker.transport.address import Access
from pocketfed.commands.demo import QUICKSTART
from pocketfed.commands.gateway import serving_phones

sys.path.append(str(Path(__file__).parents[2]))
from tests.support.brokers import Mosquitto, wait_until
from tests.support.chromium import start_chromium
from tests.support.fleets import Commands, rounds_in, write_demo_plan, write_devices
from tests.support.phones import Page, recording_proxy, renderers, require_parts

WARM_UP_ROUNDS, ROUNDS, VISITS = 3, 10, 3


def processor_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def thread_seconds(browser) -> dict[int, float]:
    return {
        each.id: each.user_time + each.system_time for tab in renderers(browser) for each in tab.threads()
    }


def visit(browser, link: str) -> tuple[Page, list[float]]:
    """Returns the page, and the time until it is ready: on the clock, in its busiest thread, and in all."""
    before, start = thread_seconds(browser), time.monotonic()
    (page := Page(browser, link)).reaches("out")
    used = [seconds - before.get(thread, 0) for thread, seconds in thread_seconds(browser).items()]
    return page, [time.monotonic() - start, max(used), sum(used)]


def write_plan(model: str, folder: Path) -> Path:
    rounds = WARM_UP_ROUNDS + ROUNDS + 1
    if model == "2nn":
        return write_demo_plan(folder, training__rounds=rounds, training__epochs=5)
    changes = {"model.name": model, "training.rounds": rounds, "training.epochs": 1}
    pocketfed.export(pocketfed.read_experiment(QUICKSTART, changes), folder / "plan")
    return folder / "plan"


def main(model: str, folder: Path) -> None:
    require_parts()
    plan, files = write_plan(model, folder), write_devices(folder, {"phone": 600, "native": 600})
    with (
        Mosquitto.open_to_all(folder) as broker,
        Commands(folder) as commands,
        serving_phones(Access(broker=broker.url), "127.0.0.1:0") as url,
        recording_proxy(urlsplit(url).port) as (port, _, received),
        start_chromium(folder / "profile") as browser,
    ):
        for number in range(1, VISITS + 1):
            before = sum(map(len, received))
            page, (clock, busiest, total) = visit(browser, f"http://localhost:{port}/#id=phone")
            print(
                f"visit {number}: {sum(map(len, received)) - before:,} bytes; ready in {clock:.1f} s "
                f"(processor time: {busiest:.1f} s in the busiest thread, {total:.1f} s in all)",
                flush=True,
            )
            if number < VISITS:
                page.driver.close()
        page.join(files["phone"])
        tab = max(renderers(browser), key=lambda each: each.memory_info().rss)
        native = psutil.Process(commands.device("native", files["native"], "--broker", broker.url).pid)
        commands.start("serve", plan, "--out", folder / "run", "--broker", broker.url, "--min-devices", 2)
        samples, private = [], []
        for number in range(WARM_UP_ROUNDS, WARM_UP_ROUNDS + ROUNDS + 1):
            wait_until(lambda number=number: rounds_in(folder / "run") >= number, seconds=600)
            samples.append((processor_seconds(tab), processor_seconds(native)))
            private.append(tab.memory_full_info().uss)
        in_tab, in_native = (
            (last - first) / ROUNDS for first, last in zip(samples[0], samples[-1], strict=True)
        )
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{tab.pid}/status").read_text())[1]) * 1024
        print(f"a round of the {model}: {in_tab:.2f} s against {in_native:.2f} s ({in_tab / in_native:.1f}x)")
        print(
            f"the tab's memory: {peak / 1e6:.0f} MB resident at its peak, with Chromium's shared libraries; ",
            end="",
        )
        print(f"{statistics.median(private) / 1e6:.0f} MB of its own while it trains")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["2nn", "cnn"], default="2nn")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args().model, Path(scratch))
