"""Dask arrays and data frames, as an array whose blocks hold whole rows."""

import numbers
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import dask
import dask.array as da
import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from gpukm.data.frames import frame_precision, numeric_columns
from gpukm.data.sources import Source, fill_from_columns, precision_for, require_matrix, to_host
from gpukm.data.weights import check_weights, require_one_per_row
from gpukm.data.worker import WeightedBlock

# Tuning fuses the partitions of Parquet reads, and labels would no longer match the frame's.
_KEEP_PARTITIONS = {"optimization.tune.active": False}
_LABEL_COLUMN = "__gpukm_label__"


class DaskSource(Source):
    has_lazy_output = True
    _frame: Any = None

    def __init__(self, collection: Any) -> None:
        if collection.ndim == 2 and not isinstance(collection, da.Array):
            self.columns = list(collection.columns)
            self._frame, collection = collection, _map_frame(collection, _matrix)
        elif not isinstance(collection, da.Array):
            raise ValueError("Expected a 2D table, but X is a Dask Series. Pass X.to_frame().")
        require_matrix(collection.shape, collection.dtype, "the Dask collection")
        if sparse.issparse(collection._meta) or hasattr(collection._meta, "todense"):
            raise TypeError("Sparse input is not supported. Pass a Dask array of dense blocks.")
        if np.isnan(collection.shape[1]):
            collection = with_known_chunks(collection)
        self.array = collection.rechunk({1: -1}) if collection.numblocks[1] > 1 else collection
        self.n_columns = self.array.shape[1]
        self.dtype = precision_for(self.array.dtype.type.__name__)

    @cached_property
    def lengths(self) -> tuple[int, ...]:
        """Rows in each block. If Dask does not know them, finding out takes a pass."""
        return with_known_chunks(self.array).chunks[0]

    @cached_property
    def n_rows(self) -> int:  # type: ignore[override]
        if not any(self.lengths):
            raise ValueError("Found a Dask collection with 0 rows, while 1 is required.")
        return sum(self.lengths)

    def blocks(self, start: int, max_rows: int) -> Iterator[Any]:
        array = self._set_lengths(self.array)
        for first in range(start, self.n_rows, max_rows):
            yield to_host(array[first : first + max_rows].compute())

    def attach_weights(self, sample_weight: Any) -> Any:
        """Return an array whose blocks are `WeightedBlock`s, or the rows if there are no weights.

        One task yields a block with its weights, because a shuffle or a merge may order the rows
        of a partition differently each time that it is computed.
        """
        if sample_weight is None:
            return self.array
        weights = self._as_weight_array(sample_weight)
        is_series = dask.is_dask_collection(sample_weight) and hasattr(sample_weight, "divisions")
        if is_series and self._frame is not None and weights.chunks == (self.lengths,):
            # Apart, Dask would give each its own copy of the shuffle.
            return self._set_lengths(_map_frame(self._frame, _weighted_matrix, sample_weight))
        rows = self._set_lengths(self.array)
        weights = weights.rechunk((self.lengths,))
        return da.blockwise(WeightedBlock, "ij", rows, "ij", weights, "i", meta=rows._meta)

    def _as_weight_array(self, sample_weight: Any) -> Any:
        chunks = (self.lengths,)
        if isinstance(sample_weight, numbers.Real):
            return da.full(self.n_rows, float(sample_weight), chunks=chunks)
        if not dask.is_dask_collection(sample_weight):
            return da.from_array(check_weights(sample_weight, self.n_rows), chunks, name=False)
        if not isinstance(sample_weight, da.Array):
            with dask.config.set(_KEEP_PARTITIONS):
                sample_weight = sample_weight.astype("float64").to_dask_array()
        weights = with_known_chunks(sample_weight)
        require_one_per_row(weights.shape, self.n_rows)
        return weights

    def _set_lengths(self, array: Any) -> Any:
        chunks = self.lengths, (self.n_columns,)
        return da.Array(array.dask, array.name, chunks, meta=array._meta)


def pair_labels(frame: Any, labels: Any, *, keeps_order: bool) -> tuple[Any, Any]:
    """Return a Dask frame and series whose rows correspond in every computation.

    A shuffle may order the rows of a partition differently each time. So the pair is persisted if
    `keeps_order`; otherwise each partition is sorted by label, which needs no more memory.
    """
    with dask.config.set(_KEEP_PARTITIONS):
        lengths = dask.compute(frame.map_partitions(len), labels.map_partitions(len))
        if not np.array_equal(*lengths):
            return frame, labels
        paired = frame.map_partitions(_attach_labels, labels, keeps_order)
        paired = paired.persist() if keeps_order else paired
        return paired.drop(columns=_LABEL_COLUMN), paired[_LABEL_COLUMN]


def _attach_labels(partition: Any, labels: Any, keeps_order: bool) -> Any:
    paired = partition.assign(**{_LABEL_COLUMN: labels.set_axis(partition.index)})
    return paired if keeps_order else paired.sort_values(_LABEL_COLUMN)


def with_known_chunks(array: Any) -> Any:
    """Dask's own method changes the user's array in place."""
    return array.copy().compute_chunk_sizes() if np.isnan(array.size) else array


def _map_frame(frame: Any, convert: Callable[..., Any], *series: Any) -> Any:
    """Return the array whose blocks are `convert(partition, *series partitions, names, dtype)`."""
    empty = nw.from_native(frame._meta, eager_only=True)
    numeric_columns(empty)  # refuses dates and nested columns before any work starts
    dtype = frame_precision(empty)
    meta = np.empty((0, empty.shape[1]), dtype)
    with dask.config.set(_KEEP_PARTITIONS):
        return frame.map_partitions(
            convert, *series, empty.columns, dtype, meta=meta, enforce_metadata=False
        )


def _weighted_matrix(
    partition: Any, weights: Any, names: list[Any], dtype: np.dtype
) -> WeightedBlock:
    return WeightedBlock(_matrix(partition, names, dtype), weights.astype("float64").to_numpy())


def _matrix(partition: Any, names: list[Any], dtype: np.dtype) -> np.ndarray:
    frame = nw.from_native(partition, eager_only=True)
    if frame.columns != names:
        raise ValueError(f"A partition of X has the columns {frame.columns}, not {names}.")
    block = np.empty(frame.shape, dtype)
    fill_from_columns(block, numeric_columns(frame))
    return block
