"""Distances between wide rows as |x|² + |y|² - 2 x.y, with half the operations of differences.

Both sides are taken about the mean of the points, and a pair that would still lose more than four
bits to cancellation is measured directly.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gpukm.backends.cpu import simd
from gpukm.backends.cpu.jit import inline, kernel
from gpukm.backends.cpu.metrics.tiles import (
    COSINE,
    EUCLIDEAN,
    MANHATTAN,
    panel_lanes,
    store_some,
)
from gpukm.backends.cpu.simd import (
    LANES,
    TILE,
    aligned,
    lanes_of,
    load,
    load_first,
    round_up,
    store,
)
from gpukm.backends.cpu.vector import fma

_FEWEST_COLUMNS, _FEWEST_POINTS = 96, 24
_WORST_CANCELLATION = 1 / 16
_MOST_CLOSE = 0.15  # of pairs; measuring more one by one costs more than products save
_COLUMNS_PER_SUM = 256  # a longer chain of additions would add its rounding to the cancellation


class Centered(NamedTuple):
    center: np.ndarray  # empty where products do not pay
    point_norms: np.ndarray
    rows: np.ndarray  # one tile
    row_norms: np.ndarray
    squares: np.ndarray  # (TILE, points)


def pay(d: int, n_points: int, metric: int) -> bool:
    return d >= _FEWEST_COLUMNS and n_points >= _FEWEST_POINTS and metric != MANHATTAN


def scratch(rows: np.ndarray, width: int, n_points: int, metric: int) -> Centered:
    """Room to measure rows against `width` of `n_points` points at a time."""
    d, dtype, width = rows.shape[1], rows.dtype, round_up(width, 2 * LANES)
    if not pay(d, n_points, metric):
        return Centered(*(np.empty((0,) * rank, dtype) for rank in (1, 1, 2, 1, 2)))
    padded = round_up(d, 2 * LANES) + LANES  # an odd number of vectors spreads over the cache
    tile = aligned((TILE, padded), dtype)
    tile.fill(0)
    center, point_norms, row_norms = (np.zeros(size, dtype) for size in (padded, width, TILE))
    return Centered(center, point_norms, tile, row_norms, aligned((TILE, width), dtype))


@inline
def _subtract(rows: np.ndarray, row: int, others: np.ndarray, at: int, gaps: Any, to: int) -> Any:
    """The squared distance from a row to the values at a flat offset. Keeps the `gaps`."""
    d, lanes = rows.shape[1], lanes_of(rows)
    whole = d - d % lanes
    gap = load_first(rows, row * d + whole, d - whole, lanes)
    gap -= load_first(others, at + whole, d - whole, lanes)
    store(gaps, to + whole, gap)
    even, odd = gap * gap, simd.splat(rows.dtype.type(0), lanes)
    for column in range(0, whole, lanes):
        gap = load(rows, row * d + column, lanes) - load(others, at + column, lanes)
        store(gaps, to + column, gap)
        even, odd = odd, fma(gap, gap, even)
    return simd.lane_sum(even + odd)


@kernel
def center_panels(points: np.ndarray, panels: np.ndarray, centered: Centered) -> bool:
    """Move packed points to their mean, unless products would not pay or too often cancel."""
    (count, d), lanes, center = points.shape, panel_lanes(points), centered.center
    if not len(center):
        return False
    for column in range(d):
        center[column] = 0
    share = points.dtype.type(1 / count)
    for point in range(count):
        for column in range(d):
            center[column] += share * points[point, column]
    norms, n_close = centered.point_norms, 0
    for point in range(count):  # summed as the rows' norms are, which keeps symmetry
        norms[point] = _subtract(points, point, center, 0, centered.rows, 0)
    for point in range(count // 2):
        other = point + count // 2
        square = _subtract(points, point, points, other * d, centered.rows, 0)
        n_close += square <= (norms[point] + norms[other]) * _WORST_CANCELLATION
    if n_close > _MOST_CLOSE * (count // 2):
        return False
    for first in range(0, count, lanes):
        for column in range(d):
            at = first * d + column * lanes
            store(panels, at, load(panels, at, lanes) - center[column])
    return True


@kernel
def fill(
    rows: np.ndarray,
    points: np.ndarray,
    panels: np.ndarray,
    centered: Centered,
    metric: int,
    out: np.ndarray,
    at: int,
) -> tuple[float, float]:
    """As `tiles.fill`, from panels that `center_panels` has moved."""
    (count, d), lanes, wide = points.shape, lanes_of(rows), panel_lanes(rows)
    center, point_norms, moved, row_norms, squares = centered
    low, high = simd.splat(rows.dtype.type(np.inf), lanes), simd.splat(rows.dtype.type(0), lanes)
    zeros = simd.repeat(simd.splat(rows.dtype.type(0), wide), TILE)
    factor = 0.5 if metric == COSINE else 1.0
    for top in range(0, len(rows), TILE):
        height = min(TILE, len(rows) - top)
        for row in range(height):
            row_norms[row] = _subtract(rows, top + row, center, 0, moved, row * moved.shape[1])
        for point in range(0, count, wide):
            coming = (top + TILE) * d + point // wide * d * lanes
            simd.store_tile(squares, point, squares.shape[1], zeros)
            for first in range(0, d, _COLUMNS_PER_SUM):
                tile = zeros
                for column in range(first, min(first + _COLUMNS_PER_SUM, d)):
                    simd.prefetch(rows, min(coming + column * lanes, (top + 2 * TILE) * d))
                    values = load(panels, point * d + column * wide, wide)
                    tile = simd.add_products(tile, values, moved, column, moved.shape[1])
                for row in range(TILE):
                    place = row * squares.shape[1] + point
                    store(squares, place, load(squares, place, wide) + tile[row])

        for row in range(height):
            for point in range(0, count, lanes):
                place = row * squares.shape[1] + point
                norms = load(point_norms, point, lanes) + row_norms[row]
                square = fma(load(squares, place, lanes), -2, norms)
                real = (1 << min(count - point, lanes)) - 1
                doubtful = real & ~simd.bits(square > norms * _WORST_CANCELLATION)
                store(squares, place, square)
                while doubtful:
                    other = point + simd.lowest_bit(doubtful)
                    squares[row, other] = _subtract(rows, top + row, points, other * d, moved, 0)
                    doubtful &= doubtful - 1
                sure = load(squares, place, lanes)
                low, high = min(sure, low), max(sure, high)
                finished = math.sqrt(sure) if metric == EUCLIDEAN else sure * factor
                to = at + (top + row) * out.shape[1] + point
                store_some(out, to, count - point, lanes, finished)
    return simd.lane_min(low), simd.lane_max(high)
