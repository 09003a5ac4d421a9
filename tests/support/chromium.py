"""Real Chromium, which reaches nothing but loopback."""

import os
import shutil

from selenium import webdriver

from tests.support.programs import require

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


def start_chromium(profile):
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    driver = shutil.which("chromedriver")
    require(program and driver, "Chromium with chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in *FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * as_root:
        options.add_argument(flag)
    # Told where the driver is, Selenium does not start the manager that downloads one.
    return webdriver.Chrome(options, webdriver.ChromeService(driver))
