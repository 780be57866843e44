"""docs/cli.md lists what the command has, no more and no less, and other pages keep to it."""

import re

import click
import pytest

from corkserve.cli import main
from corkserve.cli.serve import flags_of
from tests.support.manual import ALL_PAGES, DOCS, commands, names, prose, shell_lines, tables

COMMANDS = commands()
OVERVIEW, *TABLES = tables(prose(DOCS / "cli.md"))


def options_of(name):
    return [each for each in COMMANDS[name].params if isinstance(each, click.Option)]


def spellings(option):
    return frozenset((*option.opts, *option.secondary_opts))


def rows_for(name):
    """A table of flags names its commands in its first heading."""
    for header, *rows in TABLES:
        if header[0].startswith("Flag of") and name in names(header[0]):
            for row in rows:
                yield frozenset(names(row[0])), dict(zip(header, row, strict=True))


def test_exactly_the_commands_that_exist_are_listed():
    listed = [re.match(r"`corkserve((?: [a-z-]+)+)", row[0])[1].strip() for row in OVERVIEW[1:]]
    assert sorted(listed) == sorted(COMMANDS)
    assert {name for header, *_ in TABLES for name in names(header[0])} == {
        name for name in COMMANDS if options_of(name)
    }


@pytest.mark.parametrize("name", COMMANDS)
def test_each_flag_is_listed_once_with_its_default_or_its_key(name):
    options = {spellings(option): option for option in options_of(name)}
    rows = list(rows_for(name))
    assert sorted(sorted(flags) for flags, _ in rows) == sorted(map(sorted, options))
    for flags, row in rows:
        option = options[flags]
        if "Key" in row:
            assert names(row["Key"]) == list(flags_of({option.name: "given"})), flags
        elif type(option.default) in (str, int, float):
            assert row["Default"] == f"`{option.default}`", flags
        else:  # What the code decides later is said in words.
            assert not row["Default"].startswith("`"), flags
        assert (row.get("Default") == "required") == option.required, flags


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: f"{page.parent.name}/{page.name}")
def test_command_lines_use_only_commands_and_flags_that_exist(page):
    for line in (*shell_lines(page), *names(prose(page))):
        if found := re.match(r"(?:\w+=\S+ +)*corkserve ([a-z][^|#&]*)", line.strip()):
            words = found[1].split()
            name = " ".join(words[:2]) if " ".join(words[:2]) in COMMANDS else words[0]
            assert words[0] in main.list_commands(None), line
            flags = {word.partition("=")[0] for word in words if word.startswith("-")}
            known = map(spellings, options_of(name)) if name in COMMANDS else ()
            assert flags <= {"--help"}.union(*known), line
