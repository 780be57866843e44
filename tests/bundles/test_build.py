"""Building real projects, and serving them with their source gone."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from corkserve import bentos, models, picklable_model
from corkserve.bundles import builder, checksums
from tests.bundles.projects import UNLOCKED, error_of, inside, invoke, run, save_text, write
from tests.kubernetes.printing import IMAGE, Printed
from tests.support import cached
from tests.support.serving import serve
from tests.support.triton import ONE_FLOAT, write_model

PROJECT = {
    "service.py": """
        import os
        from pathlib import Path

        import bentoml
        from lib import loading

        with open(os.environ["IMPORTS"], "a") as imports:
            imports.write(".")
        EARLY = bentoml.models.get("early")
        ARGS = bentoml.use_arguments()

        @bentoml.service(
            image=bentoml.images.Image(lock_python_packages=False).python_packages("bentoml"),
            labels={"team": "search"},
            http={"port": 8080},
            admin_token="${SET_ONLY_TO_SERVE}",
        )
        class IrisNLPService:
            declared = bentoml.models.BentoModel("declared:latest")

            @bentoml.api
            def read(self) -> list[str]:
                found = [EARLY, self.declared, loading.late(), bentoml.models.get("nickname")]
                texts = [Path(each.path_of("text")).read_text() for each in found]
                own = [ARGS.size, os.environ["LEVEL"], bentoml.server_context.bento_version]
                return [*texts, *own, Path("data.txt").read_text()]

            def never(self, Model):
                Model.from_pretrained("owner/name")
                bentoml.models.get("made-at-start:latest")
    """,
    "lib/loading.py": """
        import bentoml

        TAG = "late:latest"

        def late():
            return bentoml.models.get(TAG)
    """,
    "bentofile.yaml": """
        service: service:IrisNLPService
        models: [{tag: "listed:1", alias: nickname}]
        envs: [{name: LEVEL, value: high}, {name: REGION}]
        docker: {cuda_version: "12"}
    """,
    "data.txt": "data",
    ".env": "KEY=secret",
}
MODELS = ("declared", "early", "late", "listed")


@pytest.fixture
def project(tmp_path, home):
    os.environ["IMPORTS"] = str(tmp_path / "imports")
    for name in MODELS:
        save_text(f"{name}:1", f"old {name}")
    return write(tmp_path / "project", PROJECT)


def test_a_bundle_needs_neither_its_source_nor_the_model_store(project, tmp_path, home):
    save_text("listed:2", "new")
    done = invoke("build", project, "--version=V1", "--arg=size=big", "--label=a=b=c", "-o", "tag")
    assert done.stdout == "__tag__:iris_nlp_service:v1\n"
    for notice in ("no effect: docker.cuda_version.", "left out: .env.", "loads owner/name"):
        assert notice in done.stderr
    bundle = bentos.get("iris_nlp_service")
    assert bundle.info.models.saved == [f"{name}:1" for name in MODELS]
    assert bundle.info.labels == {"team": "search", "a": "b=c"}
    assert not Path(bundle.path, "src/.env").exists()

    assert bundle.info.port == 8080

    del os.environ["CORKSERVE_ARGUMENTS"]
    os.environ["SET_ONLY_TO_SERVE"] = "a-token-for-this-test"
    shutil.rmtree(project)
    models.delete("early")
    for name in MODELS:
        save_text(f"{name}:3", "new")
    with serve("iris_nlp_service:latest", tmp_path, env={"CORKSERVE_HOME": str(home)}) as server:
        old = ["old early", "old declared", "old late", "old listed"]
        assert server.post("/read", {}).json() == [*old, "big", "high", "v1", "data"]
        assert 'service_version="v1"' in server.get("/metrics").text

    printed = Printed(run("kubernetes", "iris_nlp_service:v1", "--image", IMAGE))
    container = printed.container("iris-nlp-service")
    assert container["args"][:2] == ["start-http-server", "/bundle"]
    assert "REGION" in [each["name"] for each in container["env"] if "valueFrom" in each]
    warnings = [line for line in printed.stderr.splitlines() if line.startswith("Warning:")]
    assert len(warnings) == 2 and "owner/name" in warnings[0] and "made-at-start" in warnings[1]


@pytest.mark.full
def test_kubernetes_warns_of_each_model_that_source_leaves_unpinned(project):
    stderr = run(
        "kubernetes", "--image", IMAGE, cwd=project, env={"SET_ONLY_TO_SERVE": "x" * 20}
    ).stderr
    for name in ("early", "declared:latest", "late:latest"):
        assert f"Warning: {name} can change between one pod's start and the next" in stderr


def test_a_build_is_new_only_if_something_has_changed(project, tmp_path):
    first = bentos.build(build_ctx=project)
    assert invoke("build", project).stdout.startswith(f"Nothing has changed since {first.tag}\n")
    assert (tmp_path / "imports").read_text() == "."

    save_text("late:2", "new")
    second = bentos.build(build_ctx=project)
    assert "late:2" in second.info.models.saved and bentos.get(first.tag.name) == second

    write(project, {"data.txt": "DATA"})
    assert "a bundle never changes" in error_of("build", project, "--version", second.tag.version)
    assert Path(second.path, "src/data.txt").read_text() == "data"
    assert Path(bentos.build(build_ctx=project).path, "src/data.txt").read_text() == "DATA"


def test_the_import_runs_again_only_if_what_it_can_read_has_changed(tmp_path, home, monkeypatch):
    source = """
        import os
        import corkserve

        with open(os.environ["IMPORTS"], "a") as imports:
            imports.write(".")

        @corkserve.service(labels=corkserve.models.get("iris:1").info.labels)
        class Iris:
            @corkserve.api
            def ping(self) -> None: ...
    """
    project = write(tmp_path / "project", {"service.py": source, "bentofile.yaml": UNLOCKED})
    os.environ["IMPORTS"] = str(imports := tmp_path / "imports")
    (installed := tmp_path / "site/tool-1+cpu.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(installed.parent)

    def build(**labels):
        return bentos.build(build_ctx=project, labels=labels).info.labels, imports.read_text()

    with models.create("iris:1", labels={"data": "old"}):
        pass
    assert build() == ({"data": "old"}, ".")
    assert build(run="2") == ({"data": "old", "run": "2"}, ".")
    models.delete("iris:1")
    with models.create("iris:1", labels={"data": "new"}):
        pass
    assert build() == ({"data": "new"}, "..")
    installed.rename(installed.with_name("tool-1+cu12.dist-info"))
    assert build() == ({"data": "new"}, "...")


def test_a_file_that_is_edited_during_a_build_is_not_taken_for_its_old_self(project, monkeypatch):
    def edit_and_copy(*arguments):
        write(project, {"data.txt": "draft"})
        copy(*arguments)

    copy = builder._Build._copy_files
    with monkeypatch.context() as patch:
        patch.setattr(builder._Build, "_copy_files", edit_and_copy)
        bentos.build(build_ctx=project)
    write(project, {"data.txt": "data"})
    assert Path(bentos.build(build_ctx=project).path, "src/data.txt").read_text() == "data"


def test_two_builds_of_one_version_at_once_agree(project, monkeypatch):
    def let_another_finish(folder):
        monkeypatch.undo()
        others.append(bentos.build(build_ctx=project, version="1"))
        checksums.write_checksums(folder)

    others = []
    monkeypatch.setattr(checksums, "write_checksums", let_another_finish)
    assert [bentos.build(build_ctx=project, version="1")] == others == bentos.list()


def test_a_secret_that_the_import_reads_is_stored_nowhere(tmp_path, home):
    source = """
        import os
        import corkserve

        os.environ["DB_URL"] = open(".env").read()  # As load_dotenv() does.
        read = [{"name": name, "value": os.getenv(name)} for name in ("HF_TOKEN", "DB_URL", "MODE")]

        @corkserve.service(envs=[*read, {"name": "REGION"}])
        class Shop:
            @corkserve.api
            def ping(self) -> None: ...
    """
    settings = """
        envs: [{name: REGION, value: north}, {name: API_KEY, value: written}]
        args: {max_tokens: 5, password: written}
        docker: {env: [CLIENT_SECRET=written, TOKENIZERS_PARALLELISM=false]}
        python: {lock_packages: false}
    """
    files = {"service.py": source, "bentofile.yaml": settings, ".env": "db://me:sesame@db"}
    os.environ.update(HF_TOKEN="sesame", MODE="fast")
    notices = invoke("build", write(tmp_path / "project", files)).stderr
    assert not any(b"sesame" in path.read_bytes() for path in home.rglob("*") if path.is_file())
    values = {each.name: each.value for each in bentos.get("shop").info.envs if each.value}
    assert values == {"REGION": "north", "API_KEY": "written", "MODE": "fast"}
    assert "left out: HF_TOKEN, DB_URL." in notices
    assert "image: API_KEY, CLIENT_SECRET, password." in notices


@pytest.mark.full
def test_build_hands_its_bundle_to_an_engine(project, tmp_path):
    write(tmp_path, {"bin/docker": '#!/bin/sh\necho "$@" > "$0.args"'})
    (tmp_path / "bin/docker").chmod(0o755)
    os.environ["PATH"] = str(tmp_path / "bin")
    assert invoke("build", project, "--version=1", "--containerize").exit_code == 0
    assert " --tag=iris_nlp_service:1 " in (tmp_path / "bin/docker.args").read_text()


def test_a_build_that_fails_stores_nothing(project, home, monkeypatch):
    def fill_the_disk(folder):
        assert (folder / "src/service.py").exists() and bentos.list() == []
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(checksums, "write_checksums", fill_the_disk)
    result = invoke("build", project)
    assert result.exit_code == 1 and "stored nothing" in result.output
    assert bentos.list() == [] and not any((home / "corkserve-bundles/.staging").iterdir())


def test_what_is_missing_is_one_sentence(project):
    write(project, {".bentoignore": "lib/"})
    assert "imports lib/loading.py, which the bundle would lack" in error_of("build", project)
    models.delete("declared")
    assert "needs the model declared:latest, so save it first" in error_of("build", project)
    assert "gone.yaml" in error_of("build", project, "-f", "gone.yaml")
    assert "another --version" in error_of("build", project, "--version=latest")


@pytest.mark.full
def test_a_triton_model_keeps_the_name_of_its_folder(tmp_path, home):
    folder = write_model(tmp_path / "Doubler", f'backend: "python" {ONE_FLOAT}')
    bundle = bentos.build(build_ctx=folder, python={"lock_packages": False})
    shutil.rmtree(folder)
    assert Path(bundle.path, "env/python/requirements.txt").read_text().endswith("[triton]\n")
    with serve("doubler", tmp_path, env={"CORKSERVE_HOME": str(home)}) as server:
        body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [4]}]}
        assert server.post("/v2/models/Doubler/infer", body).json()["outputs"][0]["data"] == [8]


def test_init_overwrites_nothing(tmp_path):
    write(tmp_path, {"requirements.txt": "mine"})
    assert invoke("init", tmp_path).exit_code == 0
    assert (tmp_path / "requirements.txt").read_text() == "mine"
    assert "service.py exists" in error_of("init", tmp_path)


@pytest.mark.full
def test_the_project_of_init_passes_its_test_and_locks_what_it_imports(tmp_path, home):
    folder = tmp_path / "My Project"
    assert "corkserve containerize my-project:latest" in invoke("init", folder).output
    subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=folder, check=True)
    source = (folder / "service.py").read_text()
    write(folder, {"service.py": f"{source}\nimport numpy, psutil"})
    with models.create("iris:1", context=models.ModelContext("sklearn", {"sklearn": "1"})):
        pass
    built = builder.build(folder, {"models": ["iris"]})
    imported, saved = built.notices
    assert imported.startswith("No requirement supplies psutil (service.py:")
    assert saved.endswith("sklearn (it saved iris:1). If it is needed, add scikit-learn.")
    lines = Path(built.bundle.path, "env/python/requirements.txt").read_text().splitlines()
    assert f"pyyaml=={yaml.__version__}" in lines
    assert [line.partition("-")[0] for line in lines if "==" not in line] == ["./wheels/corkserve"]


@pytest.mark.full
def test_tune_takes_a_bundle_and_its_advice_beats_the_bundles_configuration(tmp_path, home):
    invoke("init", folder := tmp_path / "scores")
    write(folder, {"own.yaml": "services: {Sentiment: {batching: {max_latency_ms: 777}}}"})
    envs = [{"name": "CORKSERVE_CONFIG", "value": "own.yaml"}]
    bentos.build(build_ctx=folder, envs=envs, python={"lock_packages": False})
    shutil.rmtree(folder)
    flags = ("--latency-ms=2000", "--workers=1", "--max-batch-size=2", "--duration=0.2")
    setting, *command = run("tune", "scores", *flags, cwd=tmp_path).stdout.splitlines()[-1].split()
    assert command == ["corkserve", "serve", "scores"]
    env = dict([setting.split("=")], CORKSERVE_HOME=str(home))
    with serve("scores", tmp_path, env=env) as server:
        server.wait_for_log("max_latency_ms=2000")


def served_from_an_archive(folder, tmp_path):
    tag = bentos.build(build_ctx=folder, python={"lock_packages": False}).tag
    archive = bentos.export_bento(tag, tmp_path)
    shutil.rmtree(folder)
    env = {"CORKSERVE_HOME": str(tmp_path / "elsewhere")}
    run("import", archive, env=env)
    return serve(str(tag), tmp_path, env=env)


@pytest.mark.full
def test_an_inferless_app_is_served_from_an_archive(tmp_path, home):
    app = """
        class InferlessPythonModel:
            def initialize(self): ...
            def infer(self, inputs):
                return {"loud": inputs["text"].upper()}
            def finalize(self): ...
    """
    with served_from_an_archive(write(tmp_path / "shout", {"app.py": app}), tmp_path) as server:
        assert server.post("/infer", {"text": "a"}).json() == {"loud": "A"}
        assert server.get("/v2/models/shout/ready").status_code == 200


@pytest.mark.full
def test_an_ensemble_with_an_empty_version_is_served_from_an_archive(tmp_path, home):
    cached.write_numbered(tmp_path / "repository/step")
    (cached.write_chain(tmp_path / "repository/chain", "step") / "1/empty").unlink()
    with served_from_an_archive(tmp_path / "repository", tmp_path) as server:
        assert cached.send(server, "chain", 1).status_code == 200


@pytest.mark.full
def test_a_runner_of_a_saved_model_is_served_from_an_archive(tmp_path, home):
    source = """
        import bentoml

        runner = bentoml.picklable_model.get("upper:latest").to_runner()
        svc = bentoml.Service("shout", runners=[runner])

        @svc.api(bentoml.io.Text(), bentoml.io.Text())
        def shout(text):
            return runner.run(text)
    """
    picklable_model.save_model("upper", str.upper)
    with served_from_an_archive(write(tmp_path / "p", {"service.py": source}), tmp_path) as server:
        assert server.post("/shout", content="a").text == "A"


@pytest.mark.full
def test_a_src_layout_is_imported_as_if_installed(tmp_path, home):
    files = {
        "pyproject.toml": """
            project = {name = "shop"}
            tool.bentoml.build = {service = "shop.api:Shop", python = {lock_packages = false}}
        """,
        "src/shop/__init__.py": "",
        "src/shop/api.py": """
            import bentoml

            @bentoml.service
            class Shop:
                @bentoml.api
                def where(self) -> str:
                    return __file__
        """,
    }
    bundle = bentos.build(build_ctx=write(tmp_path / "project", files))
    with serve("shop:latest", tmp_path, env={"CORKSERVE_HOME": str(home)}) as server:
        assert server.post("/where", {}).text == f"{bundle.path}/src/src/shop/api.py"


@pytest.mark.full
def test_a_model_of_the_hub_is_pinned_and_its_image_needs_no_network(tmp_path, home):
    name, context = "sentence-transformers/all-MiniLM-L6-v2", tmp_path / "context"
    with inside(write(tmp_path / "project", {"bentofile.yaml": UNLOCKED, "notes.txt": ""})):
        assert invoke("build", f"hf:{name}").exit_code == 0
        again = run("build", f"hf:{name}", env={"HF_HUB_OFFLINE": "1"})
        assert again.stdout.startswith("Nothing has changed")
    bundle = bentos.get("all-minilm-l6-v2")
    [model] = bundle.info.models.hub
    assert len(model.commit) == 40 and not any(Path(bundle.path, "src").iterdir())
    assert "[huggingface]" in Path(bundle.path, "env/python/requirements.txt").read_text()

    assert invoke("containerize", bundle.tag, "--write", context).exit_code == 0
    weights = [path.name for path in context.rglob("*") if path.stat().st_size > 10**7]
    assert weights == ["model.safetensors"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    with serve(".", context, env=offline) as server:
        reply = server.post("/v1/embeddings", {"model": name, "input": "A cork floats."}).json()
        assert len(reply["data"][0]["embedding"]) == 384
        assert f"{name}:{model.commit}" in server.log
