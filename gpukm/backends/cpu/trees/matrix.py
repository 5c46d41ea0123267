"""A stored matrix that is only ever read and written along its rows.

Updating a column would miss the cache once per row. Instead merges go into a log, and a row replays
those that it has not seen when it is next needed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpukm.backends.cpu import pool
from gpukm.backends.cpu.jit import inline, kernel
from gpukm.backends.cpu.simd import bits, lane_min, load, load_first, lowest_bit, store_first
from gpukm.protocols.trees import Clusters, Neighbors

_LANES = 32
_COSTS_PER_TASK = 1 << 19
_COMPACT_BELOW = 0.5


class _Matrix(NamedTuple):
    costs: np.ndarray  # a row's first columns are in use, and the dead among them are inf
    rows: np.ndarray  # by slot
    slots: np.ndarray  # of the columns in use
    columns: np.ndarray  # by slot
    pairs: np.ndarray  # the log: (merges, 2) kept and absorbed columns
    sizes: np.ndarray  # (merges, 2) their sizes before
    seen: np.ndarray  # by slot, how much of the log its row has replayed
    average: bool


@inline
def _combine(average: bool, left: Any, right: Any, first: float, second: float) -> Any:
    return (first * left + second * right) / (first + second) if average else max(left, right)


@kernel
def _catch_up(matrix: _Matrix, slot: int, n_merges: int) -> None:
    row = matrix.costs[matrix.rows[slot]]
    for merge in range(np.uintp(matrix.seen[slot]), np.uintp(n_merges)):
        kept, absorbed = matrix.pairs[merge, 0], matrix.pairs[merge, 1]
        first, second = matrix.sizes[merge, 0], matrix.sizes[merge, 1]
        row[kept] = _combine(matrix.average, row[kept], row[absorbed], first, second)
        row[absorbed] = np.inf
    row[matrix.columns[slot]] = np.inf
    matrix.seen[slot] = n_merges


@kernel
def _nearest(matrix: _Matrix, slot: int, n_merges: int) -> tuple[int, float]:
    _catch_up(matrix, slot, n_merges)
    row, width = matrix.costs[matrix.rows[slot]], len(matrix.slots)
    neighbor, least = -1, np.finfo(np.float64).max
    for start in range(0, width, _LANES):
        if start + _LANES > width:
            close = (1 << (width - start)) - 1
        else:
            costs = load(row, start, _LANES)
            close = bits(costs == lane_min(costs)) if bits(costs <= least) else 0
        while close:
            column = start + lowest_bit(close)
            close &= close - 1
            other, cost = matrix.slots[column], row[column]
            if cost < least or (cost == least and other ^ slot < neighbor ^ slot):
                neighbor, least = other, cost
    return neighbor, least


@kernel
def _search(
    matrix: _Matrix, queries: np.ndarray, n_merges: int, slots: np.ndarray, costs: np.ndarray
) -> None:
    for query in queries:
        slots[query], costs[query] = _nearest(matrix, query, n_merges)


@kernel
def _merge_rows(
    matrix: _Matrix, start: int, stop: int, n_merges: int, slots: np.ndarray, costs: np.ndarray
) -> None:
    """Carry out these merges of the log, and search each new row while it is in the cache."""
    width = len(matrix.slots)
    for merge in range(start, stop):
        kept, absorbed = matrix.slots[matrix.pairs[merge, 0]], matrix.slots[matrix.pairs[merge, 1]]
        common = max(matrix.seen[kept], matrix.seen[absorbed])
        _catch_up(matrix, kept, common)
        _catch_up(matrix, absorbed, common)
        row, other = matrix.costs[matrix.rows[kept]], matrix.costs[matrix.rows[absorbed]]
        first, second = matrix.sizes[merge, 0], matrix.sizes[merge, 1]
        for at in range(0, width, 8):
            left, right = load_first(row, at, width - at, 8), load_first(other, at, width - at, 8)
            store_first(row, at, width - at, _combine(matrix.average, left, right, first, second))
        slots[kept], costs[kept] = _nearest(matrix, kept, n_merges)


@kernel
def _compact(matrix: _Matrix, slots: np.ndarray, n_merges: int, columns: np.ndarray) -> None:
    for slot in slots:
        _catch_up(matrix, slot, n_merges)
        row = matrix.costs[matrix.rows[slot]]
        for at in range(len(columns)):
            row[at] = row[columns[at]]


class MatrixClusters(Clusters):
    def __init__(self, distances: np.ndarray, sizes: np.ndarray, method: str) -> None:
        """The matrix covers the slots whose size is not 0."""
        n, rows = len(sizes), np.cumsum(sizes > 0) - 1
        log = np.empty((n, 2), np.uint32), np.empty((n, 2)), np.zeros(n, np.int64)
        self._matrix = _Matrix(
            distances, rows, np.flatnonzero(sizes), rows.copy(), *log, method == "average"
        )
        self._sizes, self._n_merges = sizes, 0
        self._found = Neighbors(np.empty(n, np.int64), np.empty(n))
        self._found_at = np.full(n, -1)

    def nearest(self, slots: np.ndarray) -> Neighbors:
        new = slots[self._found_at[slots] != self._n_merges]
        self._run(len(new), lambda at: _search(self._matrix, new[at], self._n_merges, *self._found))
        return Neighbors(self._found.slots[slots], self._found.costs[slots])

    def nearest_one(self, slot: int) -> tuple[int, float]:
        return _nearest(self._matrix, slot, self._n_merges)

    def merge(self, kept: np.ndarray, absorbed: np.ndarray) -> None:
        matrix, sizes = self._matrix, self._sizes
        start, stop = self._n_merges, self._n_merges + len(kept)
        for side, slots in enumerate((kept, absorbed)):
            matrix.pairs[start:stop, side] = matrix.columns[slots]
            matrix.sizes[start:stop, side] = sizes[slots]
        sizes[kept] += sizes[absorbed]
        sizes[absorbed] = 0
        self._run(
            len(kept),
            lambda at: _merge_rows(matrix, start + at.start, start + at.stop, stop, *self._found),
        )
        self._found_at[kept] = self._n_merges = stop
        if len(matrix.costs) - stop < _COMPACT_BELOW * len(matrix.slots):
            alive = np.flatnonzero(sizes)
            columns = matrix.columns[alive].astype(np.uint32)
            self._run(len(alive), lambda at: _compact(matrix, alive[at], stop, columns))
            matrix.columns[alive] = np.arange(len(alive))
            self._matrix = matrix._replace(slots=alive)

    def _run(self, n_rows: int, function: Callable[[slice], None]) -> None:
        pool.run(function, pool.spans(n_rows, 1 + _COSTS_PER_TASK // len(self._matrix.slots)))
