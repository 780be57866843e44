"""DataFrames and Series. pandas parses them, so columns get the same types as in BentoML."""

from __future__ import annotations

import io
import json
from collections.abc import Sequence
from typing import Any

from corkserve.adapters.legacy.descriptors.base import (
    IODescriptor,
    Schema,
    check_shape,
    content_type_of,
    spec,
)
from corkserve.adapters.legacy.descriptors.text import read_json
from corkserve.exceptions import ConfigurationError
from corkserve.framework.codecs import media
from corkserve.framework.codecs.base import Response
from corkserve.framework.codecs.errors import shorten
from corkserve.framework.codecs.uploads import Upload

_TYPES = {
    "json": "application/json",
    "csv": "text/csv",
    "parquet": "application/vnd.apache.parquet",
}
_FORMATS = {kind.encode(): name for name, kind in _TYPES.items()} | {media.BINARY: "parquet"}
_ORIENTS = ("records", "split", "index", "columns", "values", "table")


class _Table(IODescriptor):
    """What the DataFrame and the Series descriptors share."""

    _kind: str  # The class's name in pandas.

    def __init__(
        self,
        orient: str = "records",
        dtype: Any = None,
        enforce_dtype: bool = False,
        shape: Sequence[int] | None = None,
        enforce_shape: bool = False,
    ) -> None:
        if orient not in _ORIENTS:
            raise ConfigurationError(f"orient is {orient!r}. Use one of: {', '.join(_ORIENTS)}.")
        self._orient = orient
        self._dtype = dtype
        self._enforce_dtype = enforce_dtype
        self._shape = shape
        self._enforce_shape = enforce_shape

    def _fill_from_sample(self, sample: Any) -> Any:
        import pandas

        table = getattr(pandas, self._kind)(sample)
        if self._dtype is None:
            self._dtype = dict(table.dtypes) if table.ndim == 2 else table.dtype
        self._shape = table.shape if self._shape is None else self._shape
        return json.loads(table.to_json(orient=self._orient))

    def _read(self, body: Upload) -> Any:
        try:
            table = self._parse(body)
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # pandas raises many kinds for a body that is no table.
            raise ValueError(
                f"The body is not a {self._kind}: {shorten(str(error), 300)}"
            ) from None
        return self._checked(table)

    def _parse(self, body: Upload) -> Any:
        import pandas

        from corkserve.framework.codecs.dataframes import check_records

        value = read_json(body)
        if isinstance(value, dict) and self._orient == "table":
            value = value.get("data")
        if not isinstance(value, list | dict):
            raise ValueError("expected a list or an object")
        rows = value.values() if isinstance(value, dict) else value
        check_records([row for row in rows if isinstance(row, dict)])
        options: Any = {
            "orient": self._orient,
            "typ": "frame" if self._kind == "DataFrame" else "series",
            "dtype": self._dtype if self._enforce_dtype else None,
        }
        table = pandas.read_json(_text_of(body), **options)
        if table.ndim == 1 and not self._enforce_dtype and len(table) and table.isna().all():
            return pandas.Series(float("nan"), table.index, name=table.name)  # Not NaT.
        dtypes = [table.dtype] if table.ndim == 1 else table.dtypes.tolist()
        names = {dtype.name for dtype in dtypes}
        if self._enforce_dtype and names & {"bool", "object"}:  # A cast makes null True or "None".
            uncast = pandas.read_json(_text_of(body), **options | {"dtype": False})
            return _with_nan(table, uncast.isna())
        return _with_nan(table, table.isna()) if "object" in names else table

    def _write(self, value: Any, accept: bytes) -> Response:
        import pandas

        if not isinstance(value, getattr(pandas, self._kind)):
            raise ValueError(f"expected a pandas.{self._kind}, not a {type(value).__name__}")
        return self._render(self._checked(value))

    def _render(self, table: Any) -> Response:
        return 200, media.JSON, table.to_json(orient=self._orient).encode(), ()

    def _checked(self, table: Any) -> Any:
        if self._shape is not None and self._enforce_shape:
            check_shape(type(self).__name__, self._kind, self._shape, table.shape)
        return table

    def _spec(self) -> Schema:
        return spec(
            f"Pandas{self._kind}",
            orient=self._orient,
            dtype=_name_of(self._dtype),
            shape=self._shape and list(self._shape),
            enforce_dtype=self._enforce_dtype,
            enforce_shape=self._enforce_shape,
        )


def _name_of(dtype: Any) -> Any:
    if isinstance(dtype, dict):
        return {str(column): _name_of(each) for column, each in dtype.items()}
    if dtype is None or isinstance(dtype, bool):
        return dtype
    return dtype.__name__ if isinstance(dtype, type) else str(dtype)


def _with_nan(table: Any, is_null: Any) -> Any:
    """pandas leaves a null as None in a column of objects, and scikit-learn imputes only NaN."""
    import pandas

    from corkserve.framework.codecs.columns import infer

    def fill_nulls(column: Any, nulls: Any) -> Any:
        if column.dtype.name not in ("bool", "object") or not nulls.any():
            return column
        cells = [None if null else cell for cell, null in zip(column.tolist(), nulls, strict=True)]
        return pandas.Series(infer(cells), column.index, name=column.name)

    nulls = is_null.to_numpy()
    if table.ndim == 1:
        return fill_nulls(table, nulls)
    for at in nulls.any(axis=0).nonzero()[0]:
        table.isetitem(at, fill_nulls(table.iloc[:, at], nulls[:, at]))
    return table


def _text_of(body: Upload) -> io.StringIO:
    # As a file, since pandas takes bare text for a path or a URL.
    return io.StringIO(media.decode_text(body.data, content_type_of(body)))


class PandasDataFrame(_Table):
    """JSON, CSV or Parquet, by the request's Content-Type. Results are in `default_format`."""

    _kind = "DataFrame"

    def __init__(
        self,
        orient: str = "records",
        columns: Sequence[str] | None = None,
        apply_column_names: bool = False,
        dtype: Any = None,
        enforce_dtype: bool = False,
        shape: Sequence[int] | None = None,
        enforce_shape: bool = False,
        default_format: str = "json",
    ) -> None:
        super().__init__(orient, dtype, enforce_dtype, shape, enforce_shape)
        self._format = default_format.lower()
        if self._format not in _TYPES:
            raise ConfigurationError(
                f"default_format is {default_format!r}. Use json, csv or parquet."
            )
        self.mime_type = _TYPES[self._format]
        self._columns = [] if columns is None else list(columns)
        self._apply_column_names = apply_column_names

    def _fill_from_sample(self, sample: Any) -> Any:
        import pandas

        self._columns = self._columns or list(map(str, pandas.DataFrame(sample).columns))
        return super()._fill_from_sample(sample)

    def _parse(self, body: Upload) -> Any:
        import pandas

        kind = _FORMATS.get(media.media_type(content_type_of(body)), self._format)
        if kind == "parquet" and (self._format == kind or body.data.startswith(b"PAR1")):
            return pandas.read_parquet(io.BytesIO(body.data))
        if (self._format if kind == "parquet" else kind) == "csv":
            from corkserve.adapters.legacy.descriptors.csv_tables import read_csv

            text = media.decode_text(body.data, content_type_of(body))
            return read_csv(text, self._dtype if self._enforce_dtype else None, self._columns)
        return super()._parse(body)

    def _render(self, table: Any) -> Response:
        if self._format == "csv":
            return 200, b"text/csv; charset=utf-8", table.to_csv().encode(), ()
        if self._format == "parquet":
            return 200, self.mime_type.encode(), table.to_parquet(), ()
        return super()._render(table)

    def _checked(self, table: Any) -> Any:
        if self._apply_column_names:
            if len(self._columns) != table.shape[1]:
                raise ValueError(
                    f"Expected the columns {self._columns}, but found {table.shape[1]}."
                )
            table = table.set_axis(self._columns, axis="columns")
        return super()._checked(table)

    def _schema(self) -> Schema:
        if self._orient not in ("records", "columns"):
            return {}
        named = {"columns": self._columns} if self._columns else {}
        return {"type": "dataframe", "orient": self._orient, **named}

    def _spec(self) -> Schema:
        table = super()._spec()
        table["args"]["default_format"] = self._format
        return table


class PandasSeries(_Table):
    """JSON: a list, with the default `orient`."""

    _kind = "Series"

    def _checked(self, table: Any) -> Any:
        from corkserve.framework.codecs.tensors import cast

        if self._dtype is not None and table.dtype != self._dtype:
            import numpy

            try:
                cast(table.to_numpy(), numpy.dtype(self._dtype))  # Refuses what would change.
                table = table.astype(self._dtype)
            except (ValueError, TypeError):
                if self._enforce_dtype:
                    raise ValueError(
                        f"Expected a series of {self._dtype}, not of {table.dtype}."
                    ) from None
        return super()._checked(table)

    def _schema(self) -> Schema:
        return {"type": "array", "items": {"type": "number"}} if self._orient == "records" else {}
