"""Reads what a page in the browser shows."""

from selenium.webdriver.support.wait import WebDriverWait

# Whether the element is on the screen, whole, with nothing over its middle.
_IN_SIGHT = """
const node = document.querySelector(arguments[0]), box = node.getBoundingClientRect();
return box.top >= 0 && box.left >= 0 && box.bottom <= innerHeight && box.right <= innerWidth
  && node.contains(document.elementFromPoint(box.left + box.width / 2, box.top + box.height / 2));
"""


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map((node) => node.textContent)"
    return browser.execute_script(script, selector)


def wait_for(browser, selector, text):
    WebDriverWait(browser, 60, 0.1).until(lambda _: text in "".join(texts(browser, selector)))


def is_in_sight(browser, selector):
    return browser.execute_script(_IN_SIGHT, selector)


def as_phone(browser):
    phone = {"width": 390, "height": 700, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
