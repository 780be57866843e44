import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from typing import Literal

import pydantic

from corkserve.framework.apidocs import RouteDoc, api_page
from tests.support.bodies import codec_of

MARKUP = "</textarea></title></script><img src=x onerror=alert(1)>\"'"


class Elements(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.found = []
        self.text = ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def page_with(text):
    field = pydantic.Field(text, description=text, alias=text)

    def as_json(a: Literal[text] = field): ...
    def as_form(file: Path, a: str = field): ...
    def as_text(a: Literal[text], /): ...

    methods = (as_json, as_form, as_text)
    routes = [RouteDoc(text, f"/{text}", text, True, codec_of(method), True) for method in methods]
    return Elements(api_page(text, text, routes))


def test_users_text_stays_text():
    plain, marked_up = page_with("plain"), page_with(MARKUP)
    assert [(tag, list(names)) for tag, names in marked_up.found] == [
        (tag, list(names)) for tag, names in plain.found
    ]
    assert MARKUP in marked_up.text


def documented(docstring):
    page = api_page("name", docstring, [])
    return Elements(page[page.index("<header>") : page.index("</header>")])


def test_docstrings_are_markdown():
    page = documented(
        """Takes **bold** `<code>`, as [the guide](https://example.com/guide) says.

        # Usage

        - one

        | a |
        |---|
        | b |

        Args:
            first_name: One.
            last_name: Another.
        """
    )
    tags = [tag for tag, _ in page.found]
    assert {"strong", "code", "h4", "li", "table"} <= set(tags) and tags.count("h1") == 1
    assert ("a", {"href": "https://example.com/guide"}) in page.found
    assert tags.count("br") == 2 and "<code>" in page.text and "first_name" in page.text


def test_code_in_a_docstring_can_be_copied():
    command = "curl host \\\n    -d x"
    assert command in documented(f"Call it so:\n\n```sh\n{command}\n```").text


def test_markdown_runs_nothing_and_loads_nothing():
    page = documented(
        """<script>alert(1)</script>

        [a](javascript:alert(1)) [b](JaVaScRiPt:alert(1)) <javascript:alert(1)>
        [c](data:text/html,x) [d](&#106;avascript:alert(1)) <b onclick="alert(1)">
        ![e](https://example.com/e.png) [f](https://example.com '"onclick="alert(1)')
        """
    )
    assert {tag for tag, _ in page.found} == {"header", "h1", "div", "p", "a"}
    links = [attributes for tag, attributes in page.found if tag == "a"]
    assert [each["href"] for each in links] == ["https://example.com/e.png", "https://example.com"]
    assert {name for each in links for name in each} == {"href", "title"}


def test_only_the_page_loads_the_markdown_parser():
    modules = "corkserve.framework.server.main, corkserve.framework.apidocs"
    code = f"import sys, {modules}; sys.exit('markdown_it' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_page_loads_nothing_and_links_relatively():
    targets = [
        value
        for _, attributes in page_with("/elsewhere").found
        for name, value in attributes.items()
        if name in ("href", "src", "action")
    ]
    assert targets
    assert all(target.startswith(("./", "#", "data:")) for target in targets)
