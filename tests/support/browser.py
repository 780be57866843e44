"""Headless Chromium, or a skipped test."""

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
