"""A wheel of the corkserve that is running, so that an image gets this very one from no index."""

from __future__ import annotations

import base64
import hashlib
import importlib.metadata
import re
import zipfile
from pathlib import Path

from corkserve._version import __version__
from corkserve.bundles.checksums import digest_of

_PACKAGE = Path(__file__).parents[1]
_WHEEL = "Wheel-Version: 1.0\nGenerator: corkserve\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


class OwnWheel:
    """The installed package's files. The same files give the same bytes, and so the same layer."""

    def __init__(self) -> None:
        installed = importlib.metadata.distribution("corkserve")
        files = {
            str(path.relative_to(_PACKAGE.parent)): path.read_bytes()
            for path in sorted(_PACKAGE.rglob("*"))
            if "__pycache__" not in path.parts and path.is_file()
        }
        about = {
            name: installed.read_text(name) or ""
            for name in ("METADATA", "entry_points.txt", "licenses/LICENSE")
        }
        digest = digest_of({name: _checksum(data) for name, data in files.items()}, about)
        # pip would keep a base image's corkserve of the same version.
        self.version = f"{__version__}+h{digest[:12]}"
        self.name = f"corkserve-{self.version}-py3-none-any.whl"
        self.extras = set(re.findall(r"(?m)^Provides-Extra: (.+)", about["METADATA"]))
        about["METADATA"] = re.sub(
            r"(?m)^Version: .+", f"Version: {self.version}", about["METADATA"], count=1
        )
        about["WHEEL"] = _WHEEL
        self._info = f"corkserve-{self.version}.dist-info"
        self._files = files | {f"{self._info}/{k}": text.encode() for k, text in about.items()}

    def write(self, folder: Path) -> None:
        rows = [f"{k},sha256={_checksum(data)},{len(data)}\n" for k, data in self._files.items()]
        record = {f"{self._info}/RECORD": "".join([*rows, f"{self._info}/RECORD,,\n"]).encode()}
        with zipfile.ZipFile(folder / self.name, "w") as wheel:
            for name, data in (self._files | record).items():
                entry = zipfile.ZipInfo(name)  # It has a fixed date.
                entry.external_attr = 0o100644 << 16
                wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)


def _checksum(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
