"""Average and complete linkage that store distances only once most merges are done.

Neither cost is below the distance between the means, so the tree of boxes can shortlist for them.
In few columns and for small clusters, measuring the shortlist pair by pair is quicker than filling
a matrix. What is left then needs a small one.
"""

from itertools import combinations_with_replacement, pairwise

import numpy as np

from gpukm.backends.cpu import pool
from gpukm.backends.cpu.jit import kernel
from gpukm.backends.cpu.metrics import CpuMetrics
from gpukm.backends.cpu.trees import layout
from gpukm.backends.cpu.trees.matrix import MatrixClusters
from gpukm.backends.cpu.trees.points import MeanClusters
from gpukm.backends.host import HostMemory
from gpukm.protocols.trees import Clusters, Neighbors

_MOST_COLUMNS = 40  # the more there are, the less means say about their members' distances
_FEWEST_POINTS = 1200  # a smaller matrix stays in the cache
_MOST_MEMBERS = 128
_STORE_BELOW = 0.2  # of the points, in few columns
_BLOCK_POINTS = 360  # a block of distances stays in the second-level cache


def _distances(rows: np.ndarray, points: np.ndarray | None, metric: str) -> np.ndarray:
    return CpuMetrics().distances(HostMemory().load(rows, rows.dtype, check=False), points, metric)


@kernel
def _list_members(rings: np.ndarray, alive: np.ndarray, members: np.ndarray) -> None:
    at = 0
    for first in alive:
        members[at], at = first, at + 1
        while rings[members[at - 1]] != first:
            members[at], at = rings[members[at - 1]], at + 1


@kernel
def _pool_rows(block: np.ndarray, counts: np.ndarray, weights: np.ndarray, greatest: bool) -> None:
    """Replace row i by the greatest, or the weighted sum, of the i-th run of `counts` rows."""
    first = 0
    for cluster in range(len(counts)):
        out, row, weight = block[cluster], block[first], 1.0 if greatest else weights[first]
        for at in range(len(out)):
            out[at] = weight * row[at]
        for member in range(first + 1, first + counts[cluster]):
            row, weight = block[member], weights[member]
            for at in range(len(out)):
                out[at] = max(out[at], row[at]) if greatest else out[at] + weight * row[at]
        first += counts[cluster]


class PairClusters(Clusters):
    def __init__(self, points: np.ndarray, sizes: np.ndarray, method: str, metric: str) -> None:
        self._sizes, self._method, self._metric = sizes, method, metric
        self._counts, self._n_alive = np.ones(len(sizes), np.int64), len(sizes)
        self._store_below = max(_STORE_BELOW, points.shape[1] / _MOST_COLUMNS) * len(points)
        self._held: Clusters
        if points.shape[1] >= _MOST_COLUMNS or len(points) < _FEWEST_POINTS:
            self._held = MatrixClusters(_distances(points, None, metric), sizes, method)
            return
        mean = layout.SQUARED_MEAN_OF_ROOTS if metric == "euclidean" else layout.MEAN
        pooling = mean if method == "average" else layout.GREATEST
        self._held = MeanClusters(points, sizes, False, metric == "manhattan", pooling)

    def nearest(self, slots: np.ndarray) -> Neighbors:
        found = self._held.nearest(slots)
        if self._metric == "euclidean" and isinstance(self._held, MeanClusters):
            np.sqrt(found.costs, out=found.costs)
        return found

    def merge(self, kept: np.ndarray, absorbed: np.ndarray) -> None:
        self._held.merge(kept, absorbed)
        if isinstance(self._held, MeanClusters):
            self._counts[kept] += self._counts[absorbed]
            self._n_alive -= len(kept)
            few = self._n_alive < self._store_below
            if few or self._counts[kept].max(initial=0) > _MOST_MEMBERS:
                costs = self._pooled_matrix(self._held.index)
                self._held = MatrixClusters(costs, self._sizes, self._method)

    def _pooled_matrix(self, index: layout.Index) -> np.ndarray:
        alive, members = np.flatnonzero(self._sizes), np.empty_like(index.rings)
        _list_members(index.rings, alive, members)
        counts, points = self._counts[alive], index.points[members]
        weights = index.weights[members] / np.repeat(self._sizes[alive], counts)
        starts = np.append(0, counts.cumsum())
        cuts = np.unique(
            [*starts.searchsorted(np.arange(0, starts[-1], _BLOCK_POINTS)), len(alive)]
        )
        runs = [(slice(a, b), slice(starts[a], starts[b])) for a, b in pairwise(cuts.tolist())]
        costs = np.empty((len(alive), len(alive)))

        def pooled(block: np.ndarray, clusters: slice, rows: slice) -> np.ndarray:
            _pool_rows(block, counts[clusters], weights[rows], self._method == "complete")
            return block[: clusters.stop - clusters.start]

        def fill(task: tuple[tuple[slice, slice], ...]) -> None:
            down, across = task
            block = pooled(_distances(points[down[1]], points[across[1]], self._metric), *down)
            block = pooled(block.T.copy(), *across)
            costs[across[0], down[0]], costs[down[0], across[0]] = block, block.T

        pool.run(fill, list(combinations_with_replacement(runs, 2)))
        return costs
