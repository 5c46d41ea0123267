"""Pairwise distances and their sums, cut into tasks that fit the caches."""

import math
from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from gpukm.backends.cpu import pool
from gpukm.backends.cpu.metrics import halves, products, tiles
from gpukm.backends.cpu.metrics.sums import add_distances
from gpukm.backends.cpu.simd import LANES, TILE, aligned, round_up
from gpukm.backends.host import read_only
from gpukm.protocols import Chunk
from gpukm.protocols.metrics import METRICS, Halves

_PACKED_BYTES = 400 << 10  # of points, which stay in the second-level cache
_TASK_WORK = 1 << 25  # in columns of pairs, about a millisecond
_SUMS_TASK_WORK = 1 << 26
_TASKS_PER_THREAD = 16  # whose sums wait to be added in order
_PAIR_WORK = 16  # what a pair's root and store cost, in columns
_ROWS_PER_PACKING = 1024  # enough that packing the points costs little
_MIRROR_COLUMNS = 24  # with fewer, a distance is quicker computed again than copied
_BLOCK_SHAPE = (2 * TILE, 1024)  # rows and bytes a row
_SMALLEST_SAFE_SQUARE = 2.0**-100


class CpuMetrics:
    def distances(
        self, chunk: Chunk, points: np.ndarray | None, metric: str = "euclidean"
    ) -> np.ndarray:
        rows, d = chunk.data, chunk.n_columns
        mirror = points is None and d >= _MIRROR_COLUMNS
        given = rows if points is None else points
        rounded = _like_rows(given, rows.dtype)
        out = np.empty((len(rows), len(given)), rows.dtype)
        width = min(_points_in_cache(rows), round_up(len(given) or 1, 32))
        height = max(_TASK_WORK // (width * (d + _PAIR_WORK)), min(_ROWS_PER_PACKING, 16 * width))
        height = round_up(height, TILE)
        if mirror:
            width = min(width, _ROWS_PER_PACKING // 2)
        code = METRICS.index(metric)

        def run(task: tuple[slice, slice]) -> None:
            down, across = task
            corner = down.start * len(given) + across.start
            least, greatest = _fill(rows[down], rounded[across], code, out, corner)
            doubtful = least < _SMALLEST_SAFE_SQUARE or greatest == np.inf
            single = code == tiles.EUCLIDEAN and rows.dtype == np.float32
            if single and doubtful and not _squares_fit(rows[down], rounded[across]):
                _refill_in_double(rows[down], given[across], out[down, across])
            if mirror and down != across:
                shape = out[down, across].shape
                opposite = across.start * len(given) + down.start
                tiles.copy_transposed(_like_rows(out, out.dtype), corner, *shape, out, opposite)

        pool.run(run, list(_tasks(len(rows), height, len(given), width, mirror))[::-1])
        return out

    def distance_sums(
        self, chunk: Chunk, sizes: np.ndarray, points: np.ndarray | None, metric: str = "euclidean"
    ) -> np.ndarray:
        rows, symmetric = chunk.data, points is None
        given = rows if points is None else points
        rounded = _like_rows(given, rows.dtype)
        if rows.dtype == np.float32 and not _squares_fit(rows, rounded):
            rows = _like_rows(rows, np.float64)
            rounded = rows if symmetric else _like_rows(given, np.float64)
        present = np.flatnonzero(sizes)
        labels = np.repeat(np.arange(len(present)), sizes[present])
        width = min(_points_in_cache(rows), _BLOCK_SHAPE[1] // rows.itemsize)
        code = METRICS.index(metric)

        def run(task: tuple[slice, slice]) -> list[tuple[slice, slice, np.ndarray]]:
            down, across = task
            mirror = symmetric and down != across
            tall = _side(rows[down], labels[down], len(rounded[across]))
            wide = _side(rounded[across], labels[across] if mirror else labels[:0], len(tall[0]))
            block = aligned((_BLOCK_SHAPE[0], width), rows.dtype)
            block.fill(0)
            centered = products.scratch(rows, width, len(wide[0]), code)
            add_distances(*tall, *wide, code, _panels(rows, width), centered, block)
            return [(down, across, tall[2]), (across, down, wide[2])][: 1 + mirror]

        pairs = _SUMS_TASK_WORK // (chunk.n_columns + _PAIR_WORK)
        side = round_up(math.isqrt(pairs) + 1, width)
        height = round_up(
            max(pairs // min(side, len(given)), min(_ROWS_PER_PACKING, 4 * side)), TILE
        )
        tasks = _tasks(len(rows), height, len(given), side, symmetric)
        sums = np.zeros((len(sizes), len(given)))
        while batch := list(islice(tasks, _TASKS_PER_THREAD * pool.thread_count())):
            for members, targets, part in chain.from_iterable(pool.run(run, batch)):
                clusters = present[labels[members.start] :][: len(part)]
                sums[clusters, targets] += part[:, : targets.stop - targets.start]
        return sums

    def halve(self, chunk: Chunk, members: np.ndarray, centers: np.ndarray) -> Halves:
        return halves.halve(chunk, members, centers)


def _tasks(n: int, height: int, m: int, width: int, upper: bool) -> Iterator[tuple[slice, slice]]:
    """Blocks of an n x m matrix or, if `upper`, squares on its diagonal and blocks above them."""
    for across in pool.spans(m, width):
        for down in pool.spans(across.start if upper else n, height):
            yield down, across
        if upper:
            yield across, across


def _side(rows: np.ndarray, labels: np.ndarray, n_others: int) -> tuple[np.ndarray, ...]:
    """A task's rows, their labels counted from 0, and room for their clusters' sums."""
    local = labels - labels[:1]
    return rows, local, np.zeros((local[-1] + 1 if len(local) else 0, round_up(n_others, LANES)))


def _like_rows(array: np.ndarray, dtype: np.dtype | type) -> np.ndarray:
    """Typed like a chunk's data, so that each kernel compiles once per precision."""
    return read_only(np.ascontiguousarray(array, dtype))


def _points_in_cache(rows: np.ndarray) -> int:
    return max(1, _PACKED_BYTES // (32 * rows.shape[1] * rows.itemsize)) * 32


def _panels(rows: np.ndarray, count: int) -> np.ndarray:
    lanes = tiles.PANEL_BYTES // rows.itemsize
    return aligned((-(-count // lanes) * rows.shape[1], lanes), rows.dtype)


def _squares_fit(*arrays: np.ndarray) -> bool:
    return all(tiles.squares_fit(array.reshape(-1)) for array in arrays)


def _fill(
    rows: np.ndarray, points: np.ndarray, code: int, out: np.ndarray, corner: int
) -> tuple[float, float]:
    panels = _panels(rows, len(points))
    tiles.pack(points, 0, len(points), panels)
    if products.pay(rows.shape[1], len(points), code):
        centered = products.scratch(rows, len(points), len(points), code)
        if products.center_panels(points, panels, centered):
            return products.fill(rows, points, panels, centered, code, out, corner)
    return tiles.fill(rows, panels, len(points), code, out, corner)


def _refill_in_double(rows: np.ndarray, points: np.ndarray, out: np.ndarray) -> None:
    """Replace the Euclidean distances whose squares are beyond float32's range, and no others."""
    exact = np.empty(out.shape)
    rows, points = _like_rows(rows, np.float64), _like_rows(points, np.float64)
    _fill(rows, points, tiles.EUCLIDEAN, exact, 0)
    np.copyto(out, exact, where=(out < math.sqrt(_SMALLEST_SAFE_SQUARE)) | (out == np.inf))
