"""Clusters and groups of points, searched through a tree of boxes."""

from functools import partial

import numpy as np

from gpukm.backends.cpu import pool
from gpukm.backends.cpu.simd import LANES, TILE, aligned, round_up
from gpukm.backends.cpu.trees import closest, layout, search
from gpukm.backends.plain_trees import start_closest
from gpukm.protocols.trees import Clusters, Merges, Neighbors

_BOX_AXES = 16
_AXES_SAMPLE = 2048
_MOST_ROTATED_AXES = 2048
_RUN_PER_TASK = 4096
_REBUILD_BELOW = 0.7  # of the clusters that the tree was built on
_FEWEST_REBUILT = 200
_HEAP_SHARE = 512  # of clusters to merge in a call, at the least, which repays building the heap
_SWEEP_ROWS = 128
_TASK_WORK = 1 << 33  # in axes of pairs, if nothing is pruned: a quarter of a second


def _rotate(points: np.ndarray, manhattan: bool) -> np.ndarray:
    """Centred coordinates with the same distances, on which the leading axes say the most."""
    n, d = points.shape
    sample = points[:: -(-n // _AXES_SAMPLE)]
    center = np.median(sample, axis=0)
    sample = sample - sample.mean(axis=0)
    turns = not manhattan and d <= min(_MOST_ROTATED_AXES, n // 4)
    if turns:
        axes = np.linalg.eigh(sample.T @ sample).eigenvectors[:, ::-1].copy()
    else:
        axes = np.argsort(-sample.var(axis=0))
    rotated = np.zeros((n, round_up(d, 2)))
    # Narrow blocks are too small for BLAS to start threads, which would spin beside the pool's.
    for block in pool.spans(n, max(512, (1 << 17) // d**2)):
        centered = points[block] - center
        rotated[block, :d] = centered @ axes if turns else centered[:, axes]
    return rotated


def _sort_into_leaves(rotated: np.ndarray, order: np.ndarray, n_axes: int) -> None:
    def halve(size: int, last: int, run: slice) -> None:
        layout.halve(rotated, order[run], keys[run], n_axes, size, last)

    keys = np.empty(len(order))
    size = 1 << (len(order) - 1).bit_length()
    while size > LANES:
        last = size // 2 if size > _RUN_PER_TASK else LANES
        pool.run(partial(halve, size, last), pool.spans(len(order), size))
        size = last


def _precision(rotated: np.ndarray, order: np.ndarray) -> type:
    """float64 where float32 would leave hundreds of points alike, each to be rechecked."""
    if len(order) <= 256:
        return np.float32
    starts = np.arange(0, len(order) - 256, max(256, len(order) // 256))
    first, second = rotated[order[starts]], rotated[order[starts + 255]]
    blurred = np.abs(first - second).max(axis=1) < 2.0**-20 * np.abs(first).max(axis=1) + 2.0**-55
    return np.float64 if blurred.sum() > len(starts) / 100 else np.float32


class _Points:
    def __init__(
        self, points: np.ndarray, sizes: np.ndarray, ward: bool, manhattan: bool, pooling: int
    ) -> None:
        n = len(points)
        shares = 0.5 / sizes if ward else np.full(n, 0.5)
        members = sizes.copy(), np.arange(n)
        self._by_slot = points, _rotate(points, manhattan), shares, *members, np.zeros(n, np.int64)
        self._manhattan, self._pooling = manhattan, pooling
        self._sizes, self._ward, self._n_alive = sizes, ward, n
        self._build(np.arange(n))

    def _build(self, order: np.ndarray) -> None:
        rotated = self._by_slot[1]
        d, n_axes = rotated.shape[1], min(self._by_slot[0].shape[1], _BOX_AXES)
        _sort_into_leaves(rotated, order, n_axes)
        dtype = _precision(rotated, order)
        n_leaves, n_inner = -(-len(order) // LANES), 1
        while 15 * n_inner + 1 < n_leaves:
            n_inner = LANES * n_inner + 1
        n_entries = LANES * (n_inner + n_leaves)
        self.index = index = layout.Index(
            *self._by_slot,
            slots=np.empty(n_entries, np.int64),
            leaves=aligned((n_leaves, d, LANES), dtype),
            boxes=aligned((n_inner, 2, n_axes, LANES), dtype),
            reach=aligned((n_entries,), dtype),
            groups=aligned((n_entries,), np.int32),
            roundoff=float(np.finfo(dtype).eps) + d * 2.0**-49,  # the second for the rotation
            manhattan=self._manhattan,
            pooling=self._pooling,
        )
        index.reach.fill(np.nan)
        index.leaves[-1] = index.boxes[:] = 0  # leftover subnormals would slow the arithmetic
        spans = pool.spans(len(order), _RUN_PER_TASK)
        pool.run(lambda span: layout.fill(index, order, span.start, span.stop), spans)
        self._order = order
        self._rows, self._sums, _ = self._scratch(1)
        self._refit()

    def _refit(self) -> None:
        layout.refit(self.index, 1, len(self.index.boxes) + len(self.index.leaves))

    def _scratch(self, n_rows: int) -> tuple[np.ndarray, ...]:
        leaves = self.index.leaves
        return (
            aligned((n_rows, leaves.shape[1] + search.EXTRA), leaves.dtype),
            aligned((max(n_rows + TILE, search.MAX_DEPTH), LANES), leaves.dtype),
            np.empty((4, n_rows + TILE), np.int64),
        )

    def _tree_order(self, queries: np.ndarray) -> np.ndarray:
        """Queries that are neighbours in the tree visit the same leaves."""
        entries = self.index.entries[queries]
        if 32 * len(queries) < len(self._order):
            return np.argsort(entries)
        askers = np.full(len(self.index.slots), -1)
        askers[entries] = np.arange(len(queries))
        return askers.compress(askers >= 0)

    def _search(self, queries: np.ndarray, limits: np.ndarray) -> Neighbors:
        index = self.index
        order = self._tree_order(queries)
        queries, slots, costs = queries[order], np.empty_like(queries), limits[order]
        n_leaves, d = index.leaves.shape[:2]
        budget = 32 + n_leaves // 32 if d <= _BOX_AXES else 4 + n_leaves // (4 * d)

        def run(span: slice) -> None:
            scratch = self._scratch(min(_SWEEP_ROWS, span.stop - span.start))
            search.search(index, queries[span], slots[span], costs[span], budget, *scratch)

        share = max(-(-len(queries) // (4 * pool.thread_count())), 2048 // d, TILE)
        step = min(share, max(_TASK_WORK // index.leaves.size, _SWEEP_ROWS))
        pool.run(run, pool.spans(len(queries), round_up(step, TILE)))
        found = Neighbors(np.empty_like(slots), np.empty_like(costs))
        found.slots[order], found.costs[order] = slots, costs
        return found


class MeanClusters(_Points, Clusters):
    def nearest(self, slots: np.ndarray) -> Neighbors:
        return self._search(slots, np.full(len(slots), np.inf))

    def nearest_one(self, slot: int) -> tuple[int, float]:
        return search.descend(self.index, slot, np.inf, -1, self._rows, 0, self._sums)[:2]

    def merge(self, kept: np.ndarray, absorbed: np.ndarray) -> None:
        few = 8 * len(kept) < len(self.index.leaves)
        layout.merge_pairs(self.index, self._sizes, self._ward, kept, absorbed, few)
        if not self._shrink(len(kept)) and not few:
            self._refit()

    def merge_one(self, kept: int, absorbed: int) -> None:
        layout.merge_pair(self.index, self._sizes, self._ward, kept, absorbed, True)
        self._shrink(1)

    def merge_all_closest(self) -> Merges:
        n = self._n_alive
        nearest, times, merges = start_closest(self, n)
        while self._n_alive > 1:
            longest = max(_TASK_WORK // 16 // self.index.leaves.size, self._n_alive // _HEAP_SHARE)
            count = min(
                1 + int((1 - _REBUILD_BELOW) * len(self._order)), 1 + longest, self._n_alive - 1
            )
            clusters = closest.Compiled(self.index, self._sizes, self._rows, self._sums)
            done = n - self._n_alive
            closest.merge_some(clusters, nearest, times, merges, done, done + count)
            self._shrink(count)
        return merges

    def _shrink(self, n_merges: int) -> bool:
        self._n_alive -= n_merges
        rebuilds = _FEWEST_REBUILT < self._n_alive < _REBUILD_BELOW * len(self._order)
        if rebuilds:
            self._build(self._order[self._sizes[self._order] > 0])
        return rebuilds


class PointGroups(_Points):
    def regroup(self, labels: np.ndarray) -> None:
        self.index.groups[self.index.entries] = labels
        self._refit()

    def nearest_outside(self, slots: np.ndarray, limits: np.ndarray) -> Neighbors:
        return self._search(slots, limits)
