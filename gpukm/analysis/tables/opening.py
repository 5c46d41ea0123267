"""From what the user passed to a `Table`."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import pyarrow as pa

from gpukm.analysis.tables.base import (
    BATCH_ROWS,
    Batch,
    Dialect,
    Table,
    batches_of,
    from_objects,
    numbered,
)
from gpukm.analysis.tables.binary import NpyRows, open_parquet_table
from gpukm.analysis.tables.delimited import open_delimited
from gpukm.analysis.tables.workbook import open_workbook
from gpukm.data.sources import index_columns, to_host

_BATCH_CELLS = 1 << 22
_OTHER_FORMATS = {  # would otherwise be taken for text in a wrong encoding
    *(".xls", ".xlsb", ".ods", ".json", ".jsonl", ".feather", ".arrow", ".zip", ".xz", ".npz"),
    *(".pkl", ".h5", ".jmp", ".sav", ".dta", ".sas7bdat", ".rds"),
}


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def with_index_as_columns(data: Any) -> Any:
    """A pandas index that is more than row numbers is data too."""
    if not isinstance(data, pd.DataFrame | pd.Series):
        return data
    frame = pd.DataFrame(data)
    levels = [
        level
        for level, name in enumerate(frame.index.names)
        if (
            frame.index.get_level_values(level).dtype.kind not in "iu"
            if name is None
            else name not in frame
        )
    ]
    return frame.reset_index(levels) if levels else frame


def open_table(data: Any, dialect: Dialect, verbose: bool = False) -> Table:
    table = _open(data, dialect)
    if not table.has_layout and (dialect.skip_lines or dialect.skip_rows or dialect.sheet):
        raise ValueError(
            f"`skip_lines`, `skip_rows` and `sheet` do not apply to {table.title}, which is "
            "neither a text file nor a workbook."
        )
    table.verbose = verbose
    return table


def _open(data: Any, dialect: Dialect) -> Table:
    if is_path(data):
        return _open_file(Path(data).expanduser(), dialect)
    if isinstance(data, pd.DataFrame | pd.Series):
        return _open_pandas(pd.DataFrame(data), dialect)
    if nw.dependencies.is_polars_lazyframe(data) or nw.dependencies.is_dask_dataframe(data):
        raise TypeError("Collect a LazyFrame or Dask frame first, or pass the path of its file.")
    if hasattr(data, "__arrow_c_stream__") and not nw.dependencies.is_into_series(data):
        arrow = pa.table(_cast_wide_integers(data))
        names, index = arrow.column_names, index_columns(arrow.schema)
        return Table(
            names,
            lambda positions: batches_of(arrow.select(positions).columns),
            dialect,
            index=index,
            metadata=arrow.schema.metadata,
        )
    as_array = np.asanyarray if np.ma.isMaskedArray(data) else np.asarray
    if (array := as_array(to_host(data))).ndim == 0:
        raise TypeError(f"Expected a data frame, a path or a dense array. Got {type(data)}.")
    return _open_array(array, dialect)


def _cast_wide_integers(data: Any) -> Any:
    """Arrow has no type for Polars' 128-bit integers, but its decimals hold 38 digits."""
    if not nw.dependencies.is_polars_dataframe(data):
        return data
    import polars as pl

    return data.cast({pl.Int128: pl.Decimal(38, 0), pl.UInt128: pl.Decimal(38, 0)})


def _open_file(path: Path, dialect: Dialect) -> Table:
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}.")
    suffix = path.suffix.lower()
    if path.is_dir() or suffix in (".parquet", ".pq"):
        return open_parquet_table(path, dialect)
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file. It is read more than once: save it first.")
    if suffix in _OTHER_FORMATS:
        raise ValueError(f"{suffix} files are not read. Save {path.name} as CSV, Parquet or .xlsx.")
    if suffix in (".xlsx", ".xlsm"):
        return open_workbook(path, dialect)
    if suffix == ".npy":
        return _open_array(NpyRows(path), dialect, title=path.name, form="binary", files=[path])
    return open_delimited(path, dialect)


def _open_pandas(frame: Any, dialect: Dialect) -> Table:
    def read(positions: list[int]) -> Iterator[Batch]:
        return batches_of([_from_pandas(frame.iloc[:, position]) for position in positions])

    headers, dtypes = [str(name) for name in frame.columns], frame.dtypes.tolist()
    objects = {
        position: frame.iloc[:, position].to_numpy()
        for position, dtype in enumerate(dtypes)
        if dtype == np.dtype(object)
    }
    # Without this metadata, pandas reads a Parquet column of integers and nulls as floats.
    nullable_integers = {
        header.strip(): pd.array([], dtype)
        for header, dtype in zip(headers, dtypes, strict=True)
        if isinstance(dtype, pd.api.extensions.ExtensionDtype) and dtype.kind in "iu"
    }
    metadata = None
    if nullable_integers:
        schema = pa.Schema.from_pandas(pd.DataFrame(nullable_integers), preserve_index=False)
        metadata = schema.metadata
    return Table(headers, read, dialect, cells=objects, metadata=metadata, row_names=frame.index)


def _from_pandas(series: Any) -> pa.Array:
    is_category = series.dtype == "category"
    dtype = series.cat.categories.dtype if is_category else series.dtype
    if dtype.kind == "c" or (is_category and isinstance(dtype, pd.IntervalDtype | pd.PeriodDtype)):
        # Arrow cannot write these.
        series = series.astype(str).where(series.notna()).astype("category")
    if series.dtype != object or pd.api.types.infer_dtype(series) in ("string", "floating"):
        with suppress(pa.ArrowException, TypeError, OverflowError):
            return pa.array(series, from_pandas=True)
    return from_objects(series.astype(object).where(series.notna(), None).tolist())


def _open_array(array: np.ndarray | NpyRows, dialect: Dialect, **origin: Any) -> Table:
    if array.dtype.names and len(array.shape) == 1:
        names = list(array.dtype.names)
    elif len(array.shape) in (1, 2) and array.dtype.kind in "biufOU":
        names = numbered(array.shape[1] if len(array.shape) == 2 else 1)
    else:
        raise ValueError(
            "Expected a data frame, a path or a real 2D array. "
            f"Got {array.dtype} of shape {array.shape}."
        )
    step = max(1, min(BATCH_ROWS, _BATCH_CELLS // max(len(names), 1)))

    def read(positions: list[int]) -> Iterator[Batch]:
        for start in range(0, array.shape[0], step):
            block = array[start : start + step]
            if array.dtype.names:
                yield [_from_numpy(block[names[position]]) for position in positions]
            else:
                columns = block.T if block.ndim == 2 else [block]
                yield [_from_numpy(columns[position]) for position in positions]

    return Table(names, read, dialect, is_named=bool(array.dtype.names), **origin)


def _from_numpy(cells: np.ndarray) -> pa.Array:
    if cells.dtype == object:
        return from_objects(cells.tolist())
    native = np.float64 if cells.dtype == np.longdouble else cells.dtype.newbyteorder("=")
    return pa.array(cells.astype(native), from_pandas=True)
