"""Markers for `Annotated[...]` that describe tensors, tables, files and images."""

from corkserve.framework.codecs.markers import (
    ContentType,
    DataframeSchema,
    DType,
    FileSchema,
    PILImageEncoder,
    Shape,
    TensorSchema,
)

__all__ = [
    "ContentType",
    "DType",
    "DataframeSchema",
    "FileSchema",
    "PILImageEncoder",
    "Shape",
    "TensorSchema",
]
