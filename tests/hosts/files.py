"""Services that pass files to each other."""

import tempfile
from collections.abc import Generator
from pathlib import Path

import corkserve


def upper_copy(file):
    copy = Path(tempfile.mkdtemp()) / file.name
    copy.write_text(file.read_text().upper())
    return copy


@corkserve.service
class Model:
    @corkserve.api(batchable=True, max_batch_size=2)
    def shout(self, files: list[Path]) -> list[Path]:
        return [upper_copy(file) for file in files]

    @corkserve.api
    def stream(self, file: Path) -> Generator[Path, None, None]:
        yield upper_copy(file)

    @corkserve.api
    def fleeting(self, folder: Path, ctx: corkserve.Context) -> dict[str, Path]:
        file = Path(ctx.temp_dir) / "name.txt"
        file.write_text(str(folder))
        return {"file": file}


@corkserve.service
class Front:
    model = corkserve.depends(Model)

    @corkserve.api
    def run(self, files: list[Path]) -> list[str]:
        answers = [
            *self.model.shout(files),
            *self.model.stream(files[0]),
            self.model.fleeting(Path("/usr"))["file"],
        ]
        return [f"{file.name} {file.read_text()}" for file in answers]
