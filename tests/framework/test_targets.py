import sys

import pytest

from corkserve.exceptions import ImportServiceError
from corkserve.framework.startup.targets import load_target


def service(name, body="pass"):
    return f"import corkserve\n@corkserve.service\nclass {name}:\n    {body}\n"


FILES = {
    "service.py": service("Top"),
    "several.py": service("One") + service("Two") + "plain = 1\nclass Heir(One): ...",
    "chain.py": service("Inner") + service("Outer", "inner = corkserve.depends(Inner)"),
    "chain/notes.txt": "",
    "project/service.py": service("Project"),
    "marked/__init__.py": "",
    "marked/service.py": service("Marked"),
    "built/bentofile.yaml": "\ufeffservice: 'main:B'\r\n",
    "built/main.py": service("A") + service("B"),
    "toml/pyproject.toml": "\ufeff[tool.bentoml.build]\r\nservice = 'first:B'\r\n",
    "toml/first.py": service("A") + service("B"),
    "toml/service.py": "import bentoml",
    "ours/pyproject.toml": "[tool.bentoml.build]\nservice = 'absent:B'",
    "ours/service.py": service("Ours"),
    "named/pyproject.toml": "[tool.corkserve.build]\nservice = 'second:B'",
    "named/second.py": service("B"),
    "named/service.py": service("Other"),
    "src/entry.py": "from sibling import Sibling\ndef load():\n    import bentoml",
    "src/sibling.py": service("Sibling"),
    "tools/pyproject.toml": "dependencies = ['corkserve']\n[tool.black",
    "tools/service.py": service("Tools"),
    "package/__init__.py": service("Package"),
    "package/names.py": "",
    "package/inside.py": "from . import names\n" + service("Inside"),
    "reads/service.py": "open('weights.txt').close()\n" + service("Reads"),
    "reads/weights.txt": "",
    "stored/v1.py": service("Linked"),
    "bare.py": "class Maker:\n    __corkserve__ = property()",
    "broken.py": "import not_installed",
    "random.py": service("Shadow"),
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, "utf-8")
    (tmp_path / "linked.py").symlink_to("stored/v1.py")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delitem(sys.modules, "service", raising=False)
    before = set(sys.modules)
    yield tmp_path
    for name in sys.modules.keys() - before:
        if str(tmp_path) in (getattr(sys.modules[name], "__file__", None) or ""):
            del sys.modules[name]


@pytest.mark.parametrize(
    ("target", "name"),
    [
        (".", "Top"),
        ("service", "Top"),
        ("service:Top", "Top"),
        ("./service.py:Top", "Top"),
        ("several:Two", "Two"),
        ("chain", "Outer"),
        ("project", "Project"),
        ("project/", "Project"),
        ("project/service:Project", "Project"),
        ("{folder}/project/service.py", "Project"),
        ("marked", "Marked"),
        ("built", "B"),
        ("built:A", "A"),
        ("toml", "B"),
        ("ours", "Ours"),
        ("named", "B"),
        ("src/entry.py", "Sibling"),
        ("tools", "Tools"),
        ("package", "Package"),
        ("./package/", "Package"),
        ("package.inside", "Inside"),
        ("package/inside.py:Inside", "Inside"),
        ("reads", "Reads"),
        ("linked.py", "Linked"),
    ],
)
def test_every_form_of_target_is_found(folder, target, name):
    assert load_target(target.format(folder=folder), folder).entry.name == name


@pytest.mark.parametrize(
    ("target", "said"),
    [
        ("absent", "no module 'absent'"),
        ("absent.py", "no file .*absent.py"),
        ("absent/service:A", "no file .*absent/service.py"),
        ("stored", "no service.py in"),
        ("several", "several services: One, Two"),
        ("several:Three", "does not exist. The services in several: One, Two"),
        ("several:plain", "has no @corkserve.service"),
        ("several:Heir", "Heir has no @corkserve.service"),
        ("bare", "has no service"),
        ("a..b", "is not a module"),
        ("random.py", "Rename it"),
    ],
)
def test_a_wrong_target_says_what_is_there(folder, target, said):
    with pytest.raises(ImportServiceError, match=said):
        load_target(target, folder)


def test_the_users_own_failed_import_is_not_blamed_on_the_target(folder):
    with pytest.raises(ModuleNotFoundError, match="not_installed"):
        load_target("broken", folder)
