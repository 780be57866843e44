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
    routes = [RouteDoc(text, f"/{text}", text, True, codec_of(method)) for method in methods]
    return Elements(api_page(text, text, routes))


def test_users_text_stays_text():
    plain, marked_up = page_with("plain"), page_with(MARKUP)
    assert [(tag, list(names)) for tag, names in marked_up.found] == [
        (tag, list(names)) for tag, names in plain.found
    ]
    assert MARKUP in marked_up.text


def test_the_page_loads_nothing_and_links_relatively():
    targets = [
        value
        for _, attributes in page_with("/elsewhere").found
        for name, value in attributes.items()
        if name in ("href", "src", "action")
    ]
    assert targets
    assert all(target.startswith(("./", "#", "data:")) for target in targets)
