"""Reading a user's square or condensed distances. Memory is the limit throughout."""

import numpy as np

from gpukm.backends.cpu import pool
from gpukm.backends.cpu.jit import kernel
from gpukm.backends.cpu.metrics.tiles import copy_transposed
from gpukm.backends.cpu.simd import (
    aligned,
    fetch_later,
    lane_max,
    lane_min,
    lanes_of,
    load,
    splat,
    transpose,
)
from gpukm.backends.host import read_only
from gpukm.protocols.trees import Distances, Extremes

SMALLEST_SIDE = 16  # one square of float32 vectors

_BAND = 128  # rows
_VALUES_PER_CALL = 1 << 24
_AHEAD = 32  # scattered reads in flight


def matrix_extremes(matrix: np.ndarray) -> Extremes:
    def band(rows: slice) -> tuple[float, float, float]:
        scratch = aligned((SMALLEST_SIDE, SMALLEST_SIDE), matrix.dtype)
        return _band_extremes(matrix, rows.start, rows.stop, scratch)

    least, greatest, gaps = zip(*pool.run(band, pool.spans(len(matrix), _BAND)), strict=True)
    return Extremes(min(least), max(greatest), max(gaps))


@kernel
def _band_extremes(
    matrix: np.ndarray, start: int, stop: int, scratch: np.ndarray
) -> tuple[float, float, float]:
    """Of these rows from the diagonal on, and their mirror image. The last squares overlap."""
    n, side = len(matrix), lanes_of(matrix)
    least = greatest = load(matrix, 0, side)
    gap = splat(matrix.dtype.type(0), side)
    for across in range(start, n, side):
        for down in range(start, stop, side):
            top, left = min(down, n - side), min(across, n - side)
            transpose(matrix, left * n + top, n, scratch, 0, side)
            for row in range(side):
                upper, lower = (
                    load(matrix, (top + row) * n + left, side),
                    load(scratch, row * side, side),
                )
                least, greatest = min(min(upper, lower), least), max(max(upper, lower), greatest)
                gap = max(abs(upper - lower), gap)
    return lane_min(least), lane_max(greatest), lane_max(gap)


def full_matrix(given: Distances) -> np.ndarray:
    n = len(given.origins)
    matrix = np.empty((n, n))

    def fill(band: slice) -> None:
        top, bottom = band.start, band.stop
        _fill_band(given, top, bottom, matrix)
        beside, below = top * n + bottom, bottom * n + top
        copy_transposed(read_only(matrix), beside, bottom - top, n - bottom, matrix, below)

    pool.run(fill, pool.spans(n, _BAND))
    return matrix


@kernel
def _fill_band(given: Distances, start: int, stop: int, matrix: np.ndarray) -> None:
    """These rows, from column `start` on."""
    for row in range(start, stop):
        upper, values = matrix[row, row + 1 :], given.values[given.origins[row] + row + 1 :]
        for at in range(len(upper)):
            upper[at] = max(values[at], 0)
        matrix[row, row] = 0
        for column in range(start, row):
            matrix[row, column] = matrix[column, row]


def walk_outward(given: Distances) -> tuple[np.ndarray, np.ndarray]:
    n = len(given.origins)
    outside, nearest = np.arange(1, n + _AHEAD).clip(max=n - 1), np.full(n - 1, np.inf)
    reached, costs = np.zeros(n, np.int64), np.empty(n - 1)
    for steps in pool.spans(n - 1, 1 + _VALUES_PER_CALL // n):
        _walk(given, steps.start, steps.stop, outside, nearest, reached, costs)
    return reached, costs


@kernel
def _walk(
    given: Distances,
    start: int,
    stop: int,
    outside: np.ndarray,
    nearest: np.ndarray,
    reached: np.ndarray,
    costs: np.ndarray,
) -> None:
    values, origins = given.values, given.origins
    for step in range(start, stop):
        point, count = reached[step], len(costs) - step
        least, at, index = np.inf, 0, 0
        while index < count and outside[index] < point and not given.is_square:
            coming = origins[np.uint64(outside[np.uint64(index + _AHEAD)])] + point
            fetch_later(np.intp(values.ctypes.data) + coming * values.itemsize)
            value = values[np.uint64(origins[np.uint64(outside[np.uint64(index)])] + point)]
            nearest[np.uint64(index)] = value = min(value, nearest[np.uint64(index)])
            if value < least:
                least, at = value, index
            index += 1
        for later in range(index, count):
            value = values[np.uint64(origins[point] + outside[np.uint64(later)])]
            nearest[np.uint64(later)] = value = min(value, nearest[np.uint64(later)])
            if value < least:
                least, at = value, later
        reached[step + 1], costs[step] = outside[at], least
        points, lengths = outside[at:count], nearest[at:count]
        for later in range(len(points) - 1):
            points[later], lengths[later] = points[later + 1], lengths[later + 1]
