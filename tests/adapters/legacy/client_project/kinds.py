"""An API for each descriptor. BentoML serves this text too, with its own name in the imports."""

import numpy as np
import pydantic

from corkserve.exceptions import NotFound
from corkserve.io import (
    JSON,
    File,
    Image,
    Multipart,
    NumpyNdarray,
    PandasDataFrame,
    PandasSeries,
    Text,
)
from corkserve.legacy import Service

svc = Service("kinds")


class Flower(pydantic.BaseModel):
    petals: int


@svc.api(NumpyNdarray(dtype="float32", shape=(-1, 2)), NumpyNdarray(dtype="float32"), route="v1/x2")
def double(rows):
    return rows * 2


@svc.api(JSON(pydantic_model=Flower), JSON())
def flower(flower):
    if not flower.petals:
        raise NotFound("no such flower")
    return flower


@svc.api(Text(), Text())
def shout(text):
    """Says it louder."""
    return text.upper()


@svc.api(PandasDataFrame(orient="split", dtype={"a": "int64"}), PandasDataFrame(orient="columns"))
def table(frame):
    return frame.assign(b=frame["a"] + 1)


@svc.api(PandasSeries(dtype="int64"), PandasSeries(dtype="int64"))
def series(values):
    return values * 2


@svc.api(Image(mime_type="image/png"), Image(mime_type="image/png"))
def invert(image):
    return 255 - np.asarray(image)


@svc.api(File(), File(mime_type="application/pdf"))
def reverse(file):
    return file.read()[::-1]


@svc.api(Multipart(rows=NumpyNdarray(), note=JSON()), Multipart(total=JSON(), rows=NumpyNdarray()))
def form(rows, note):
    return {"total": [note, int(rows.sum())], "rows": rows.T}
