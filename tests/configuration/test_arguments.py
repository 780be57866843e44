"""`use_arguments`, and the ways in which its values are given."""

import json
import subprocess
import sys

import click
import pydantic
import pytest
import yaml
from click.testing import CliRunner

import corkserve
from corkserve.cli import main
from corkserve.cli.options import argument_options
from corkserve.configuration import arguments, build_file
from corkserve.exceptions import ConfigurationError, InvalidArgument
from corkserve.framework.startup.planning import _forwarded_variables

SOURCE = """
import bentoml, pydantic

class Arguments(pydantic.BaseModel):
    route: str
    threads: int = 1
    sizes: list[int] = []

args = bentoml.use_arguments(Arguments)

@bentoml.service(threads=args.threads)
class Echo:
    @bentoml.api(route=args.route)  # The API server has to know it, and the worker the sizes.
    def sizes(self) -> list[int]:
        return args.sizes
"""


class Sized(pydantic.BaseModel):
    size: int = pydantic.Field(alias="n")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("CORKSERVE_ARGUMENTS", "")
    monkeypatch.setattr(build_file, "_project_folders", [tmp_path])
    monkeypatch.setattr(arguments, "_unread", None)
    monkeypatch.setattr(arguments, "_fields", set())
    monkeypatch.chdir(tmp_path)
    (tmp_path / "service.py").write_text(SOURCE)


def give(*words):
    command = click.command()(argument_options(lambda: None))
    command.main(words, standalone_mode=False)
    return vars(corkserve.use_arguments())


def test_the_order_of_precedence(tmp_path, monkeypatch):
    (tmp_path / "bentofile.yaml").write_text("args: {a: 1, b: 1, c: 1, d: 1}")
    monkeypatch.setenv("CORKSERVE_ARGUMENTS", '{"b": 2, "c": 2, "d": 2}')
    (tmp_path / "args.yaml").write_text("{c: 3, d: 3}")
    given = give("--arg", "d=4=4,e=5", "--arg-file", "args.yaml")
    assert given == {"a": 1, "b": 2, "c": 3, "d": "4=4,e=5"}


def test_defaults_come_from_above_a_target_in_a_subfolder(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.bentoml.build.args]\nday = 2024-01-02")
    build_file.set_project(tmp_path / "src", tmp_path)
    assert corkserve.use_arguments().day == "2024-01-02"
    build_file.set_project(tmp_path / "src", tmp_path / "src")
    with pytest.raises(AttributeError, match="Give it with --arg day=VALUE"):
        _ = corkserve.use_arguments().day


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["é: 0.00001\r\n", '{\r\n\t"é": 1e-5\r\n}'])
def test_files_as_people_save_them(tmp_path, text, encoding):
    (tmp_path / "args").write_bytes(text.encode(encoding))
    assert give("--arg-file", "args") == {"é": 1e-5}


@pytest.mark.parametrize(
    ("text", "problem"), [("- 1", "must hold names"), ("1: 2", "must hold names"), ("{", "YAML")]
)
def test_a_bad_file_is_named(tmp_path, text, problem):
    (tmp_path / "args.yaml").write_text(text)
    with pytest.raises(ConfigurationError, match=rf"args\.yaml .*{problem}"):
        give("--arg-file", "args.yaml")


def test_a_bad_pair_or_variable_is_named(monkeypatch):
    assert "'size' is not NAME=VALUE" in CliRunner().invoke(main, ["config", "--arg=size"]).output
    monkeypatch.setenv("CORKSERVE_ARGUMENTS", "size=2")
    with pytest.raises(ConfigurationError, match="CORKSERVE_ARGUMENTS must be JSON"):
        corkserve.use_arguments()


def test_a_model_converts_and_names_what_is_missing_or_misspelt():
    with pytest.raises(InvalidArgument, match=r"n: Field required\. Give each with --arg"):
        corkserve.use_arguments(Sized)
    arguments.give_arguments({"n": "2", "sise": "3"})
    assert corkserve.use_arguments(Sized).size == 2
    [notice] = arguments.notices()
    assert notice.startswith("The argument sise has no effect") and notice.endswith("It reads n.")
    arguments.give_arguments({"nn": "3"})
    arguments._unread = None
    corkserve.use_arguments(Sized)
    assert arguments.notices()[0].endswith("Did you mean n?")


def test_an_argument_that_a_field_reads_by_any_alias_gets_no_notice():
    class Aliased(pydantic.BaseModel):
        size: int = pydantic.Field(validation_alias=pydantic.AliasChoices("n", "count"))
        first: int = pydantic.Field(validation_alias=pydantic.AliasPath("pair", 0))

    arguments.give_arguments({"count": 2, "pair": [3, 4], "other": 5})
    assert dict(corkserve.use_arguments(Aliased)) == {"size": 2, "first": 3}
    [notice] = arguments.notices()
    assert "argument other " in notice and notice.endswith("It reads count, n, pair.")


@pytest.mark.parametrize(
    ("library", "target", "threads"),
    [("bentoml", ".", 3), ("bentoml", "service.py:Echo", 1), ("corkserve", "service.py:Echo", 3)],
)
def test_source_for_bentoml_has_the_files_only_as_a_folder(tmp_path, library, target, threads):
    (tmp_path / "service.py").write_text(SOURCE.replace("bentoml", library))
    (tmp_path / "bentofile.yaml").write_text("args: {threads: 3}")
    script = f"""if True:
        import corkserve, corkserve.configuration.arguments as arguments
        arguments.give_arguments(dict(route="/a"))
        print(corkserve.load({target!r}).config["threads"], *arguments.notices())
    """
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split()[0] == str(threads)
    assert ("bentofile.yaml have no effect" in output) == (threads == 1)


def test_a_loaded_service_is_served_with_the_arguments_that_it_was_made_with(tmp_path):
    (tmp_path / "bentofile.yaml").write_text("args: {route: /given, sizes: [7]}")
    script = """if True:
        import corkserve
        with corkserve.serve(corkserve.load(), host="127.0.0.1", port=0) as server:
            print(corkserve.SyncHTTPClient(server.url).sizes(), flush=True)
    """
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "[7]" in output.splitlines()


def test_every_process_of_a_server_has_them(tmp_path):
    (tmp_path / "bentofile.yaml").write_text("args: {route: /given, sizes: [0]}")
    server = corkserve.serve(production=False, port=0, args={"sizes": [1, 2]})
    with server, corkserve.SyncHTTPClient(server.url) as client:
        assert client.request("POST", "/given", json={}).json() == [1, 2]


def test_workers_on_ray_are_sent_them_with_their_defaults(tmp_path):
    (tmp_path / "bentofile.yaml").write_text("args: {a: 1}")
    arguments.give_arguments({"b": "2"})
    assert json.loads(_forwarded_variables(tmp_path)["CORKSERVE_ARGUMENTS"]) == {"a": 1, "b": "2"}


def test_config_and_kubernetes_import_the_target_with_them():
    def run(*words):
        given = ["--arg", "route=/$a", "--arg", "threads=3"]
        return subprocess.check_output([sys.executable, "-m", "corkserve", *words, *given])

    values = json.loads(run("config", ".", "--json"))["values"]
    assert values["services.Echo.threads"]["value"] == 3
    objects = yaml.safe_load_all(run("kubernetes", "--image", "echo:1"))
    pods = [each["spec"]["template"]["spec"] for each in objects if each["kind"] == "Deployment"]
    wanted = {"name": "CORKSERVE_ARGUMENTS", "value": '{"route": "/$$a", "threads": "3"}'}
    assert [wanted in pod["containers"][0]["env"] for pod in pods] == [True, True]
