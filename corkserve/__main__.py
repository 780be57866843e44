"""The `corkserve` command, and `python -m corkserve`."""

import sys

from corkserve import _windows


def main() -> None:
    if sys.platform == "win32":
        sys.exit(f"Error: {_windows.ADVICE}")
    from corkserve.cli import main as run

    run(prog_name="corkserve")


if __name__ == "__main__":
    main()
