"""Resolves requirements to exact versions with uv, for the image's Python and platform."""

from __future__ import annotations

import platform
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from packaging.utils import canonicalize_name

from corkserve.exceptions import ConfigurationError

_INSTALLED = re.compile(r"(.+)-(\d[^-+]*)(\+.*)?\.dist-info")
_PIN = re.compile(r"[\w.-]+==\S+")
# By each name of a processor: the engines' name of the platform, and uv's. glibc is Debian 12's.
_AMD64 = "linux/amd64", "x86_64-manylinux_2_36"
_ARM64 = "linux/arm64", "aarch64-manylinux_2_36"
_PLATFORMS = {"x86_64": _AMD64, "amd64": _AMD64, "aarch64": _ARM64, "arm64": _ARM64}


def platform_names(given: str | None) -> tuple[str, str]:
    """The engines' name and uv's for `--platform`, which may be spelled as either does."""
    written = "amd64" if given == "linux" else (given or platform.machine()).removeprefix("linux/")
    processor, _, system = written.partition("-")
    if processor not in _PLATFORMS or (system and "linux" not in system):
        raise ConfigurationError(
            f"{written} is no platform here, so use linux/amd64 or linux/arm64."
        )
    for_engines, for_uv = _PLATFORMS[processor]
    return for_engines, written if system else for_uv


def installed_folders() -> list[Path]:
    """Each package's `.dist-info`. Of two for one package, the later is the one in use."""
    return [path for each in reversed(sys.path) for path in Path(each).glob("*.dist-info")]


def installed_versions() -> dict[str, str]:
    """From the names of folders, since reading each package's metadata takes most of a second."""
    found = (_INSTALLED.fullmatch(path.name) for path in installed_folders())
    return {canonicalize_name(each[1]): each[2] for each in found if each}


def names_in(lines: Iterable[str]) -> set[str]:
    found = (re.match(r"(?:\./\w+/(\w+)|(\w[\w.-]*))", line) for line in lines)
    return {canonicalize_name(each[1] or each[2]) for each in found if each}


def lock(
    folder: Path, lines: list[str], constraints: list[str], python_version: str, for_uv: str
) -> list[str]:
    """Prefers the versions that are installed here, with which the service has been tried."""
    preferred = [f"{name}=={version}" for name, version in installed_versions().items()]
    locked = _compile(folder, lines, constraints, preferred, python_version, for_uv)
    if not any(line.startswith("-") for line in lines):
        return locked
    # With another index, pip takes its 2.6+cpu for 2.6. A preference for 2.6 stops uv from that.
    pins = [line for line in locked if _PIN.fullmatch(line)]
    return _compile(folder, lines, [*constraints, *pins], [], python_version, for_uv)


def _compile(
    folder: Path,
    lines: list[str],
    constraints: list[str],
    preferred: list[str],
    python_version: str,
    for_uv: str,
) -> list[str]:
    files = {"wanted.txt": lines, "constraints.txt": constraints, "locked.txt": preferred}
    for name, each in files.items():
        (folder / name).write_text("\n".join(each), "utf-8")
    command = [
        *("pip", "compile", "wanted.txt", "--constraint=constraints.txt", "-o", "locked.txt"),
        *(f"--python-version={python_version}", f"--python-platform={for_uv}"),
        *("--no-header", "--no-annotate", f"--python={sys.executable}"),
        "--index-strategy=unsafe-best-match",  # As pip, which installs them, picks among indexes.
    ]
    advice = "change them, or set `lock_packages: false` under `python` in the build settings"
    try:
        _uv(command, folder, advice)
        return (folder / "locked.txt").read_text("utf-8").splitlines()
    finally:
        for name in files:
            (folder / name).unlink()


def export_uv_lock(path: Path) -> str:
    flags = ["--frozen", "--no-default-groups", "--no-hashes", "--no-emit-project", "--no-header"]
    # The versions that only these need may be ones that corkserve cannot run with.
    flags += ["--prune=bentoml", "--prune=inferless"]
    return _uv(["export", *flags], path.parent, "run `uv lock`")


def _uv(words: list[str], folder: Path, advice: str) -> str:
    from uv import find_uv_bin

    command = [find_uv_bin(), *words, "--color=never", "--no-python-downloads"]
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if ended.returncode:
        raise ConfigurationError(
            f"The requirements cannot be locked, so {advice}.\n{ended.stderr.rstrip()}"
        )
    return ended.stdout
