"""`python -m corkserve.alias`: runs a script or module, where `import bentoml` gives corkserve."""

import runpy
import sys
from pathlib import Path

from corkserve.framework.alias.hook import alias_bentoml

__all__: list[str] = []


def _main() -> None:
    alias_bentoml()
    match sys.argv[1:]:
        case ["-m", module, *arguments]:
            sys.argv = [module, *arguments]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *arguments] if not script.startswith("-"):
            if not Path(script).is_file():
                sys.exit(f"Error: there is no file {script}.")
            sys.argv = [script, *arguments]
            sys.path.insert(0, str(Path(script).resolve().parent))  # As Python does.
            runpy.run_path(str(Path(script).absolute()), run_name="__main__")
        case _:
            sys.exit("Usage: python -m corkserve.alias (SCRIPT | -m MODULE) [ARGUMENT]...")


if __name__ == "__main__":
    _main()
