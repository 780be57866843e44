"""When `import bentoml` gives corkserve, and when it does not."""

import os
import subprocess
import sys
import textwrap

import pytest

import corkserve
from benchmarks.peers import python_of
from corkserve.exceptions import ConfigurationError, UnsupportedFeature
from corkserve.framework.alias.source import written_for
from corkserve.framework.codecs.errors import error_response
from tests.support.serving import ROOT, serve_source

THEIRS = "import bentoml\n@bentoml.service\nclass S: ...\n"
OURS = "import corkserve\n@corkserve.service\nclass S: ...\n"
# Stands for an installed BentoML, where only the choice between the two is tested.
INSTALLED = {"installed/bentoml/__init__.py": "service = None\nIS_REAL = True"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text), "utf-8")


def python(folder, *arguments):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(folder / "installed")])}
    env["CORKSERVE_HOME"] = str(folder / "home")
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("files", "library"),
    [
        ({"service.py": THEIRS}, "bentoml"),
        ({"service.py": "\ufeff" + THEIRS.replace("\n", "\r\n")}, "bentoml"),
        ({"service.py": "from bentoml import service as make\nS = make(object)"}, "bentoml"),
        ({"service.py": "import bentoml.legacy as old\nsvc = old.Service('s')"}, "bentoml"),
        ({"service.py": "from corkserve import Batched\n" + THEIRS}, "bentoml"),
        ({"service.py": "import a.b", "a/b.py": "from .c import S", "a/c.py": THEIRS}, "bentoml"),
        ({"service.py": "import bentoml\n" + OURS}, "corkserve"),
        ({"service.py": "import corkserve as bentoml\nS = bentoml.service(object)"}, "corkserve"),
        ({"service.py": "import a, b", "a.py": "import bentoml", "b.py": OURS}, "corkserve"),
        ({"service.py": "import bentoml\nfrom corkserve.huggingface import Embedder"}, "corkserve"),
        ({"service.py": "# import corkserve\n" + THEIRS, "unused.py": OURS}, "bentoml"),
        ({"service.py": "import service, broken", "broken.py": "def"}, None),
    ],
)
def test_the_library_is_told_from_the_source(tmp_path, files, library):
    write(tmp_path, files)
    assert written_for(tmp_path, "service") == library


def test_the_alias_beats_an_installed_bentoml_and_commands_say_so(tmp_path):
    helper = """
        import bentoml
        with bentoml.importing():
            import not_installed
        @bentoml.service(workers=3)
        class S:
            other = bentoml.depends(bentoml.service(type("Other", (), {})))
            @bentoml.api(batchable=True)
            def rows(self, xs: list[int], ctx) -> list[int]:
                return ctx.request.headers, self.other.client_url, xs.response
            @bentoml.api
            def read(self) -> Missing:
                return bentoml.easyocr.load_model("a"), bentoml.nothing, bentoml.bentos.push
    """
    future = "from __future__ import annotations"
    helper = future + textwrap.dedent(helper)
    write(tmp_path, {**INSTALLED, "service.py": "from helper import S", "helper.py": helper})
    for command in (["config", "."], ["kubernetes", ".", "--image", "app:1"]):
        done = python(tmp_path, "-m", "corkserve", *command)
        assert done.returncode == 0, done.stderr
        assert done.stderr.count("written for BentoML") == 1 and "written for" not in done.stdout
        assert "helper.py:13 uses bentoml.easyocr.load_model, which is not supp" in done.stderr
        assert "uses bentoml.nothing, which is not supported" in done.stderr
        assert "uses bentoml.bentos.push, which is not supported: move a bundle" in done.stderr
        assert "The return hint of S.read" in done.stderr
        assert "S.rows uses ctx.request" in done.stderr and "xs.response" not in done.stderr
        assert "S.rows uses other.client_url" in done.stderr
    served = python(tmp_path, "-m", "corkserve", "serve", "--host=127.0.0.1", "--port=0")
    assert served.returncode and "No module named 'not_installed'" in served.stderr


@pytest.mark.parametrize("place", ["library.py", "installed/library.py"])
def test_source_for_corkserve_keeps_the_real_bentoml_and_its_own_errors(tmp_path, place):
    source = "import bentoml\nassert bentoml.IS_REAL\n" + OURS.replace("service", "service(x=1)")
    write(tmp_path, {**INSTALLED, "service.py": "from library import S", place: source})
    done = python(tmp_path, "-m", "corkserve", "config", ".")
    assert "unknown key x" in done.stderr and "written for BentoML" not in done.stderr


def test_source_for_corkserve_does_not_tell_callers_what_is_unsupported():
    status, _, body, _ = error_response(UnsupportedFeature("A secret."))
    assert status == 500 and b"secret" not in body


def test_source_for_corkserve_keeps_the_names_of_bentomls_attributes_for_itself():
    class Labelled:
        labels = ("cat", "dog")

    @corkserve.service
    class Base: ...

    @corkserve.service
    class Heir(Base, Labelled): ...

    assert Heir().labels == ("cat", "dog") and not hasattr(Base, "image")
    assert not isinstance(Base, corkserve.Service)


def test_source_for_corkserve_must_name_its_parameters():
    @corkserve.service
    class Loose:
        @corkserve.api
        def run(self, **options): ...

    with pytest.raises(ConfigurationError, match="have no names"):
        Loose.__corkserve__.application()


def test_one_call_gives_a_script_every_public_name(tmp_path):
    script = """
        import importlib, corkserve
        corkserve.alias_bentoml()
        corkserve.alias_bentoml()
        import bentoml
        for name in corkserve.__all__:
            ours = getattr(corkserve, name)
            if getattr(ours, "__name__", "") != f"corkserve.{name}":
                assert getattr(bentoml, name) is ours, name
            else:
                theirs = importlib.import_module(f"bentoml.{name}")
                assert theirs is getattr(bentoml, name), name
                for each in vars(ours).get("__all__", ()):
                    assert getattr(theirs, each) is getattr(ours, each), each
                assert ours.__spec__.name == ours.__name__
        from corkserve.framework.alias.names import MODULES
        assert all(dir(importlib.import_module(name)) for name in MODULES)
        assert {"service", "Bento"} < set(dir(bentoml))  # As a notebook completes them.
        from _bentoml_sdk import Dependency, Service, service
        from bentoml.cloud import BentoCloudClient
        from bentoml.exceptions import UnservableException
        assert service is corkserve.service and Service[int] and Dependency[int]
        bentoml.picklable_model.save_model("long-name", len)
        assert bentoml.models.get("short").tag.name == "long-name"
        import bentoml._internal.cloud
    """
    models = "models: [other, {tag: 'long-name:latest', alias: short}]"
    write(tmp_path, {**INSTALLED, "train.py": script, "bentofile.yaml": models})
    last = python(tmp_path, "train.py").stderr.splitlines()[-1]
    assert "BentoML's module bentoml._internal.cloud is not supported" in last


def test_a_projects_own_tests_need_only_that_call(tmp_path):
    """In the legacy style, whose functions see middleware's variables too."""
    service = """
        import contextvars
        import bentoml
        from bentoml.io import Text

        class Request:
            path = contextvars.ContextVar("path")

        def remember(app):
            async def call(scope, receive, send):
                Request.path.set(scope.get("path"))
                await app(scope, receive, send)
            return call

        svc = bentoml.Service("paths")
        svc.add_asgi_middleware(remember)

        @svc.api(input=Text(), output=Text())
        def where(text):
            return text + Request.path.get()
    """
    test = """
        from service import svc
        from starlette.testclient import TestClient

        def test_where():
            with TestClient(svc.asgi_app) as client:
                assert client.post("/where", content="at ").text == "at /where"
    """
    conftest = "import corkserve\ncorkserve.alias_bentoml()"
    write(tmp_path, {"service.py": service, "test_it.py": test, "conftest.py": conftest})
    done = python(tmp_path, "-m", "pytest", "--disable-plugin-autoload")
    assert "1 passed" in done.stdout, done.stdout + done.stderr


def test_a_server_that_is_reached_by_url_can_be_asked_if_it_is_ready(tmp_path):
    script = """
        import asyncio, socket, corkserve
        corkserve.alias_bentoml()
        import bentoml
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            class Caller:
                other = bentoml.depends(url=f"http://127.0.0.1:{closed.getsockname()[1]}")
            print(asyncio.run(Caller().other.is_ready(timeout=60)))
    """
    assert python(tmp_path, "-c", textwrap.dedent(script)).stdout == "False\n"


def test_the_call_is_refused_once_the_real_one_is_imported(tmp_path):
    write(tmp_path, INSTALLED)
    done = python(tmp_path, "-c", "import bentoml, corkserve; corkserve.alias_bentoml()")
    assert "BentoML is imported already" in done.stderr


@pytest.mark.full
def test_every_public_name_of_bentoml_works_or_says_that_it_does_not(tmp_path):
    ask = "import bentoml as b, bentoml.legacy; print(*b.__all__, *b.legacy.__all__)"
    names = subprocess.check_output([python_of("bentoml"), "-c", ask], text=True).split()
    check = "import corkserve; corkserve.alias_bentoml(); import bentoml, sys\n"
    check += "print([name for name in sys.argv[1:] if not hasattr(bentoml, name)])"
    assert len(names) > 70 and python(tmp_path, "-c", check, *names).stdout == "[]\n"


BESIDE_BENTOML = """
    import os, site
    site.addsitedir(os.environ["BENTOML_PACKAGES"])  # Behind this environment's own.

    from pathlib import Path
    from typing import Annotated

    import bentoml
    import corkserve
    import numpy as np
    import pydantic
    from bentoml.exceptions import BentoMLException, InvalidArgument, NotFound
    from bentoml.validators import ContentType, DType, Shape

    assert bentoml.service is not corkserve.service

    def check(x):
        if x < 0:
            raise NotFound("Not here.")
        return x

    class Rows(bentoml.IODescriptor):
        rows: Annotated[np.ndarray, Shape((-1, 2))]

    @corkserve.service
    class Mixed:
        @corkserve.api
        def tensor(self, x: Annotated[np.ndarray, Shape((-1, 2)), DType("int8")]) -> str:
            return f"{x.shape} {x.dtype}"

        @corkserve.api
        def record(self, x: Rows) -> str:
            return str(x.rows.shape)

        @corkserve.api
        def upload(self, f: Annotated[Path, ContentType("image/*")], ctx: bentoml.Context) -> str:
            return ctx.request.method

        @corkserve.api(batchable=True)
        def fail(self, xs: list[Annotated[int, pydantic.AfterValidator(check)]]) -> list[int]:
            raise InvalidArgument("No.") if xs[0] else BentoMLException("A secret.")

        @bentoml.api
        def forgotten(self) -> None: ...
"""


@pytest.mark.full
def test_the_real_bentomls_validators_and_exceptions_are_honoured(tmp_path):
    ask = [python_of("bentoml"), "-c", "import site; print(site.getsitepackages()[0], end='')"]
    env = {"BENTOML_PACKAGES": subprocess.check_output(ask, text=True)}
    env |= {"BENTOML_DO_NOT_TRACK": "True", "BENTOML_HOME": str(tmp_path / "home")}
    with serve_source(BESIDE_BENTOML, tmp_path, env=env) as server:

        def answer(path, body=None, **options):
            reply = server.post(path, body, **options)
            return reply.status_code, reply.text

        assert answer("/tensor", {"x": [1, 2, 3, 4]}) == (200, "(2, 2) int8")
        assert answer("/tensor", {"x": [1, 2, 3]})[0] == 400
        assert answer("/record", {"x": {"rows": [1, 2]}}) == (200, "(1, 2)")
        assert answer("/upload", files={"f": ("a.png", b"a", "image/png")}) == (200, "POST")
        assert answer("/upload", files={"f": ("a.txt", b"a", "text/plain")})[0] == 400
        assert answer("/fail", {"xs": [1]}) == (400, '[{"error":"No."}]')
        assert answer("/fail", {"xs": [-1]}) == (404, '[{"error":"Not here."}]')
        status, text = answer("/fail", {"xs": [0]})
        assert status == 500 and "secret" not in text
        server.wait_for_log("A secret")
        assert "InvalidArgument: No." not in server.log
        assert "Mixed.forgotten is made by the real BentoML" in server.log


@pytest.mark.parametrize("command", [["jobs/train.py"], ["-m", "jobs.train"]])
def test_a_script_runs_unedited(tmp_path, command):
    script = """
        import sys, bentoml, corkserve
        if __name__ == "__main__":
            __import__(f"{__package__}.sibling" if __package__ else "sibling")
            print(bentoml.service is corkserve.service, sys.argv[1:])
            sys.exit(3)
    """
    write(tmp_path, {"jobs/train.py": script, "jobs/sibling.py": "", **INSTALLED})
    done = python(tmp_path, "-m", "corkserve.alias", *command, "-m", "2")
    assert (done.returncode, done.stdout) == (3, "True ['-m', '2']\n"), done.stderr


def test_a_service_serves_itself_from_its_own_file(tmp_path):
    script = """
        import bentoml
        @bentoml.service
        class S:
            @bentoml.api
            def run(self) -> str:
                return "served"
        if __name__ == "__main__":
            with S.serve_http(host="127.0.0.1", port=0, threaded=True) as server:
                print(bentoml.SyncHTTPClient(server.url).run(), flush=True)
    """
    write(tmp_path, {"own.py": script})
    done = python(tmp_path, "-m", "corkserve.alias", "own.py")
    assert "served" in done.stdout.splitlines() and not done.returncode, done.stderr


def test_a_model_that_was_never_saved_is_reported_with_the_users_frames_alone(tmp_path):
    source = """
        import bentoml
        @bentoml.service
        class S:
            ref = bentoml.models.BentoModel("unsaved:latest")
            def __init__(self):
                self.ref.path
            @bentoml.api
            def run(self) -> None: ...
    """
    with serve_source(
        source, tmp_path, wait=False, env={"CORKSERVE_HOME": str(tmp_path)}
    ) as server:
        assert server.wait_for_exit() == 1
    assert "There is no model unsaved" in server.log
    assert server.log.count('  File "') == server.log.count('service.py", line') == 1
