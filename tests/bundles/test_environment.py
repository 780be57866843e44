"""From build settings and an `Image` to requirements and steps. No service is imported."""

import io
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest

from corkserve.bundles import layout, locking
from corkserve.bundles.cache import Cache
from corkserve.bundles.environment import write_environment
from corkserve.bundles.own_wheel import OwnWheel
from corkserve.bundles.settings import read_project
from corkserve.exceptions import ConfigurationError
from corkserve.images import Image
from tests.bundles.projects import UNLOCKED, write

WHEEL = OwnWheel()
OURS = f"./wheels/{WHEEL.name}"
PYTHON = f"3.{sys.version_info.minor}"


@pytest.fixture
def prepare(tmp_path_factory, home):
    folder = tmp_path_factory.mktemp("project")

    def prepare(files, image=None):
        project = read_project(write(folder, files), None, {})
        staged, needs = tmp_path_factory.mktemp("staged"), SimpleNamespace(image=image, extras=[])
        env = write_environment(staged, project, needs, WHEEL, None, Cache(folder, True))
        lines = (staged / layout.REQUIREMENTS).read_text().splitlines()
        return SimpleNamespace(**vars(env), project=project, lines=lines, staged=staged)

    return prepare


def wheel(name, version, *requires):
    """The files of a project that has this wheel."""
    with zipfile.ZipFile(data := io.BytesIO(), "w") as file:
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        lines += [f"Requires-Dist: {each}" for each in requires]
        file.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(lines))
    return {f"dist/{name}-{version}-py3-none-any.whl": data.getvalue()}


def test_a_bentofile_as_people_write_it(prepare):
    settings = """
        service: "service:svc"
        labels: {stage: 1, public: true}
        include: "*.py"
        exclude:
        description: "file: about.md"
        python:
          lock_packages: "false"
          packages: [scikit-learn, "BentoML[io]>=1.2"]
          extra_index_url: https://index.example/simple
          pip_args: "--pre"
        docker:
          python_version: 3.10
          distro: alpine
          cuda_version: "12.1"
          system_packages: [ffmpeg]
          setup_script: setup.sh
          env: [A=1, 'B="two words"']
        conda: {channels: [defaults]}
        envs: [{name: LEVEL, value: 3}]
        modles: [iris]
    """
    env = prepare({"bentofile.yaml": settings, "about.md": "Hi", "setup.sh": b"true\r\n"})
    read = env.project.settings
    assert (read.labels, read.include) == ({"stage": "1", "public": "true"}, ["*.py"])
    assert (read.description, read.envs[0].value) == ("Hi", "3")
    index = "--extra-index-url https://index.example/simple"
    assert env.lines == [index, f"{OURS}[images]", "scikit-learn", "pandas", "pyarrow"]
    assert env.steps.base_image == "docker.io/library/python:3.10-slim"
    assert env.steps.variables == {"A": "1", "B": "two words"}
    assert " ffmpeg " in env.steps.commands[0]
    assert (env.staged / env.steps.post_commands[0]).read_bytes() == b"true\n"
    unused = "modles python.pip_args docker.distro docker.cuda_version conda.channels"
    assert env.project.unused == unused.split()


def test_a_pyproject_gives_its_name_and_its_dependencies(prepare):
    settings = """
        [project]
        name = "Search"
        dependencies = ["corkserve[grpc]", "numpy>=2"]
        [tool.bentoml.build]
        python = {lock_packages = false}
        docker = {python_version = "3.8"}
    """
    env = prepare({"pyproject.toml": settings, "src/search/__init__.py": ""})
    assert env.lines == [f"{OURS}[grpc]", "numpy>=2"]
    assert env.project.settings.name == "Search" and env.project.settings.python.is_src_layout
    assert env.notices == [f"corkserve does not run on Python 3.8, so the image has {PYTHON}."]


def test_an_inferless_apps_runtime_is_read(prepare, monkeypatch):
    monkeypatch.setattr(locking, "lock", lambda folder, lines, *_: lines)
    runtime = "build: {cuda_version: 12, python_packages: [torch==2.6, inferless], run: [date]}"
    env = prepare({"inferless-runtime-config.yaml": runtime})
    assert env.lines == [OURS, "torch==2.6"] and env.steps.post_commands == ["date"]
    assert env.project.unused == ["cuda_version"]


def test_an_images_steps_keep_their_order(prepare):
    image = Image(python_version="3.12", lock_python_packages=False).run("first")
    image.system_packages("a b").requirements_file("my needs.txt").run("last")
    env = prepare({"my needs.txt": "git+https://git.example/tool.git@v1#egg=tool"}, image)
    first, packages, git = env.steps.commands
    assert first == "first" and " 'a b' " in packages and " git " in git
    assert env.steps.post_commands == ["last"] and env.steps.python_version == "3.12"
    assert env.lines == [OURS, "git+https://git.example/tool.git@v1#egg=tool"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_requirements_files_are_read_in_and_never_name_corkserve_or_bentoml(prepare, encoding):
    text = (
        "bentoml==1.4  # serving\r\n-r more/base.txt\r\n-c pins.txt\r\n-e .\r\n"
        "six==1.16 \\\r\n  --hash=sha256:00\r\ndist/tool-1-py3-none-any.whl\r\n"
        "corkserve @ git+https://git.example/corkserve\r\n"
        "git+https://git.example/BentoML.git@main\r\nbentoml-tools\r\n"
    )
    files = {"more/base.txt": "-r ../requirements.txt\nnumpy", "pins.txt": "numpy<3"}
    files |= {"requirements.txt": text.encode(encoding), "bentofile.yaml": UNLOCKED}
    env = prepare(files | wheel("tool", 1))
    tool = "./wheels/tool-1-py3-none-any.whl"
    assert env.lines == [OURS, "numpy", "six==1.16", tool, "bentoml-tools", "-c constraints.txt"]
    assert (env.staged / layout.PYTHON / tool).is_file()
    assert "--hash" in env.notices[0]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("python: {requirements_txt: gone.txt}", r"There is no file \S+gone.txt, so"),
        ("docker: {setup_script: gone.sh}", r"gone.sh, so add it or correct docker.setup_script"),
        ("python: {packages: [two words]}", "'two words' is not a package"),
        ("python: {packages: {a: 1}}", r"Expected `str`, got `object` - at `python.packages\[0\]`"),
        ("envs: [{name: 'A B'}]", r"at `envs\[0\].name`"),
        ("docker: {python_version: new}", "python_version is 'new'"),
        ("docker: {env: [two words]}\n" + UNLOCKED, "not NAME=VALUE"),
    ],
)
def test_a_fault_in_the_settings_is_named(prepare, settings, cause):
    with pytest.raises(ConfigurationError, match=cause):
        prepare({"bentofile.yaml": settings})


def test_an_index_may_follow_a_package_on_its_line(prepare):
    index = "--extra-index-url https://index.example/cpu"
    env = prepare({"bentofile.yaml": UNLOCKED, "requirements.txt": f"torch==2.6 {index}"})
    assert env.lines == [index, OURS, "torch==2.6"]


@pytest.mark.parametrize(
    ("line", "has_notice"),
    [
        ("-i https://me:word@index.example", True),
        ("tool @ git+https://word@git.example/tool", True),
        ("-c pins.txt", True),
        ("-i https://me:${KEY}@index.example", False),
        ("tool @ git+https://${KEY}:x-oauth-basic@git.example/tool", False),
        ("tool @ git+ssh://git@git.example/tool@v1", False),
    ],
)
def test_a_password_in_a_url_gets_a_notice_and_a_variable_does_not(prepare, line, has_notice):
    files = {"bentofile.yaml": UNLOCKED, "pins.txt": "tool @ https://me:word@files.example/t.zip"}
    notices = prepare(files | {"requirements.txt": line}).notices
    assert ["password" in each and "word@" not in each for each in notices] == [True] * has_notice


@pytest.mark.parametrize(
    "line",
    [
        "https://files.example/v1/corkserve-0.1.0-py3-none-any.whl",
        "git+https://git.example/me/corkserve.git@fix/one",
        "-e git+https://git.example/me/fork@1a2b#egg=corkserve&subdirectory=lib",
        "-e ../corkserve",
    ],
)
def test_corkserve_is_replaced_wherever_it_was_installed_from(prepare, line):
    other = "git+https://git.example/corkserve/corkserve-tools@corkserve"
    env = prepare({"bentofile.yaml": UNLOCKED, "requirements.txt": f"{line}\n{other}"})
    assert env.lines == [OURS, other]


def test_the_project_itself_with_extras_means_those_dependencies(prepare):
    settings = """
        [project]
        dependencies = ["six"]
        optional-dependencies = {fast = ["numpy"], lint = ["linter"]}
    """
    files = {"bentofile.yaml": UNLOCKED, "requirements.txt": "-e .[fast]"}
    assert prepare(files | {"pyproject.toml": settings}).lines == [OURS, "six", "numpy"]


def test_an_extra_that_names_the_project_asks_no_index_for_it(prepare):
    settings = """
        [project]
        name = "my-shop"
        [project.optional-dependencies]
        all = ["My_Shop[fast,all]", "my-shop-data"]
        fast = ["numpy"]
    """
    files = {"bentofile.yaml": UNLOCKED, "requirements.txt": ".[all]"}
    assert prepare(files | {"pyproject.toml": settings}).lines == [OURS, "my-shop-data", "numpy"]


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        ("dist/tool-1+cpu-py3-none-any.whl[gpu]", "[gpu]"),
        ('./dist/tool-1+cpu-py3-none-any.whl; os_name == "posix"', ' ; os_name == "posix"'),
        ('tool[gpu] @ {url} ; os_name == "posix"', '[gpu] ; os_name == "posix"'),
        ("tool @ {url}#sha256=00", ""),  # As `pip freeze` writes it.
        ("{url}", ""),
    ],
)
def test_a_local_wheel_keeps_its_extras_and_its_marker(prepare, line, kept):
    [name] = files = wheel("tool", "1+cpu")
    folder = prepare(files | {"bentofile.yaml": UNLOCKED}).project.folder
    env = prepare({"requirements.txt": line.format(url=(folder / name).as_uri())})
    assert env.lines == [OURS, f"./wheels/tool-1+cpu-py3-none-any.whl{kept}"]
    assert (env.staged / layout.PYTHON / "wheels/tool-1+cpu-py3-none-any.whl").is_file()


def test_uv_lock_gives_its_versions_but_not_those_that_only_bentoml_needs(prepare):
    settings = """
        project = {name = "shop", version = "1", dependencies = ["tool", "bentoml"]}
        dependency-groups = {lint = ["linter"]}
        tool.uv = {no-index = true, find-links = ["dist"], default-groups = ["lint"]}
    """
    files = wheel("tool", 1) | wheel("bentoml", 1, "pydantic") | wheel("pydantic", 1)
    files |= wheel("linter", 1) | {"pyproject.toml": settings, "bentofile.yaml": UNLOCKED}
    command = [sys.executable, "-m", "uv", "lock", "--offline", f"--python={sys.executable}"]
    subprocess.run(command, cwd=prepare(files).project.folder, check=True)
    assert prepare({}, Image().uv_lock()).lines == [OURS, "tool==1"]


def test_a_lock_prefers_what_is_installed_and_holds_until_that_changes(prepare, monkeypatch):
    """The index is a folder, and corkserve's own requirements are left out."""
    real_lock, calls, installed = locking.lock, [], {"base": "1"}

    def lock(folder, lines, *rest):
        calls.append(lines)
        return real_lock(folder, [line for line in lines if line != OURS], *rest)

    monkeypatch.setattr(locking, "lock", lock)
    monkeypatch.setattr(locking, "installed_versions", lambda: installed)
    files = wheel("tool", 1, "base") | wheel("base", 1) | wheel("base", 2) | wheel("base", 3)
    files["bentofile.yaml"] = "python: {packages: [tool], no_index: true, find_links: [dist]}"
    assert prepare(files).lines == ["--find-links wheels", "--no-index", "base==1", "tool==1"]
    installed["unrelated"] = "5"
    assert "base==1" in prepare({}).lines and len(calls) == 1
    installed["base"] = "2"
    assert "base==2" in prepare({}).lines
    with pytest.raises(ConfigurationError, match=r"cannot be locked(?s:.*)base"):
        prepare({"bentofile.yaml": files["bentofile.yaml"].replace("tool", "base>3")})


@pytest.mark.parametrize("installed", ["2", "2+cu12"])
def test_an_extra_indexs_build_of_the_installed_version_is_locked(tmp_path, monkeypatch, installed):
    """As with PyTorch's index for CPUs. PyPI's build of the same version brings GB of CUDA."""
    indexes = {
        "main/torch": wheel("torch", 2, "cuda") | wheel("torch", 3, "cuda"),
        "main/cuda": wheel("cuda", 1),
        "cpu/torch": wheel("torch", "2+cpu") | wheel("torch", "3+cpu"),
    }
    for folder, files in indexes.items():
        page = "".join(f'<a href="{name}">{name[5:]}</a>' for name in files)
        write(tmp_path / folder, files | {"index.html": page})
    write(tmp_path, {f"site/torch-{installed}.dist-info/METADATA": ""})
    monkeypatch.syspath_prepend(tmp_path / "site")
    lines = [f"-i {tmp_path.as_uri()}/main", f"--extra-index-url {tmp_path.as_uri()}/cpu", "torch"]
    assert locking.lock(tmp_path, lines, [], PYTHON, "linux") == ["torch==2+cpu"]
    assert locking.lock(tmp_path, lines[::2], [], PYTHON, "linux") == ["cuda==1", "torch==2"]


def test_the_own_wheel_is_the_same_each_time_and_has_the_command(tmp_path):
    WHEEL.write(tmp_path)
    first = (tmp_path / WHEEL.name).read_bytes()
    OwnWheel().write(tmp_path)
    assert (tmp_path / WHEEL.name).read_bytes() == first
    with zipfile.ZipFile(tmp_path / WHEEL.name) as file:
        assert b"corkserve" in file.read(f"corkserve-{WHEEL.version}.dist-info/entry_points.txt")
        assert "corkserve/configuration/default_configuration.yaml" in file.namelist()


@pytest.mark.parametrize("given", ["linux/arm64", "aarch64-manylinux_2_28", "arm64"])
def test_a_platform_is_spelled_as_an_engine_or_uv_does(given):
    for_engines, for_uv = locking.platform_names(given)
    assert for_engines == "linux/arm64" and for_uv.startswith("aarch64-manylinux")
    with pytest.raises(ConfigurationError, match="use linux/amd64"):
        locking.platform_names("aarch64-apple-darwin")
