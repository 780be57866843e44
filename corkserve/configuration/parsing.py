"""Parses configuration text: YAML, JSON and `key=value` options. It knows no setting.

Each parser gives nested dicts, and `flatten` turns those into entries that remember their line.
Unquoted YAML scalars stay text, and the key that they are for decides what they mean. YAML's own
guesses would make 8 of `010`, 90 of `1:30` and False of a password `no`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from corkserve.exceptions import ConfigurationError

_TAG = "tag:yaml.org,2002:"
_READABLE_TAGS = {
    _TAG + name for name in ("map", "seq", "str", "int", "float", "bool", "timestamp", "value")
}
_MAX_NODES = 100_000  # aliases let a short file stand for an endless one
_CODE_FENCE = re.compile(r"^```\w*[ \t]*$", re.MULTILINE)  # comes along from a README
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_INDENT = re.compile(r"^[ \t\xa0]*(?=[^\s#])", re.MULTILINE)
_QUOTED_OR_BLANK = re.compile(r"""(?<![^\s\[{,])("(?:\\.|[^"\\\n])*"|'[^'\n]*')|[\t\xa0]""")
_QUOTED_NAME = re.compile(r"(?:(?<=alias)|(?<=anchor)|(?<=handle)) '[^']*'")
_QUOTED_CHARACTER = re.compile(r""",? but (found|got) .*|(?<=character) (['"]).*\2|: 'utf-8'.*""")
_OPTION = re.compile(r"(?P<key>[^=\[\]]+)(?:\[(?P<index>[0-9]{1,9})\])?=(?P<value>.*)", re.DOTALL)


class Unquoted(str):
    """Text that may stand for a number or a boolean."""


class LocatedKey(Unquoted):
    """A mapping's key that knows its file and line."""

    source: str


@dataclass(frozen=True)
class Entry:
    """One value as it was written, before anything is known about its key."""

    path: tuple[str, ...]
    sources: tuple[str, ...]  # one for each part of the path: they may be on different lines
    value: Any

    @property
    def key(self) -> str:
        return ".".join(self.path)

    @property
    def source(self) -> str:
        return self.sources[-1]


def read_yaml_file(path: str, named_by: str) -> Any:
    try:
        data = Path(path).expanduser().read_bytes()
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigurationError(
            f"{named_by}: cannot read {Path(path).absolute()}: {reason}. "
            "Name a YAML file, or unset the variable."
        ) from None
    return parse_yaml_file(data, path)


def parse_yaml_file(data: bytes, path: str, *, is_secret: bool = False) -> Any:
    return parse_yaml(_CODE_FENCE.sub("", decode_text(data)), path, is_secret=is_secret)


def parse_yaml(text: str, name: str, *, with_lines: bool = True, is_secret: bool = False) -> Any:
    """With `is_secret`, no error quotes any of the text, not even a name."""
    reader = _Reader(name, with_lines, is_secret or _may_hold_keys(text))
    try:
        nodes = yaml.compose_all(_with_plain_spaces(text, name), yaml.SafeLoader)
        documents = [node for node in nodes if node.tag != _TAG + "null"]
        if len(documents) > 1:
            raise reader.error(documents[1], "a second YAML document. Remove the --- before it.")
        return reader.read(documents[0]) if documents else None
    except yaml.MarkedYAMLError as error:
        raise ConfigurationError(_explain_syntax(error, reader)) from None
    except yaml.reader.ReaderError as error:
        source = reader.source(text.count("\n", 0, error.position))
        raise ConfigurationError(
            f"{source}: not valid YAML: it holds a control character. Save it as UTF-8 text."
        ) from None
    except (ValueError, OverflowError):
        raise ConfigurationError(f"{name}: not valid YAML: a \\U escape is too large.") from None
    except RecursionError:
        raise ConfigurationError(f"{name}: nested too deeply, or an alias holds itself.") from None


def parse_json(text: str, name: str) -> Any:
    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if key in mapping:
                shown = "a name" if _may_hold_keys(text) else key
                raise ConfigurationError(f"{name}: {shown} is written twice. Keep one.")
            mapping[key] = value
        return mapping

    try:
        return json.loads(text, object_pairs_hook=without_duplicates)
    except (ValueError, RecursionError) as error:
        raise ConfigurationError(
            f"{name}: not valid JSON: {error}. "
            'It should look like {"runners": {"batching": {"max_batch_size": 32}}}.'
        ) from None


def parse_options(text: str, name: str) -> dict[str, Any]:
    """Reads `a.b=1 a."c.d"[0]=2 e=[1, 2]`. The last of several values for one key counts."""
    options: dict[str, Any] = {}
    for position, word in enumerate(_split_options(text, name), start=1):
        option = _OPTION.fullmatch(word)
        if not option:
            raise ConfigurationError(
                f"{name}: word {position} is not key=value. Write no space around =, and quote a "
                "value that holds one: runners.batching.max_batch_size=32"
            )
        key = re.sub("[\"']", "", option["key"])
        value = parse_value(option["value"], name, is_secret=_may_hold_keys(key))
        if option["index"] is not None:
            items, index = options.get(key, []), int(option["index"])
            if not isinstance(items, list) or index > len(items):
                raise ConfigurationError(
                    f"{name}: {key}[{index}] leaves a gap. Give a list's items in order from [0]."
                )
            value = [*items[:index], value, *items[index + 1 :]]
        options.pop(key, None)
        options[key] = value
    return options


def parse_value(text: str, name: str, *, is_secret: bool = False) -> Any:
    """One value in YAML's notation, except that `*` or `a#b` needs no quotes."""
    if text.startswith(("[", "{", '"', "'")):
        return parse_yaml(text, name, with_lines=False, is_secret=is_secret)
    return None if text in ("", "~", "null", "Null", "NULL") else Unquoted(text)


def flatten(tree: Any, source: str) -> Iterator[Entry]:
    """Yields each leaf of `tree`, so that `a: {b: 1}` and `a.b: 1` give the same entry."""
    if tree is None:
        return
    if not isinstance(tree, Mapping):
        raise ConfigurationError(
            f"{source}: must hold keys with values, under api_server, runners or services. "
            "In YAML, a space follows each colon."
        )
    yield from _descend(Entry((), (), tree), source)


def _may_hold_keys(text: str) -> bool:
    """A slip can put an API key where a name belongs."""
    return "api_keys" in text


def _descend(parent: Entry, source: str) -> Iterator[Entry]:
    for key, value in parent.value.items():
        parts = tuple(part.strip() for part in str(key).split("."))
        line = key.source if isinstance(key, LocatedKey) else source
        entry = Entry(parent.path + parts, parent.sources + (line,) * len(parts), value)
        # These mappings have the user's own keys, so each is one value.
        is_option = entry.path[-2:-1] == ("strategy_options",)
        is_option |= entry.path[-3:-1] == ("monitoring", "options")
        is_whole = is_option or entry.path[-1] in ("headers", "api_keys")
        if not isinstance(value, Mapping) or is_whole:
            yield entry
        elif value:
            yield from _descend(entry, source)
        else:
            yield Entry(entry.path, entry.sources, None)


def guess_types(value: Any) -> Any:
    """Reads unquoted text as YAML would. For values whose type only their user knows."""
    if isinstance(value, Unquoted):
        if _NUMBER.fullmatch(value):
            return int(value) if value.lstrip("+-").isdigit() else float(value)
        return yaml.SafeLoader.bool_values.get(value.lower(), str(value))
    if type(value) is dict:
        return {guess_types(key): guess_types(item) for key, item in value.items()}
    if type(value) is list:
        return [guess_types(item) for item in value]
    return value


def _split_options(text: str, name: str) -> Iterator[str]:
    """Splits at the white space that is outside quotes and brackets."""
    start, depth, quote = 0, 0, ""
    for index, character in enumerate(text + " "):
        if quote:
            quote = "" if character == quote else quote
        elif character in "\"'" and (index == start or text[index - 1] in "=.[{,: "):
            quote = character
        elif character in "[{":
            depth += 1
        elif character in "]}":
            depth = max(depth - 1, 0)
        elif character.isspace() and not depth:
            if index > start:
                yield text[start:index]
            start = index + 1
    if quote or depth:
        raise ConfigurationError(f"{name}: a {'quote' if quote else 'bracket'} is never closed.")


def decode_text(data: bytes) -> str:
    """The text of a file in one of the encodings that the manual promises, with `\\n` line ends.

    A statistical detector will not do: it misreads short files, and with them a password.
    """
    try:
        text = data.decode(json.detect_encoding(data))  # knows UTF-8, -16 and -32, BOM or not
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")  # what Windows calls ANSI
    return re.sub(r"\r\n?", "\n", text)


def _with_plain_spaces(text: str, name: str) -> str:
    """Editors type tabs and web pages paste no-break spaces; PyYAML takes neither for a space."""
    indents = [match for match in _INDENT.finditer(text) if match[0]]
    tabbed = next((match for match in indents if "\t" in match[0]), None)
    if tabbed and any(match[0].strip("\t") for match in indents):
        line = text.count("\n", 0, tabbed.start()) + 1
        raise ConfigurationError(
            f"{name}:{line}: both tabs and spaces are used to indent, so the nesting is "
            "ambiguous. Indent with spaces only."
        )
    return _QUOTED_OR_BLANK.sub(lambda match: match[1] or " ", text)


def _explain_syntax(error: yaml.MarkedYAMLError, reader: _Reader) -> str:
    # PyYAML's own message quotes the line, and some problems a word. Either may be a password.
    line = error.problem_mark.line if error.problem_mark else 0
    context = ""
    if error.context and error.context_mark and error.context_mark.line != line:
        context = f" ({error.context} from line {error.context_mark.line + 1})"
    problem = _QUOTED_CHARACTER.sub("", f"{error.problem}") if reader.is_secret else error.problem
    problem = _QUOTED_NAME.sub("", f"{problem}{context}")
    return (
        f"{reader.source(line)}: not valid YAML: {problem}. Check the indentation, "
        "put a space after each colon, and quote values that hold any of : # * { [."
    )


class _Reader:
    """Turns PyYAML's nodes into dicts, lists and text."""

    def __init__(self, name: str, with_lines: bool, is_secret: bool) -> None:
        self.is_secret = is_secret
        self._name = name
        self._with_lines = with_lines
        self._nodes = 0

    def source(self, line_index: int) -> str:
        return f"{self._name}:{line_index + 1}" if self._with_lines else self._name

    def error(self, node: yaml.Node, problem: str) -> ConfigurationError:
        return ConfigurationError(f"{self.source(node.start_mark.line)}: {problem}")

    def read(self, node: yaml.Node) -> Any:
        self._nodes += 1
        if self._nodes > _MAX_NODES:
            raise self.error(node, f"more than {_MAX_NODES} values, with aliases expanded.")
        if node.tag == _TAG + "null":
            return None
        if node.tag not in _READABLE_TAGS:
            raise self.error(node, "the YAML tag, from the !, is not supported. Quote the value.")
        if isinstance(node, yaml.MappingNode):
            return self._read_mapping(node)
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else Unquoted(node.value)
        return [self.read(item) for item in node.value]

    def _read_mapping(self, node: yaml.MappingNode) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise self.error(key_node, "a key must be a plain name.")
            value = self.read(value_node)
            if key_node.tag == _TAG + "merge":
                for base in value if isinstance(value, list) else [value]:
                    if not isinstance(base, dict):
                        raise self.error(key_node, "<< must be followed by a mapping's alias.")
                    merged = base | merged
                continue
            key = LocatedKey(key_node.value)
            key.source = self.source(key_node.start_mark.line)
            if key in own:
                shown = "this name" if self.is_secret else key
                raise self.error(
                    key_node, f"{shown} is already written on line {lines[key]}. Merge the two."
                )
            own[key], lines[key] = value, key_node.start_mark.line + 1
        return {key: value for key, value in merged.items() if key not in own} | own
