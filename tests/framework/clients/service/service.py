"""One method for each kind of value, served by BentoML where that is installed."""

import tempfile
from collections.abc import Generator
from http import HTTPStatus
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import pydantic
from PIL import Image

try:
    import bentoml as framework
    from bentoml import exceptions, validators
except ImportError:
    import corkserve as framework
    from corkserve import exceptions, validators

Rows = Annotated[np.ndarray, validators.DType("float32"), validators.Shape((-1, 2))]


class Prompt(pydantic.BaseModel):
    text: str = pydantic.Field(description="What to say.", examples=["Hello"])
    times: int = 2


class Scores(framework.IODescriptor):
    rows: Rows
    label: str


@framework.service
class Kinds:
    """One method for each kind of value that a body can carry."""

    @framework.api(batchable=True)
    def upper(self, texts: list[str]) -> list[str]:
        """Upper-cases each text."""
        return [text.upper() for text in texts]

    @framework.api
    def say(self, prompt: Prompt, end: str = "!") -> str:
        return prompt.text * prompt.times + end

    @framework.api
    def double(self, rows: Rows) -> np.ndarray:
        return rows * 2

    @framework.api
    def score(self, rows: Rows, weights: np.ndarray, label: str = "x") -> Scores:
        return Scores(rows=rows * weights, label=f"{label} {weights.dtype}")

    @framework.api
    def total(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(total=table.a + table.b)

    @framework.api
    def join(self, files: list[Path], between: str = "") -> Path:
        joined = Path(tempfile.mkdtemp(dir=files[0].parent)) / "joined.txt"
        joined.write_text(between.join(file.read_text() for file in files))
        return joined

    @framework.api
    def shrink(self, image: Image.Image, width: int = 2) -> Image.Image:
        return image.resize((width, 1))

    @framework.api
    def shout(self, text: str, /) -> str:
        return text.upper()

    @framework.api
    def size(self, file: Path, /) -> int:
        return file.stat().st_size

    @framework.api
    def words(self, text: str) -> Generator[str, None, None]:
        yield from text.split()

    @framework.api
    def prompts(self, count: int) -> Generator[Prompt, None, None]:
        for times in range(count):
            yield Prompt(text="é", times=times)

    @framework.api
    def fail(self, status: int) -> str:
        raise exceptions.BentoMLException("on purpose", error_code=HTTPStatus(status))
