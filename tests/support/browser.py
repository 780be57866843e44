"""Headless Chromium, or a skipped test."""

import contextlib
import os
import shutil

import pytest

_QUIET = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --hide-scrollbars"
_QUIET += " --disable-background-networking --disable-component-update --window-size=1280,1000"


def chromium():
    from selenium import webdriver

    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("install chromium and chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in _QUIET.split() + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


@contextlib.contextmanager
def look_like(browser, width, scheme, height=900):
    """A screen of that size, whose user prefers "light" or "dark"."""
    screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
    try:
        yield
    finally:
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": []})


_UNREADABLE = """
const luminance = colour => colour.match(/[\\d.]+/g).slice(0, 3)
  .map(value => ((value / 255 + 0.055) / 1.055) ** 2.4)
  .reduce((sum, value, at) => sum + value * [0.2126, 0.7152, 0.0722][at], 0.05);
const behind = node => getComputedStyle(node).backgroundColor === "rgba(0, 0, 0, 0)"
  ? behind(node.parentElement) : getComputedStyle(node).backgroundColor;
const found = document.documentElement.scrollWidth > innerWidth ? ["wider than the screen"] : [];
for (const node of document.body.querySelectorAll("*")) {
  const hasText = [...node.childNodes].some(each => each.nodeType === 3 && each.data.trim());
  if (!hasText || !node.checkVisibility()) continue;
  const style = getComputedStyle(node), box = node.getBoundingClientRect();
  const ratio = luminance(node.getCTM ? style.fill : style.color) / luminance(behind(node));
  const card = node.closest("section, article, body").getBoundingClientRect();
  const text = node.textContent;
  if (Math.max(ratio, 1 / ratio) < 4.5) found.push(`faint: ${text}`);
  if (parseFloat(style.fontSize) * (node.getCTM?.().a ?? 1) < 10) found.push(`small: ${text}`);
  if (box.right > card.right && !node.closest(".doc table")) found.push(`cut off: ${text}`);
}
return found;
"""


def unreadable(browser):
    """The texts that leave their card, are under 10 px, or have less contrast than WCAG asks."""
    return browser.execute_script(_UNREADABLE)
