"""Results as data frames and columns."""

from collections.abc import Collection
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import pyarrow as pa

from gpukm.analysis.result import Result
from gpukm.analysis.tables.base import Dialect, Table
from gpukm.analysis.tables.cells import Numbers
from gpukm.analysis.tables.retyping import find_number_format


def label_like(result: Result, table: Any) -> None:
    """Make the result's `labels` the kind of column that can be put into `table`."""
    if nw.dependencies.is_polars_dataframe(table):
        result.label_kind = "polars"
    elif nw.dependencies.is_pyarrow_table(table):
        result.label_kind = "pyarrow"
    elif isinstance(table, pd.DataFrame | pd.Series):
        result.label_kind, result.index = "indexed pandas", table.index


def make_column(values: np.ma.MaskedArray, kind: str, index: Any = None) -> Any:
    if kind == "pyarrow":
        return pa.array(values)
    if kind == "polars":
        import polars

        return polars.Series("cluster", pa.array(values))
    cells = _for_pandas(values)
    if kind == "indexed pandas" and index is None:
        return cells  # without an index it is matched by position, and cannot be misaligned
    return pd.Series(cells, index=index, name="cluster")


def extend(
    data: Any, table: Table, added: dict[str, np.ma.MaskedArray], measurements: Collection[str]
) -> Any:
    """A copy of the user's `data` with more columns. Files and arrays become pandas tables."""
    if nw.dependencies.is_polars_dataframe(data):
        return data.with_columns(**{name: make_column(added[name], "polars") for name in added})
    if nw.dependencies.is_pyarrow_table(data):
        for name, values in added.items():
            data = data.append_column(name, pa.array(values))
        return data
    frame = (
        pd.DataFrame(data)
        if isinstance(data, pd.DataFrame | pd.Series)
        else _read_whole(table, measurements)
    )
    return frame.assign(**{name: _for_pandas(values) for name, values in added.items()})


def comparison_frame(result: Result) -> pd.DataFrame:
    return pd.DataFrame(result.lines)


def profile_frame(result: Result) -> pd.DataFrame:
    profile = result.overview.profile
    columns = {"size": profile.sizes, "share": profile.cluster_shares}
    if profile.weights is not None:
        columns["weight"] = profile.weights
    for column in result.variables:
        if column.kind == "nominal":
            for level, shares in zip(column.levels, profile.shares[column.name].T, strict=True):
                columns[f"{column.name}={level}"] = shares
        else:
            place = profile.names.index(column.name)
            columns[f"{column.name}_mean"] = profile.means[:, place]
            columns[f"{column.name}_std"] = profile.deviations[:, place]
    return pd.DataFrame(columns).rename_axis("cluster")


def _for_pandas(values: np.ma.MaskedArray) -> Any:
    if values.dtype.kind == "f":
        return values.filled(np.nan)
    return pd.arrays.IntegerArray(values.filled(0), np.ma.getmaskarray(values), copy=True)


def _read_whole(table: Table, measurements: Collection[str]) -> pd.DataFrame:
    """A text file's other columns than `measurements` become numbers only if nothing is lost."""
    batches = list(table.batches(table.names)) or [table.make_empty_batch()]
    series = {}
    for index, (name, parts) in enumerate(
        zip(table.names, zip(*batches, strict=True), strict=True)
    ):
        cells = pa.concat_arrays(list(parts))
        if table.form == "text":
            cells = _convert_text_column(cells, table.dialect, is_measurement=name in measurements)
        if index in table.cells and pa.types.is_string(cells.type):
            series[name] = pd.Series(table.cells[index])  # a sheet's cells keep their own types
        elif pa.types.is_integer(cells.type) and cells.null_count:  # float64 would round them
            values = cells.fill_null(0).to_numpy()
            mask = cells.is_null().to_numpy(zero_copy_only=False)
            series[name] = pd.Series(pd.arrays.IntegerArray(values, mask, copy=True))
        else:
            series[name] = cells.to_pandas(integer_object_nulls=True)
    return pd.DataFrame(series)


def _convert_text_column(cells: pa.Array, dialect: Dialect, *, is_measurement: bool) -> pa.Array:
    if is_measurement:
        reader = Numbers(dialect)
        values = reader.read(cells)
        if not (reader.has_leading_zeros or (np.abs(values) >= 2**53).any()):
            return pa.array(values)
    number_format = find_number_format([cells], dialect)
    return cells if number_format is None else number_format.convert(cells)
