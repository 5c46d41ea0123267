"""The tasks that run beside the blocks of a Dask collection. Nothing here needs Dask itself."""

import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from gpukm.data.local import LocalRows, default_limit
from gpukm.data.sources import ArraySource, is_on_gpu
from gpukm.data.weights import usable_weights
from gpukm.protocols import Backend

_CACHE_PER_ROW = 256  # bytes
_KEPT_SHARE = 0.75  # of the limit; the rest is for the chunks that tasks are streaming
_SHARE_OF_WORKER = 0.4  # Dask starts spilling at 0.6 of a worker's memory, and pauses at 0.8


class Job(NamedTuple):
    """What all blocks of one input share."""

    choose_backend: Callable[..., Backend]  # takes `on_gpu`
    memory_limit: int | None  # for each process
    dtype: np.dtype
    n_columns: int
    columns: list[Any] | None
    unit_rows: bool


@dataclass(frozen=True)
class WeightedBlock:
    values: Any
    weights: Any

    def __sizeof__(self) -> int:
        """Dask asks for it to decide what to spill."""
        return self.values.nbytes + self.weights.nbytes


class Station:
    """What stays beside one block between passes: its loaded rows and caches.

    A station is the result of a task, so Dask frees it with the fit and rebuilds it after a lost
    worker. A copy that is moved or spilled starts with nothing loaded.
    """

    def __init__(self, job: Job, first_row: int, n_rows: int, keep: bool, *_: Any) -> None:
        """Further arguments only draw the task to the worker that holds them."""
        self.job, self.first_row, self.n_rows, self.keep = job, first_row, n_rows, keep
        self._rows: LocalRows | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Station, (self.job, self.first_row, self.n_rows, self.keep)

    @contextmanager
    def rows(self, block: Any) -> Iterator[LocalRows]:
        rows = self._rows or self._open(block)
        try:
            yield rows
        except BaseException:  # the traceback outlives the task, and would hold the rows
            rows.close()
            self.release()
            raise

    def release(self) -> None:
        """Drop the kept rows, and return their memory to the process's budget."""
        rows, self._rows = self._rows, None
        if rows is not None:
            rows.close()
            with _kept_lock:
                _kept.discard(rows)

    def _open(self, block: Any) -> LocalRows:
        shape, weights = (self.n_rows, self.job.n_columns), None
        if isinstance(block, WeightedBlock):
            block, weights = block.values, usable_weights(block.weights, self.first_row)
        source = block_source(block, shape, self.job.dtype, self.job.columns, self.first_row)
        backend = self.job.choose_backend(on_gpu=source.gpu_array is not None)
        n_threads, worker_bytes = _worker_size()
        limit = self.job.memory_limit or default_limit(backend)
        if self.job.memory_limit is None and worker_bytes and backend.name != "cuda":
            limit = min(limit, int(_SHARE_OF_WORKER * worker_bytes))
        open_rows = partial(
            LocalRows, source, backend, weights=weights, unit_rows=self.job.unit_rows
        )
        if self.keep:
            rows = open_rows(limit, max_cache_per_row=_CACHE_PER_ROW)
            if rows.fits and _reserve(rows, _KEPT_SHARE * limit):
                self._rows = rows
                return rows
        return open_rows(max(1, int((1 - _KEPT_SHARE) * limit / n_threads)), revisited=False)


def block_source(
    block: Any, shape: tuple[int, int], dtype: np.dtype, columns: list[Any] | None, first_row: int
) -> ArraySource:
    """Computed rows of a collection, which must have the `shape` that it declared."""
    if block.shape != shape:
        raise ValueError(
            f"The block of X at row {first_row} has shape {block.shape}, not {shape}. Either its "
            "declared chunks are wrong, or it differs each time that it is computed: call "
            "X.persist() first."
        )
    on_gpu = is_on_gpu(block)
    if np.ma.is_masked(block):
        block = block.astype(dtype).filled(np.nan)
    source = ArraySource(block if on_gpu else np.asarray(block), on_gpu=on_gpu)
    source.dtype, source.columns, source.first_row = dtype, columns, first_row
    return source


_kept: "weakref.WeakSet[LocalRows]" = weakref.WeakSet()
_kept_lock = threading.RLock()


def kept_bytes() -> int:
    """The memory that this process has set aside for the blocks of running fits."""
    with _kept_lock:
        return sum(rows.resident_bytes for rows in _kept)


def _reserve(rows: LocalRows, cap: float) -> bool:
    with _kept_lock:
        if rows.resident_bytes + kept_bytes() > cap:
            return False
        _kept.add(rows)
        return True


def _worker_size() -> tuple[int, int | None]:
    """How many tasks this process runs at once, and the memory that Dask allows it."""
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            worker = distributed.get_worker()
            return worker.state.nthreads, worker.memory_manager.memory_limit
    return os.cpu_count() or 1, None


def survey(station: Station, block: Any) -> tuple[int, float, tuple[float, float], str]:
    with station.rows(block) as rows:
        weights = np.ones(1) if rows.weights is None else rows.weights
        extremes = float(weights.min()), float(weights.max())
        return rows.n_weighted, rows.total_weight, extremes, rows.backend.name


def reduce_block(packed: Any, station: Station, block: Any) -> Any:
    with station.rows(block) as rows:
        return _download(rows.backend, rows.reduce(*_unpack(packed)))


def merge_records(packed: Any, *records: Any) -> Any:
    merge, backend = _unpack(packed)
    return reduce(partial(merge, backend), records)


def map_block(packed: bytes, on_host: bool, station: Station, block: Any) -> Any:
    step = _unpack(packed)
    with station.rows(block) as rows:
        return rows.map_reduce(step)[0] if on_host else rows.map(step)


def take_rows(indices: np.ndarray, station: Station, block: Any) -> tuple[np.ndarray, Any]:
    with station.rows(block) as rows:
        chunk = rows.take(indices)
        return rows.backend.download_rows(chunk), _download(rows.backend, chunk.weights)


def _unpack(packed: Any) -> Any:
    return pickle.loads(packed) if isinstance(packed, bytes) else packed


def _download(backend: Backend, record: Any) -> Any:
    if isinstance(record, tuple | list):
        parts = [_download(backend, part) for part in record]
        return record._make(parts) if hasattr(record, "_make") else type(record)(parts)
    is_array = hasattr(record, "shape") and not isinstance(record, np.generic)
    return backend.download(record) if is_array else record
