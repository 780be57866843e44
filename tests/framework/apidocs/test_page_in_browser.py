"""Uses the page as a person does. Needs chromium and chromedriver on PATH."""

import subprocess
from pathlib import Path

import pytest
from PIL import Image

from tests.support.browser import chromium, look_like, unreadable
from tests.support.serving import PATIENCE_S, serve, serve_source, wait_until

pytestmark = pytest.mark.full

SOURCE = '''
from collections.abc import Iterator
import pydantic
import corkserve
from tests.support.gate import hold

@corkserve.service
class Writer:
    """Writes **text**. See [the guide](https://example.com/guide).

    ## Limits

    | Language | Longest text | Model |
    |---|---|---|
    | English | 4,000 characters | `a_model_with_quite_a_long_name_that_cannot_break` |
    """

    @corkserve.api
    def nested(
        self, the_name_of_this_parameter_is_rather_long: int = pydantic.Field(1, description="*n*")
    ) -> dict:
        """Scores a text.

        Args:
            text: What to score.
            top_k: How many labels to give.
        """
        return {"id": 2**63 + 1, "rows": [[1.0, 2.5], []], "text": '<b>{"a":\\\\[', "none": {}}

    @corkserve.api
    def counts(self) -> Iterator[dict[str, int]]:
        for count in range(3):
            yield {"count": count}
            if hold():
                raise ValueError

    @corkserve.api
    def fail(self) -> str:
        raise ValueError
'''


@pytest.fixture(scope="module")
def browser():
    with (
        serve("service.py", Path(__file__).parents[1] / "clients" / "service") as server,
        chromium() as driver,
    ):
        driver.implicitly_wait(PATIENCE_S)
        driver.get(server.url)
        yield driver


@pytest.fixture(scope="module")
def writer_server(tmp_path_factory, gate):
    with serve_source(SOURCE, tmp_path_factory.mktemp("writer"), env=gate.env) as server:
        yield server


@pytest.fixture
def writer(browser, writer_server):
    before = browser.current_url
    browser.get(writer_server.url)
    yield browser
    browser.get(before)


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
    assert (status, "".join(reply.text.split())) == (200, expected)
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


def test_a_reply_is_indented_and_keeps_its_numbers_and_text(writer):
    assert send(writer, "nested")[1].text.splitlines() == [
        "{",
        '  "id": 9223372036854775809,',
        '  "rows": [',
        "    [1.0, 2.5],",
        "    []",
        "  ],",
        r'  "text": "<b>{\"a\":\\[",',
        '  "none": {}',
        "}",
    ]


@pytest.mark.parametrize("end", ["the reply broke off", "stopped"])
def test_a_stream_shows_each_item_as_it_comes_and_how_it_ended(writer, gate, end):
    def shown(selector):
        return section(writer, "counts").find_element("css selector", selector)

    shown("button").click()
    held = gate.next()
    wait_until(lambda: shown(".reply").text == '{"count":0}')
    assert shown(".status").text == "receiving"
    held.release()
    held = gate.next()
    wait_until(lambda: shown(".reply").text == '{"count":0}\n{"count":1}')
    if end == "stopped":
        shown(".stop").click()
    held.release(True)
    wait_until(lambda: shown(".status").text == end)
    assert shown(".reply").text.count("count") == 2 and not shown(".stop").is_displayed()


def test_an_error_is_explained_by_the_list_and_has_the_id_that_the_log_has(writer, writer_server):
    assert send(writer, "fail")[0] == 500
    meaning = section(writer, "fail").find_element("css selector", ".meaning").text
    assert meaning.startswith(writer.find_element("css selector", "#error-5XX td").text)
    writer_server.wait_for_log(f"failed.*id={meaning.split()[-1].rstrip('.')}")
    listed = writer.find_elements("css selector", "#errors th")
    assert {"400", "401", "413", "429", "503", "504"} <= {each.text for each in listed}


def test_the_pages_link_to_each_other(writer, writer_server):
    writer.find_element("link text", "Status").click()
    wait_until(lambda: "Writer.nested" in writer.find_element("tag name", "body").text)
    for path in ("/corkserve/status", "/status"):
        writer.get(writer_server.url + path)
        writer.find_element("link text", "API").click()
        assert writer.find_element("css selector", ".doc strong").text == "text"


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_fits_a_phone(writer, scheme):
    with look_like(writer, 375, scheme):
        send(writer, "nested")
        assert unreadable(writer) == []
