"""A docstring as HTML that runs nothing and loads nothing."""

from __future__ import annotations

import functools
import inspect
import re

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore

# HTML stays text, and an image becomes a link. The library refuses links such as `javascript:`.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable("table").disable("image")
# Markdown would run the lines under "Args:", or those with ":param", into one paragraph.
_BEFORE_ENTRY = re.compile(r"(?<=\S)\n(?= {4}\S|:\w+[ :])")
_PAGES_LEVELS = 3  # The headings that the page uses itself.


def _break_before_entries(state: StateCore) -> None:
    for token in state.tokens:
        if token.type == "inline":  # Code stays as it was written.
            token.content = _BEFORE_ENTRY.sub("  \n", token.content)


_PARSER.core.ruler.before("inline", "entries", _break_before_entries)


@functools.cache
def to_html(docstring: str) -> str:
    tokens = _PARSER.parse(inspect.cleandoc(docstring))
    for token in tokens:
        if token.type.startswith("heading_"):
            token.tag = f"h{min(int(token.tag[1]) + _PAGES_LEVELS, 6)}"
    return str(_PARSER.renderer.render(tokens, _PARSER.options, {}))
