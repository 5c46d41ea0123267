"""pandas, Polars and Arrow tables in memory."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from gpukm.data.sources import ArraySource, Source, fill_from_columns, index_columns

# Columns that need converting are converted this many values at a time, to bound the copies.
_SLAB_VALUES = 1 << 22
_SLAB_ROWS = 1 << 12


def frame_source(frame: nw.DataFrame[Any]) -> Source:
    if frame.implementation.is_pyarrow():
        frame = frame.drop(index_columns(frame.to_native().schema), strict=False)
    matrix = _backing_matrix(frame)
    if matrix is None:
        return FrameSource(frame)
    source = ArraySource(matrix)
    source.columns = list(frame.columns)
    return source


def frame_precision(frame: nw.DataFrame[Any]) -> np.dtype:
    """float32 only if every column is; narwhals' schema would be slow for thousands of columns."""
    native = frame.to_native()
    kinds = native.schema.types if frame.implementation.is_pyarrow() else native.dtypes
    names = {str(kind).lower().removesuffix("[pyarrow]") for kind in set(kinds)}
    narrow = names <= {"float32", "float16", "float", "halffloat"}
    return np.dtype(np.float32 if narrow else np.float64)


class FrameSource(Source):
    """A table that is stored by columns, converted a block at a time."""

    def __init__(self, frame: nw.DataFrame[Any]) -> None:
        self.frame = frame
        self.n_rows, self.n_columns = frame.shape
        self.columns = list(frame.columns)
        self.dtype = frame_precision(frame)

    def blocks(self, start: int, max_rows: int) -> Iterator[np.ndarray]:
        for first in range(start, self.n_rows, max_rows):
            block = np.empty((min(max_rows, self.n_rows - first), self.n_columns), self.dtype)
            for top in range(0, len(block), self._slab_rows):
                slab = block[top : top + self._slab_rows]
                whole = len(slab) == self.n_rows
                part = self.frame if whole else self.frame[first + top : first + top + len(slab)]
                fill_from_columns(slab, numeric_columns(part))
            yield block

    @cached_property
    def _slab_rows(self) -> int:
        return max(_SLAB_ROWS, _SLAB_VALUES // self.n_columns)


def numeric_columns(frame: nw.DataFrame[Any]) -> Sequence[np.ndarray]:
    """Each column as real numbers, without a copy where it has them; missing values are NaN."""
    native = frame.to_native()
    if frame.implementation.is_pandas_like():
        if _all_numpy_numbers(native):
            return list(native.to_numpy().T)
        columns = (column.to_numpy() for _, column in native.items())
    elif frame.implementation.is_pyarrow():
        columns = (_undecimal(column, "double").to_numpy() for column in native.columns)
    else:
        columns = (_undecimal(column, float).to_numpy() for column in native.iter_columns())
    return [
        values
        if values.ndim == 1 and values.dtype.kind in "biuf"
        else _parse(frame.get_column(name), values)
        for name, values in zip(frame.columns, columns, strict=True)
    ]


def _undecimal(column: Any, float64: Any) -> Any:
    """Arrow and Polars cast decimals far faster than they make Python objects of them."""
    kind = column.type if hasattr(column, "type") else column.dtype
    return column.cast(float64) if str(kind).lower().startswith("decimal") else column


def _all_numpy_numbers(native: Any) -> bool:
    """Whether pandas can convert all columns in one call: it would box a mix with booleans."""
    kinds = {kind.kind if isinstance(kind, np.dtype) else "O" for kind in set(native.dtypes)}
    return kinds <= set("iuf") or kinds == {"b"}


def _backing_matrix(frame: nw.DataFrame[Any]) -> np.ndarray | None:
    """The one array that holds all of a pandas frame's values, if there is one."""
    native = frame.to_native()
    if not (frame.implementation.is_pandas() and _all_numpy_numbers(native)):
        return None
    head = native.iloc[:1]
    return native.to_numpy() if np.may_share_memory(head.to_numpy(), head.to_numpy()) else None


def _parse(column: nw.Series[Any], values: np.ndarray) -> np.ndarray:
    if column.dtype.is_temporal() or values.dtype.kind in "mM":
        raise ValueError(f"Column {column.name!r} holds dates or times, not numbers.")
    if values.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: column {column.name!r}.")
    if column.dtype.is_nested():
        raise ValueError(f"Column {column.name!r} holds {column.dtype}, not single numbers.")
    try:
        return np.where(column.is_null().to_numpy(), np.nan, values.astype(object)).astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Column {column.name!r} is not numeric: {error}") from error
