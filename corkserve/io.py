"""Descriptors of the input and output of a legacy `@svc.api` function."""

from corkserve.adapters.legacy.descriptors.arrays import NumpyNdarray
from corkserve.adapters.legacy.descriptors.base import IODescriptor
from corkserve.adapters.legacy.descriptors.files import File, Image, Multipart
from corkserve.adapters.legacy.descriptors.frames import PandasDataFrame, PandasSeries
from corkserve.adapters.legacy.descriptors.text import JSON, SSE, Text

__all__ = [
    "JSON",
    "SSE",
    "File",
    "IODescriptor",
    "Image",
    "Multipart",
    "NumpyNdarray",
    "PandasDataFrame",
    "PandasSeries",
    "Text",
]
