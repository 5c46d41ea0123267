"""A Dask collection so small that a pass costs less than scheduling it."""

from typing import Any

import dask
import dask.array as da
import numpy as np

from gpukm.data.dask_source import DaskSource
from gpukm.data.local import LocalRows
from gpukm.data.weights import check_weights
from gpukm.data.worker import block_source
from gpukm.protocols import Array, Backend, Step

_MOST_BYTES = 16 << 20
_MOST_WORK = 1 << 26  # of one pass; some milliseconds


def is_worth_gathering(source: DaskSource, work: float, memory_limit: int) -> bool:
    size = source.n_rows * source.n_columns * source.dtype.itemsize
    on_host = isinstance(source.array._meta, np.ndarray)
    return on_host and work <= _MOST_WORK and size <= min(_MOST_BYTES, memory_limit // 4)


class GatheredRows(LocalRows):
    """Computed once into this process. Per-row output is still a Dask array, in the same blocks."""

    def __init__(
        self,
        source: DaskSource,
        backend: Backend,
        memory_limit: int,
        sample_weight: Any,
        *,
        unit_rows: bool,
    ) -> None:
        shape = source.n_rows, source.n_columns
        array = source.attach_weights(sample_weight)
        if sample_weight is None:
            values, weights = array.compute(), None
        else:
            blocks = dask.compute(*array.to_delayed().ravel())
            values = np.ma.concatenate([block.values for block in blocks])
            weights = np.ma.concatenate([block.weights for block in blocks])
        gathered = block_source(values, shape, source.dtype, source.columns, 0)
        checked_weights = check_weights(weights, source.n_rows)
        super().__init__(gathered, backend, memory_limit, checked_weights, unit_rows=unit_rows)
        self._lengths = source.lengths

    def map_reduce[Record](self, step: Step[tuple[Array, Record]]) -> tuple[Any, Record]:
        output, record = super().map_reduce(step)
        return da.from_array(output, (self._lengths, *output.shape[1:]), name=False), record
