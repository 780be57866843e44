"""Uses the page as a person does. Needs chromium and chromedriver on PATH."""

import subprocess
from pathlib import Path

import pytest
from PIL import Image

from tests.support.browser import chromium
from tests.support.serving import PATIENCE_S, serve

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def browser():
    with (
        serve("service.py", Path(__file__).parents[1] / "clients" / "service") as server,
        chromium() as driver,
    ):
        driver.implicitly_wait(PATIENCE_S)
        driver.get(server.url)
        yield driver


def section(browser, name):
    return browser.find_element("xpath", f"//section[.//form[@action='./{name}']]")


def send(browser, name, file=None):
    form = section(browser, name)
    if file:
        form.find_element("css selector", "[type=file]").send_keys(str(file))
    form.find_element("css selector", "button").click()
    status = form.find_element("css selector", ".good, .bad").text
    return int(status.split()[0]), form.find_element("css selector", ".reply")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("upper", '["TEXT"]'),
        ("say", "HelloHello!"),
        ("double", "[[1.0,1.0]]"),
        ("total", '[{"a":1,"b":1,"total":2}]'),
        ("shout", "TEXT"),
        ("words", "text"),
    ],
)
def test_the_example_works_in_the_form_and_in_a_shell(browser, name, expected):
    status, reply = send(browser, name)
    assert (status, reply.text) == (200, expected)
    line = section(browser, name).find_element("css selector", ".curl").text
    assert subprocess.check_output(line, shell=True, text=True) == expected


def test_uploads_and_an_image_reply(browser, tmp_path):
    assert send(browser, "shrink")[0] == 400
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    status, reply = send(browser, "shrink", tmp_path / "a.png")
    assert status == 200
    assert reply.find_element("css selector", "img").get_attribute("src").startswith("blob:")
    size = send(browser, "size", tmp_path / "a.png")[1].text
    assert int(size) == (tmp_path / "a.png").stat().st_size
