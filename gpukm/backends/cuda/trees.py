"""Hierarchical clustering primitives on CUDA."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpukm.backends.cuda.buffers import Buffer
from gpukm.backends.cuda.launch import TILE_SIDE, TILE_THREADS, WARP, ceil_div
from gpukm.backends.cuda.memory import CudaMemory
from gpukm.backends.cuda.programs import Program, Variant, variants
from gpukm.backends.plain_trees import PlainTrees
from gpukm.protocols.trees import Clusters, Groups, Neighbors

_THREADS = 256  # As in kernels/merge_clusters.cu.
_BLOCKS_PER_MULTIPROCESSOR = 8
_FLOPS_PER_STORED_COST = 256  # A float64 division, or the time of a scattered memory access.
_RELIST_BELOW = 0.9  # of the listed slots


def _exercise(clusters: Clusters) -> list[np.ndarray]:
    clusters.merge(np.array([0, 3, 68]), np.array([69, 1, 2]))
    return [*clusters.nearest(np.array([0, 3, 68, 5, 40]))]


def _probe_points(backend: Any, variant: Variant) -> list[np.ndarray]:
    points = np.random.default_rng(0).random((70, 5))
    groups = backend.point_groups(points.copy(), manhattan=True)
    groups.regroup(np.arange(70) % 3)
    found = groups.nearest_outside(np.arange(3), np.full(3, np.inf))
    return [*found, *_exercise(backend.mean_clusters(points, np.arange(1.0, 71), ward=True))]


def _probe_matrix(backend: Any, variant: Variant) -> list[np.ndarray]:
    half = np.random.default_rng(0).random((70, 70))
    return _exercise(backend.matrix_clusters(half + half.T, np.arange(1.0, 71), "average"))


POINTS = Program(
    "nearest_cluster.cu", variants(), _probe_points, instructions={"nearest_in_tiles": ["FFMA"]}
)
MATRIX = Program("merge_clusters.cu", variants(), _probe_matrix)


class _Slots:
    """The sizes of the clusters, and the list of slots that kernels walk."""

    def __init__(self, backend: CudaMemory, program: Program, sizes: np.ndarray) -> None:
        self._backend, self._device = backend, backend.device
        self._launch = backend.kernels(program).launch
        self._sizes, self._n_alive = sizes.astype(np.int64), len(sizes)
        self._targets = self._device.upload(np.arange(len(sizes)), np.int32)

    def _record(self, kept: np.ndarray, absorbed: np.ndarray) -> Buffer:
        """The merges as kernels take them."""
        merges = np.column_stack([kept, absorbed, self._sizes[kept], self._sizes[absorbed]])
        self._sizes[kept] += self._sizes[absorbed]
        self._sizes[absorbed] = 0
        self._n_alive -= len(kept)
        return self._device.upload(merges)

    def _relist(self) -> None:
        if self._n_alive < _RELIST_BELOW * len(self._targets):
            self._targets = self._device.upload(np.flatnonzero(self._sizes), np.int32)

    def _read(self, found: Buffer) -> Neighbors:
        slots, costs = self._device.read(found).T
        return Neighbors(slots.astype(np.int64), costs.copy())


class Points(_Slots, Clusters):
    """Means that merge, each a group of its own, or points that stay and are regrouped."""

    def __init__(
        self,
        backend: CudaMemory,
        points: np.ndarray,
        sizes: np.ndarray,
        ward: bool,
        manhattan: bool,
    ) -> None:
        super().__init__(backend, POINTS, sizes)
        n, self._d = points.shape
        center = np.median(points[:: ceil_div(n, 2048)], axis=0)
        rounded = np.subtract(points, center, out=np.empty(points.shape, np.float32))
        shares = 0.5 / sizes if ward else np.full(n, 0.5)
        self._means = [self._device.upload(array) for array in (points, rounded, center, shares)]
        self._groups, self._ward, self._manhattan = self._targets, ward, manhattan

    def nearest(self, slots: np.ndarray) -> Neighbors:
        queries = self._device.upload(slots, np.int32)
        found = self._device.empty((len(slots), 2), np.float64)
        filling = _BLOCKS_PER_MULTIPROCESSOR * self._device.limits.multiprocessors
        n_targets = len(self._targets)
        step = TILE_SIDE * self._count_launch_tiles(n_targets)
        for start in range(0, len(slots), step):
            batch, out = queries[start : start + step], found[start : start + step]
            n_blocks = ceil_div(len(batch), TILE_SIDE)
            n_parts = min(1 + filling // n_blocks, ceil_div(n_targets, TILE_SIDE))
            parts = out if n_parts == 1 else self._device.empty((len(batch), n_parts, 2), out.dtype)
            space = *self._means, self._groups, self._d, self._manhattan
            lists = batch, len(batch), self._targets, n_targets
            self._launch(
                "nearest_in_tiles", (n_blocks, n_parts), TILE_THREADS, *space, *lists, parts
            )
            if n_parts > 1:
                self._launch("nearest_of_parts", len(batch), WARP, batch, parts, n_parts, out)
            if start + step < len(slots):
                self._device.synchronize()
        return self._read(found)

    def _count_launch_tiles(self, target_count: int) -> int:
        """Return the tiles of queries in one launch.

        Where float32 rules nothing out, as among duplicates, every pair is measured in float64.
        """
        tile_flops = 4 * TILE_SIDE * target_count * (self._d + 64)
        return max(1, self._device.limits.get_launch_flops(np.float64) // tile_flops)

    def merge(self, kept: np.ndarray, absorbed: np.ndarray) -> None:
        merges = self._record(kept, absorbed)
        self._launch("merge_means", len(kept), WARP, *self._means, self._d, self._ward, merges)
        self._relist()

    def regroup(self, labels: np.ndarray) -> None:
        self._groups = self._device.upload(labels, np.int32)

    def nearest_outside(self, slots: np.ndarray, limits: np.ndarray) -> Neighbors:
        """A limit would save no arithmetic, and an exact answer serves later rounds."""
        return self.nearest(slots) if len(slots) else Neighbors(slots, limits)


class MatrixClusters(_Slots, Clusters):
    def __init__(self, backend: CudaMemory, costs: Buffer, sizes: np.ndarray, method: str) -> None:
        super().__init__(backend, MATRIX, sizes)
        self._matrix, self._average = (costs, len(sizes)), method == "average"

    def nearest(self, slots: np.ndarray) -> Neighbors:
        queries = self._device.upload(slots, np.int32)
        found = self._device.empty((len(slots), 2), np.float64)
        threads = _THREADS if len(self._targets) > _THREADS else WARP
        for rows in self._iter_row_batches(len(slots)):
            lists = queries[rows], self._targets, len(self._targets)
            grid = len(lists[0])
            self._launch("nearest_in_rows", grid, threads, *self._matrix, *lists, found[rows])
        return self._read(found)

    def merge(self, kept: np.ndarray, absorbed: np.ndarray) -> None:
        merges = self._record(kept, absorbed)
        for columns in (False, True):
            for rows in self._iter_row_batches(len(merges)):
                batch = merges[rows]
                grid = self._backend.grid(len(batch) * len(self._targets), _THREADS)
                self._launch(
                    "combine", grid, _THREADS, *self._matrix, self._average, columns,
                    batch, len(batch), self._targets, len(self._targets),
                )  # fmt: skip
        self._relist()

    def _iter_row_batches(self, row_count: int) -> Iterator[slice]:
        """Yield as many rows of the matrix at a time as one launch may visit."""
        row_flops = _FLOPS_PER_STORED_COST * len(self._targets)
        step = max(1, self._device.limits.get_launch_flops(np.float64) // row_flops)
        return (slice(start, start + step) for start in range(0, row_count, step))


class CudaTrees(CudaMemory, PlainTrees):
    def mean_clusters(self, means: np.ndarray, sizes: np.ndarray, *, ward: bool) -> Clusters:
        return Points(self, means, sizes, ward, manhattan=False)

    def matrix_clusters(
        self, distances: Buffer | np.ndarray, sizes: np.ndarray, method: str
    ) -> Clusters:
        return MatrixClusters(self, self.upload(distances), sizes, method)

    def point_groups(self, points: np.ndarray, *, manhattan: bool) -> Groups:
        return Points(self, points, np.ones(len(points)), ward=False, manhattan=manhattan)
