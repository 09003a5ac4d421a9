"""The phones' page in Chromium, with a phone's screen, touch and sensors. For tests and benchmarks."""

import contextlib
import os
import socket
import socketserver
import threading
import time
from pathlib import Path

import psutil

from pocketfed.edge_client.browser.parts import FOLDER_VARIABLE, PARTS, parts_folder
from tests.support.programs import require

SCREEN = {"width": 390, "height": 844, "deviceScaleFactor": 1, "mobile": True}
SENSORS = "accelerometer", "linear-acceleration", "gyroscope"


def require_parts():
    os.environ.setdefault(FOLDER_VARIABLE, str(Path(__file__).parents[2] / ".venv" / "browser"))
    require(all((parts_folder() / part.file).is_file() for part in PARTS), "the runtime of the phones' page")


class Page:
    """A window of its own, so that it counts as visible. Pages of different origins share no storage."""

    def __init__(self, browser, link, *, before=None):
        self.browser = browser
        browser.switch_to.window(browser.window_handles[0])
        browser.switch_to.new_window("window")
        self._window = browser.current_page = browser.current_window_handle
        self.command("Emulation.setDeviceMetricsOverride", **SCREEN)
        self.command("Emulation.setTouchEmulationEnabled", enabled=True)
        self.command("Emulation.setFocusEmulationEnabled", enabled=True)
        for sensor in SENSORS:
            self.command("Emulation.setSensorOverrideEnabled", enabled=True, type=sensor)
        if before:
            self.command("Page.addScriptToEvaluateOnNewDocument", source=before)
        browser.get(link)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.driver.close()

    @property
    def driver(self):
        if self.browser.current_page != self._window:
            self.browser.switch_to.window(self._window)
            self.browser.current_page = self._window
        return self.browser

    def command(self, name, **parameters):
        return self.driver.execute_cdp_cmd(name, parameters)

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def text(self, name):
        """What the owner sees of an element."""
        return self.run(
            "const e = document.getElementById(arguments[0]); return e.checkVisibility() ? e.innerText : ''",
            name,
        )

    @property
    def state(self):
        return self.run("return document.getElementById('status').dataset.state")

    def until(self, holds, seconds=120, meanwhile=lambda: time.sleep(0.1)):
        deadline = time.monotonic() + seconds
        while not (result := holds()):
            if time.monotonic() > deadline:
                raise AssertionError(
                    f"timed out at: {self.run('return document.body.innerText + log.textContent')}"
                )
            meanwhile()
        return result

    def reaches(self, *states):
        self.until(lambda: (state := self.state) in states or state == "stopped")
        assert self.state != "stopped" or "stopped" in states, self.run("return log.textContent")

    def tap(self, selector):
        script = """
            const element = document.querySelector(arguments[0]);
            if (!element?.checkVisibility()) return null;
            element.scrollIntoView({block: "center"});
            const box = element.getBoundingClientRect();
            window.tapped = false;
            const note = (event) => (window.tapped = element.contains(event.target));
            addEventListener("click", note, {once: true, capture: true});
            return {x: box.x + box.width / 2, y: box.y + box.height / 2};
        """

        def lands():  # The page may move between the look and the touch.
            if point := self.run(script, selector):
                self.command("Input.dispatchTouchEvent", type="touchStart", touchPoints=[point])
                self.command("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])
                return any(
                    self.run("return window.tapped") is not False or time.sleep(0.05) for _ in range(20)
                )
            return False

        self.until(lands)

    def choose(self, path, field="file"):
        self.driver.find_element("id", field).send_keys(str(path))

    def join(self, data=None):
        self.reaches("out")
        if data is not None:
            self.choose(data)
            self.until(lambda: data.name in self.text("files"))
        self.tap("#join")

    def sense(self, acceleration):
        reading = {"xyz": dict(zip("xyz", map(float, acceleration), strict=True))}
        self.command("Emulation.setSensorOverrideReadings", type="accelerometer", reading=reading)

    def keep_still(self):
        for sensor in SENSORS:
            self.command(
                "Emulation.setSensorOverrideReadings", type=sensor, reading={"xyz": dict.fromkeys("xyz", 0)}
            )


def renderers(browser):
    """The processes that run this browser's pages and their workers."""
    found = []
    for process in psutil.Process(browser.service.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "--type=renderer" in " ".join(process.cmdline()):
                found.append(process)
    return found


@contextlib.contextmanager
def throttled(browser, factor):
    """Stops the pages' processes for most of the time. Chromium's own throttling leaves workers out."""
    processes, done = renderers(browser), threading.Event()

    def cycle():
        while not done.wait(0.01):
            for action, seconds in (psutil.Process.suspend, 0.01 * (factor - 1)), (psutil.Process.resume, 0):
                for process in processes:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        action(process)
                time.sleep(seconds)

    (thread := threading.Thread(target=cycle)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextlib.contextmanager
def recording_proxy(port):
    """Yields its own port, and the bytes that the browser has sent and received on each connection."""
    sent, received = [], []

    def pump(source, target, kept):
        with contextlib.suppress(OSError):
            while piece := source.recv(2**16):
                kept += piece
                target.sendall(piece)
            target.shutdown(socket.SHUT_WR)

    def handle(browser, *_):
        sent.append(up := bytearray())
        received.append(down := bytearray())
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as gateway:
            threading.Thread(target=pump, args=(gateway, browser, down), daemon=True).start()
            pump(browser, gateway, up)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handle) as server:
        server.daemon_threads, server.request_queue_size = True, 32
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server.server_address[1], sent, received
        server.shutdown()
