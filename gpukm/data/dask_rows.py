"""Rows in the blocks of a Dask array, on whichever scheduler the user has set up.

A pass is one task per block that depends only on the block, its station and the step. So the graph
does not grow with iterations, and after a lost worker Dask recomputes that worker's blocks alone.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any
from uuid import uuid4

import cloudpickle
import dask
import dask.array as da
import numpy as np
from dask.base import get_scheduler
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph

from gpukm.data import worker
from gpukm.data.dask_source import DaskSource
from gpukm.data.local import default_limit
from gpukm.data.weights import require_total
from gpukm.protocols import Array, Backend, Chunk, Merge, Step, add_records

_FAN_IN = 16  # records merged by one task, so that the driver receives at most this many


class DaskRows:
    is_streamed = False
    has_unequal_weights = False

    def __init__(
        self,
        source: DaskSource,
        host_backend: Backend,
        choose_worker_backend: Callable[..., Backend],
        memory_limit: int | None = None,
        sample_weight: Any = None,
        *,
        unit_rows: bool = False,
        revisited: bool = True,
    ) -> None:
        self._get = get_scheduler(collections=[source.array])
        self._on_cluster = hasattr(getattr(self._get, "__self__", None), "scheduler_info")
        self.source = source
        self.n_rows, self.n_columns, self.dtype = source.n_rows, source.n_columns, source.dtype
        self.backend = host_backend
        self.memory_limit = memory_limit or default_limit(self.backend)
        self._job = worker.Job(
            choose_worker_backend,
            memory_limit,
            self.dtype,
            self.n_columns,
            source.columns,
            unit_rows,
        )
        self._starts = [0, *accumulate(source.lengths)]
        self._filled = [index for index, length in enumerate(source.lengths) if length]
        self._array = source.attach_weights(sample_weight)
        self._is_weighted = sample_weight is not None
        self._graph: dict[Any, Any] = {}
        self._futures: list[Any] = []
        self.n_weighted, self.total_weight = self.n_rows, float(self.n_rows)
        try:
            self._settle(revisited)
            if revisited or self._is_weighted:
                self._survey()
        except BaseException:
            self.close()
            raise

    def resident(self) -> Chunk | None:
        return None

    def reduce[Record](self, step: Step[Record], merge: Merge[Record] = add_records) -> Record:
        run = partial(worker.reduce_block, self._pack((step, merge)))
        tasks = _keyed("pass", [(run, *self._inputs[index]) for index in self._filled])
        keys = list(tasks)
        combine = partial(worker.merge_records, self._pack((merge, self.backend)))
        while len(keys) > _FAN_IN:
            groups = [keys[first : first + _FAN_IN] for first in range(0, len(keys), _FAN_IN)]
            level = _keyed("merge", [(combine, *group) for group in groups])
            tasks |= level
            keys = list(level)
        return worker.merge_records((merge, self.backend), *self._compute(tasks, keys))

    def map(self, step: Step[Array]) -> Any:
        return self._lazy(step, step(self.backend, self._probe()), on_host=False)

    def map_reduce[Record](self, step: Step[tuple[Array, Record]]) -> tuple[Any, Record]:
        example, record = step(self.backend, self._probe())
        if record is not None:
            record = self.reduce(lambda backend, chunk: step(backend, chunk)[1])
        return self._lazy(step, example, on_host=True), record

    def take(self, rows: np.ndarray) -> Chunk:
        order = np.argsort(rows)
        ascending = rows[order]
        edges = ascending.searchsorted(self._starts)
        spans = {i: slice(edges[i], edges[i + 1]) for i in self._filled if edges[i] < edges[i + 1]}
        tasks = [
            (partial(worker.take_rows, ascending[span] - self._starts[i]), *self._inputs[i])
            for i, span in spans.items()
        ]
        taken, weights = np.empty((len(rows), self.n_columns), self.dtype), np.empty(len(rows))
        for span, part in zip(spans.values(), self._compute(_keyed("take", tasks)), strict=True):
            taken[order[span]] = part[0]
            weights[order[span]] = 1 if part[1] is None else part[1]
        chunk = self.backend.load(taken, self.dtype, check=False)
        chunk.weights = weights if self._is_weighted else None
        return chunk

    def close(self) -> None:
        """A traceback may still refer to futures and stations, so they are released outright."""
        for task in self._graph.values():
            if isinstance(task, worker.Station):
                task.release()
        for future in self._futures:
            future.release()
        self._graph, self._futures = {}, []

    def _keep_blocks(self, revisited: bool) -> tuple[list[Any], int]:
        """The keys of all blocks, and how many of the first ones stay in memory."""
        persisted = revisited and self._on_cluster
        array = self._array.persist() if persisted else dask.optimize(self._array)[0]
        self._graph = dict(array.__dask_graph__())
        keys = list(flatten(array.__dask_keys__()))
        if persisted:
            self._futures += self._graph.values()
            return keys, len(keys)
        # Only a cluster spills to disk. Elsewhere, what does not fit is computed again each pass.
        n_rows = self.memory_limit // 2 // (self.n_columns * array.dtype.itemsize)
        n_kept = int(np.searchsorted(self._starts, n_rows, "right")) - 1 if revisited else 0
        kept = _keyed("block", self._get(self._graph, keys[:n_kept]) if n_kept else [])
        self._graph = kept if n_kept == len(keys) else self._graph | kept
        return [*kept, *keys[n_kept:]], n_kept

    def _settle(self, revisited: bool) -> None:
        """Keep the blocks that will be used again, and set a station beside each."""
        blocks, n_kept = self._keep_blocks(revisited)
        tasks = [self._station(i, beside=blocks[i] if i < n_kept else None) for i in self._filled]
        stations = _keyed("station", tasks)
        self._inputs = {i: (key, blocks[i]) for i, key in zip(self._filled, stations, strict=True)}
        if not revisited:
            self._graph |= stations
        elif self._on_cluster:
            futures = self._get(self._graph | stations, list(stations), sync=False)
            self._futures += futures
            self._graph |= zip(stations, futures, strict=True)
        else:
            self._graph |= zip(stations, self._compute(stations, list(stations)), strict=True)

    def _station(self, index: int, beside: Any = None) -> tuple[Any, ...]:
        """The task that makes a block's station. Only one made `beside` its block keeps rows."""
        place = self._starts[index], self.source.lengths[index]
        make = partial(worker.Station, self._job, *place, beside is not None)
        return make, beside

    def _survey(self) -> None:
        tasks = _keyed("survey", [(worker.survey, *self._inputs[i]) for i in self._filled])
        counts, totals, extremes, names = zip(*self._compute(tasks), strict=True)
        self.n_weighted, self.total_weight = sum(counts), sum(totals)
        self.has_unequal_weights = bool(np.ptp(extremes))
        require_total(self.total_weight)
        # Estimators report this name, and the workers do the work.
        self.backend = copy.copy(self.backend)
        self.backend.name = "+".join(sorted(set(names)))

    def _compute(self, tasks: dict[Any, Any], keys: list[Any] | None = None) -> Sequence[Any]:
        return self._get(self._graph | tasks, list(tasks) if keys is None else keys)

    def _pack(self, functions: Any) -> Any:
        """Pickled once here, a step is mere bytes to the scheduler."""
        return cloudpickle.dumps(functions) if self._on_cluster else functions

    def _probe(self) -> Chunk:
        """One made-up row, to learn the type and shape of a step's output."""
        return self.backend.load(np.ones((1, self.n_columns)), self.dtype, check=False)

    def _lazy(self, step: Any, example: np.ndarray, *, on_host: bool) -> Any:
        """Built on the user's own graph, with a snapshot of the step, so it outlives the fit."""
        array, widths = self.source.array, example.shape[1:]
        empty = np.empty((0, *widths), example.dtype)
        if not on_host and not isinstance(array._meta, np.ndarray):
            empty = np.empty_like(array._meta, example.dtype, shape=empty.shape)
        run = partial(worker.map_block, cloudpickle.dumps(step), on_host)
        name = f"gpukm-output-{uuid4().hex}"
        layer = {
            (name, index, *[0] * len(widths)): (
                (run, self._station(index), (array.name, index, 0)) if length else empty
            )
            for index, length in enumerate(self.source.lengths)
        }
        graph = HighLevelGraph.from_collections(name, layer, dependencies=[array])
        chunks = (self.source.lengths, *((width,) for width in widths))
        return da.Array(graph, name, chunks, meta=empty)


def _keyed(kind: str, tasks: Sequence[Any]) -> dict[Any, Any]:
    """Dask learns how long tasks take by the words that start their keys."""
    name = f"gpukm-{kind}-{uuid4().hex}"
    return {(name, index): task for index, task in enumerate(tasks)}
