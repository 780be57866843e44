"""Which of a project's files go in its bundle."""

import os

import pytest

from corkserve.bundles.source import select_source
from corkserve.exceptions import ConfigurationError
from tests.bundles.projects import write


def selected(folder, names, include=("*",), exclude=()):
    write(folder, dict.fromkeys(names, ""))
    return sorted(select_source(folder, include, exclude).files)


def test_patterns_are_those_of_gitignore(tmp_path):
    names = ["a.py", "lib/b.py", "lib/b.txt", "tests/c.py", "data/d.csv", "lib/data/e.csv"]
    found = selected(tmp_path, names, ["*.py", "./data/"], ["tests/"])
    assert found == ["a.py", "data/d.csv", "lib/b.py"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_ignore_file_counts_from_its_own_folder(tmp_path, encoding):
    rules = "*.csv\r\n# a comment\r\n!keep.csv\r\n/top.txt\r\n".encode(encoding)
    write(tmp_path, {"lib/.bentoignore": rules})
    names = ["a.csv", "top.txt", "lib/a.csv", "lib/keep.csv", "lib/top.txt", "lib/in/top.txt"]
    found = selected(tmp_path, names, exclude=[".bentoignore"])
    assert found == ["a.csv", "lib/in/top.txt", "lib/keep.csv", "top.txt"]


def test_secrets_stay_out_unless_named_in_full(tmp_path):
    secrets = [".aws/config", ".env", ".env.prod", "lib/.env", "tls/server.key"]
    write(tmp_path, dict.fromkeys([*secrets, ".env.example", "tls/ca.pem"], ""))
    (tmp_path / "settings").symlink_to(".env")
    source = select_source(tmp_path, ["*", ".env*", "tls/ca.pem"], [])
    assert sorted(source.files) == [".env.example", "tls/ca.pem"]
    assert sorted(source.secrets) == sorted([*secrets, "settings"])


def test_environments_history_caches_and_stores_stay_out(tmp_path, home):
    names = ["a.py", ".git/HEAD", "env/pyvenv.cfg", "env/x.py", "__pycache__/a.pyc", "old.bundle"]
    names += ["home/corkserve-bundles/a/1/x", "home/corkserve-models/a/1/x"]
    names += ["home/corkserve-tasks/a.sqlite"]
    os.mkfifo(tmp_path / "pipe")
    assert selected(tmp_path, names) == ["a.py"]


def test_the_records_of_monitors_stay_out(tmp_path):
    records = ["data/data.1.log", "data/data.12.log.2026-03-01", "schema/schema.1.log"]
    names = ["data/data.1.csv", *(f"monitoring/m/{name}" for name in records)]
    assert [name for name in selected(tmp_path, names) if name[-1] != "/"] == ["data/data.1.csv"]


def test_links_are_followed_but_not_in_circles_and_empty_folders_stay(tmp_path):
    write(tmp_path, {"shared/lib.py": ""})
    (tmp_path / "project/chain/1").mkdir(parents=True)
    (tmp_path / "project/lib").symlink_to("../shared")
    (tmp_path / "project/again").symlink_to(".")
    assert selected(tmp_path / "project", []) == ["chain/1/", "lib/lib.py"]


def test_what_cannot_be_copied_is_named(tmp_path):
    with pytest.raises(ConfigurationError, match="outside the project"):
        select_source(tmp_path, ["../shared"], [])
    (tmp_path / "weights").symlink_to("gone")
    with pytest.raises(ConfigurationError, match="weights links to a file that is missing"):
        select_source(tmp_path, ["*"], [])
    assert selected(tmp_path, [], exclude=["weights"]) == []


def test_a_link_hides_no_secret_and_one_that_leaves_the_project_is_named(tmp_path):
    names = [".aws/credentials", ".aws/sso/cache/a.json", "shared/lib.py", "project/a.py"]
    project = write(tmp_path, dict.fromkeys(names, "")) / "project"
    links = {"cloud": "../.aws", "login": "../.aws/sso/cache/a.json", "lib": "../shared"}
    for name, place in (links | {"b.py": "a.py"}).items():
        (project / name).symlink_to(place)
    source = select_source(project, ["*"], [])
    assert sorted(source.files) == ["a.py", "b.py", "lib/lib.py"]
    assert source.links_out == {"lib": tmp_path / "shared"}
