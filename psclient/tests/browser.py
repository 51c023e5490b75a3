"""Headless Chromium that can reach loopback only."""

import base64
import os
import shutil
from pathlib import Path

from selenium import webdriver


def browser():
    # Without the driver's path, Selenium would try to download one, and would send statistics.
    if not (driver := shutil.which("chromedriver")):
        raise FileNotFoundError("chromedriver is not on PATH. On Debian, install chromium-driver.")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    for flag in (
        "--headless",
        "--disable-gpu",
        "--hide-scrollbars",
        "--disable-quic",
        "--no-first-run",
        "--no-proxy-server",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
    ):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


def set_width(page, width, height=800):
    """Sets the size of what the page is drawn in, which can be narrower than any window."""
    size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)


def screenshot(page, path):
    """Saves a picture of all of the page, however long it is."""
    width, height = page.execute_script("return [innerWidth, document.body.offsetHeight]")
    clip = {"x": 0, "y": 0, "width": width, "height": height, "scale": 1}
    options = {"clip": clip, "captureBeyondViewport": True}
    picture = page.execute_cdp_cmd("Page.captureScreenshot", options)["data"]
    Path(path).write_bytes(base64.b64decode(picture))
