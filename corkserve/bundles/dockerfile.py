"""Writes a bundle's Dockerfile. What changes least comes first, so that its layers are reused:

system packages, Python packages, later commands, models, source, and last the bundle's tag.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from corkserve.bundles import layout
from corkserve.bundles.manifest import Manifest
from corkserve.configuration.bundled import HUB_MODELS, MODELS

FOLDER = "/bundle"  # In the image.
_USER = 10001  # A number, so that Kubernetes can check runAsNonRoot.
_HOME = "/home/corkserve"
_BENTOML_FOLDER = Path("/home/bentoml/bento")  # Projects have it in their variables and scripts.
_SCRIPT = re.compile(r"\./(env/scripts/\d+)")


def dockerfile(manifest: Manifest, context: Path) -> str:
    return "".join(f"{line}\n" for line in _lines(manifest, context))


def build_secrets(manifest: Manifest) -> list[str]:
    """The variables that commands get from the machine that builds, and that no layer keeps."""
    return [each.name for each in manifest.envs if each.stage == "build" and not each.value]


def _lines(manifest: Manifest, context: Path) -> Iterator[str]:
    image, secrets = manifest.image, build_secrets(manifest)
    yield f"ARG BASE_IMAGE={_quoted(image.base_image)}"
    yield "FROM ${BASE_IMAGE}"
    yield "USER root"
    # Libraries look the user up by number. Tasks and downloaded models are kept in the home.
    yield (
        f"RUN echo 'corkserve:x:{_USER}:{_USER}::{_HOME}:/bin/sh' >> /etc/passwd"
        f" && echo 'corkserve:x:{_USER}:' >> /etc/group"
        f" && install -d -o {_USER} -g {_USER} {_HOME} {_HOME}/.corkserve {FOLDER} {FOLDER}/src"
        f" && mkdir -p {_BENTOML_FOLDER.parent} && ln -sfn {FOLDER} {_BENTOML_FOLDER}"
    )
    yield f"WORKDIR {FOLDER}"
    yield f"ENV HOME={_HOME} LANG=C.UTF-8 PYTHONUNBUFFERED=1"
    for name in ("PIP_BREAK_SYSTEM_PACKAGES", "UV_BREAK_SYSTEM_PACKAGES", "UV_SYSTEM_PYTHON"):
        yield f"ARG {name}=1"
    yield "ARG PIP_INDEX_URL"
    for name, value in image.variables.items():
        yield f"ENV {name}={_quoted(value, expands=True)}"
    # The server sets the others itself, from the manifest, so changing them installs nothing.
    for each in manifest.envs:
        if each.value and each.stage != "runtime" and "\n" not in each.value:
            yield f"{'ARG' if each.stage == 'build' else 'ENV'} {each.name}={_quoted(each.value)}"

    yield from _steps(image.commands, secrets)
    yield from map(_copy, (layout.PYTHON, *image.early_files))
    flags = "--no-cache-dir --root-user-action=ignore" + " --no-deps" * image.is_locked
    install = f"cd {layout.PYTHON} && python3 -m pip install {flags} -r requirements.txt"
    yield _run(install, secrets)
    yield from _steps(image.post_commands, secrets)

    yield from (_copy(name) for name in (HUB_MODELS, MODELS) if (context / name).is_dir())
    yield from map(_copy, (layout.SOURCE, layout.MANIFEST))
    yield f"USER {_USER}:{_USER}"
    yield f"EXPOSE {manifest.port}"
    check = ["python3", "-m", "corkserve.bundles.health_check", str(manifest.port)]
    yield f"HEALTHCHECK --interval=10s --timeout=10s --start-period=30m CMD {json.dumps(check)}"
    yield 'ENTRYPOINT ["corkserve"]'  # With no shell in between, SIGTERM reaches the server.
    yield 'CMD ["serve"]'
    labels = manifest.labels | {
        "org.opencontainers.image.title": manifest.name,
        "org.opencontainers.image.version": manifest.version,
    }
    yield "LABEL " + " ".join(f"{_quoted(key)}={_quoted(text)}" for key, text in labels.items())


def _steps(commands: Iterable[str], secrets: list[str]) -> Iterator[str]:
    for command in commands:
        if script := _SCRIPT.fullmatch(command):
            yield _copy(script[1])
            command = f"chmod +x {command} && {command}"  # Not every archive keeps a file's mode.
        # What it downloads is the user's. In a later layer, that would be a second copy of it.
        yield _run(f"trap 'chown -R {_USER}:{_USER} {_HOME}' EXIT; {command}", secrets)


def _run(command: str, secrets: list[str]) -> str:
    """As JSON, a command may have several lines, and cannot be taken for another instruction."""
    mounts = "".join(f"--mount=type=secret,id={name} " for name in secrets)
    exports = "".join(f'export {name}="$(cat /run/secrets/{name})"; ' for name in secrets)
    return f"RUN {mounts}{json.dumps(['bash', '-eo', 'pipefail', '-c', exports + command])}"


def _copy(name: str) -> str:
    return f"COPY --chown={_USER}:{_USER} {json.dumps([name, f'./{name}'])}"


def _quoted(text: str, expands: bool = False) -> str:
    escaped = re.sub(r'["\\]' if expands else r'["\\$]', r"\\\g<0>", " ".join(text.splitlines()))
    return f'"{escaped}"'
