"""BentoML's description of a container image. A service may have one, but nothing is built."""

from __future__ import annotations

from typing import Any

__all__ = ["Image", "PythonImage"]


class Image:
    """Takes every step of BentoML's builder. Start-up says that the image is not used."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _step(self, *args: Any, **kwargs: Any) -> Image:
        return self

    python_packages = system_packages = requirements_file = pyproject_toml = _step
    uv_lock = run = run_script = build_include = _step


PythonImage = Image
