"""Kernels of k-means++: the cost of candidate seeds, and draws by running mass."""

import math
from typing import Any, NamedTuple

import numpy as np

from gpukm.backends.cpu import pool
from gpukm.backends.cpu.jit import inline, kernel
from gpukm.backends.cpu.simd import (
    DOUBLE_LANES,
    TILE,
    add_squared_gaps,
    aligned,
    convert,
    lane_sum,
    lanes_of,
    load,
    load_first,
    repeat,
    round_up,
    splat,
    store,
    transpose,
)
from gpukm.backends.cpu.vector import fma
from gpukm.protocols import Chunk

_VALUES_PER_TASK = 1 << 19
_MASS_BLOCK = 64


class Tiles(NamedTuple):
    values: np.ndarray  # (tiles, d, lanes): the rows times `unit`, transposed
    weights: np.ndarray  # (tiles * lanes,) float64, 0 past the last row
    unit: float


def make_tiles(chunk: Chunk) -> Tiles:
    n, d, lanes = chunk.n_rows, chunk.n_columns, 64 // chunk.dtype.itemsize
    unit = 1.0
    if chunk.dtype == np.float32:  # the largest value goes to 2^50, so squares stay in range
        largest = max(chunk.data.max(), -chunk.data.min())
        unit = math.ldexp(1, min(50 - math.frexp(largest)[1], 126))
    values, weights = aligned((-(-n // lanes), d, lanes), chunk.dtype), np.zeros(round_up(n, lanes))
    spans = pool.spans(len(values), max(_VALUES_PER_TASK // (d * lanes), 1))
    scale = chunk.dtype.type(unit)
    pool.run(lambda span: _fill_tiles(chunk.data, scale, span.start, span.stop, values), spans)
    weights[:n] = 1 if chunk.weights is None else chunk.weights
    return Tiles(values, weights, unit)


@kernel
def _fill_tiles(data: np.ndarray, unit: float, start: int, stop: int, values: np.ndarray) -> None:
    (n, d), lanes = data.shape, lanes_of(data)
    for tile in range(start, stop):
        first = tile * lanes
        whole = d - d % lanes if first + lanes <= n else 0
        for column in range(0, whole, lanes):
            transpose(data, first * d + column, d, values, (tile * d + column) * lanes, lanes)
        for column in range(whole, d):
            for lane in range(lanes):
                values[tile, column, lane] = data[first + lane, column] if first + lane < n else 0
        for at in range(first * d, (first + lanes) * d, lanes):
            store(values, at, load(values, at, lanes) * unit)


def best_candidate(
    tiles: Tiles, candidates: np.ndarray, closest: np.ndarray
) -> tuple[int, np.ndarray]:
    """The index of the candidate that leaves the least cost, and the distances that it leaves."""
    n_tiles, d, lanes = tiles.values.shape
    points = np.zeros((round_up(len(candidates), TILE), d), tiles.values.dtype)
    points[: len(candidates)] = tiles.values[candidates // lanes, :, candidates % lanes]
    reach = np.empty((n_tiles, len(points), lanes), points.dtype)

    def costs_of(span: slice) -> np.ndarray:
        costs = np.zeros((len(points), lanes))
        _seed_costs(tiles, span.start, span.stop, points, closest, reach, costs)
        return costs

    spans = pool.spans(n_tiles, max(_VALUES_PER_TASK // ((d + 8) * lanes), 1))
    best = int(np.add.reduce(pool.run(costs_of, spans), axis=(0, 2))[: len(candidates)].argmin())
    nearer = np.empty(n_tiles * lanes)
    _take_reach(reach, best, tiles.unit, closest, nearer)
    return best, nearer[: len(closest)]


@inline
def _nearer(squared: Any, unit: float, before: Any) -> Any:
    return min(convert(squared, np.float64) * (1 / unit / unit), before)


@kernel
def _seed_costs(
    tiles: Tiles,
    start: int,
    stop: int,
    points: np.ndarray,
    closest: np.ndarray,
    reach: np.ndarray,
    costs: np.ndarray,
) -> None:
    d, lanes = points.shape[1], lanes_of(points)
    for tile in range(start, stop):
        before = load_first(closest, tile * lanes, len(closest) - tile * lanes, lanes)
        weights = load(tiles.weights, tile * lanes, lanes)
        for first in range(0, len(points), TILE):
            squares = repeat(splat(points.dtype.type(0), lanes), TILE)
            for column in range(d):
                rows = load(tiles.values, (tile * d + column) * lanes, lanes)
                squares = add_squared_gaps(squares, rows, points, first * d + column, d)
            for index, squared in enumerate(squares):
                at = (first + index) * lanes
                store(reach, tile * len(points) * lanes + at, squared)
                after = _nearer(squared, tiles.unit, before)
                store(costs, at, fma(after, weights, load(costs, at, lanes)))


@kernel
def _take_reach(
    reach: np.ndarray, best: int, unit: float, closest: np.ndarray, nearer: np.ndarray
) -> None:
    lanes = lanes_of(reach)
    for tile in range(len(reach)):
        before = load_first(closest, tile * lanes, len(closest) - tile * lanes, lanes)
        squared = load(reach, (tile * reach.shape[1] + best) * lanes, lanes)
        store(nearer, tile * lanes, _nearer(squared, unit, before))


def draw(
    weights: np.ndarray, closest: np.ndarray, floor: float, uniforms: np.ndarray
) -> tuple[np.ndarray, float]:
    """Rows drawn by `weights * (closest + floor)`, and the total mass. Empty weights are ones."""
    rows, running = np.empty(len(uniforms), np.int64), np.empty(-(-len(closest) // _MASS_BLOCK))
    return rows, _draw(weights, closest, float(floor), uniforms, running, rows)


@kernel
def _draw(
    weights: np.ndarray,
    closest: np.ndarray,
    floor: float,
    uniforms: np.ndarray,
    running: np.ndarray,
    rows: np.ndarray,
) -> float:
    n, total = len(closest), 0.0
    for block in range(len(running)):
        masses = splat(0.0, DOUBLE_LANES)
        stop = min((block + 1) * _MASS_BLOCK, n)
        whole = stop - stop % DOUBLE_LANES
        for row in range(block * _MASS_BLOCK, whole, DOUBLE_LANES):
            density = load(closest, row, DOUBLE_LANES) + floor
            masses += density * load(weights, row, DOUBLE_LANES) if len(weights) else density
        total += lane_sum(masses)
        for row in range(whole, stop):
            total += (closest[row] + floor) * (weights[row] if len(weights) else 1.0)
        running[block] = total

    for index in range(len(uniforms)):
        target = uniforms[index] * total
        block, last = 0, len(running) - 1
        while block < last:
            middle = (block + last) // 2
            if running[middle] > target or running[middle] == total:
                last = middle
            else:
                block = middle + 1
        reached = running[block - 1] if block else 0.0
        for row in range(block * _MASS_BLOCK, min((block + 1) * _MASS_BLOCK, n)):
            mass = (closest[row] + floor) * (weights[row] if len(weights) else 1.0)
            if mass > 0:  # if rounding falls short of the target, the last such row stands
                rows[index] = row
                reached += mass
                if reached > target:
                    break
    return total
