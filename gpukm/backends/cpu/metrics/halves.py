"""Dividing scattered rows between two centres, where they lie. Reading them is the limit."""

from typing import Any

import numpy as np

from gpukm.backends.cpu import pool, simd
from gpukm.backends.cpu.jit import inline, kernel
from gpukm.backends.cpu.simd import DOUBLE_LANES as LANES
from gpukm.backends.cpu.simd import load, store
from gpukm.backends.cpu.vector import fma
from gpukm.protocols import Chunk
from gpukm.protocols.metrics import COST, COUNT, WEIGHT, Halves

_NO_WEIGHTS = np.empty(0)
_TASK_WORK = 1 << 17  # in columns
_ROW_WORK = 16
_MOST_TASKS = 64
_PREFETCH_VALUES = 512
_ROUNDOFF = 2.0**-53


@inline
def _second_is_nearer(data: np.ndarray, row: int, centers: np.ndarray) -> bool:
    """In the order of the contract, which decides close calls."""
    first = second = 0.0
    for column in range(data.shape[1]):
        first += (data[row, column] - centers[0, column]) ** 2
        second += (data[row, column] - centers[1, column]) ** 2
    return second < first


@inline
def _wide(data: np.ndarray, at: int) -> Any:
    return simd.convert(load(data, at, LANES), np.float64)


@kernel(allocates=True)
def _halve(
    data: np.ndarray, weights: np.ndarray, members: np.ndarray, centers: np.ndarray, sides: Any
) -> np.ndarray:
    d = data.shape[1]
    last = (d - 1) // LANES * LANES  # the last vector, whole or not, stays in registers
    sums = np.zeros((2, last))
    ends = (
        simd.load_first(centers, last, d - last, LANES),
        simd.load_first(centers, d + last, d - last, LANES),
    )
    zeros = end0 = end1 = simd.splat(0.0, LANES)
    cost0 = cost1 = weight0 = weight1 = 0.0
    count1, ahead = 0, 1 + _PREFETCH_VALUES // (d + _ROW_WORK)
    for index in range(len(members)):
        row = members[index]
        at, coming = row * d, members[min(index + ahead, len(members) - 1)] * d
        squares0 = squares1 = zeros
        for column in range(0, last, LANES):
            simd.prefetch(data, coming + column)
            values = _wide(data, at + column)
            gap0 = values - load(centers, column, LANES)
            gap1 = values - load(centers, d + column, LANES)
            squares0, squares1 = fma(gap0, gap0, squares0), fma(gap1, gap1, squares1)
        simd.prefetch(data, coming + d - 1)
        values = simd.convert(simd.load_first(data, at + last, d - last, LANES), np.float64)
        gap0, gap1 = values - ends[0], values - ends[1]
        first = simd.lane_sum(fma(gap0, gap0, squares0))
        second = simd.lane_sum(fma(gap1, gap1, squares1))
        side = second < first
        if abs(first - second) <= 4 * (d + 2) * _ROUNDOFF * (first + second):
            side = _second_is_nearer(data, row, centers)

        sides[index] = side
        weight = weights[row] if len(weights) else 1.0
        share1 = weight * side  # a branch on the side would be mispredicted half the time
        share0 = weight - share1
        end0, end1 = fma(gap0, share0, end0), fma(gap1, share1, end1)
        cost0, cost1 = cost0 + share0 * first, cost1 + share1 * second
        weight0, weight1, count1 = weight0 + share0, weight1 + share1, count1 + side
        for column in range(0, last, LANES):
            gap, to = (
                _wide(data, at + column) - load(centers, side * d + column, LANES),
                side * last,
            )
            store(sums, to + column, fma(gap, weight, load(sums, to + column, LANES)))

    table = np.empty((2, d + 3))
    for column in range(last):
        table[0, column], table[1, column] = sums[0, column], sums[1, column]
    simd.store_first(table, last, d - last, end0)
    simd.store_first(table, d + 3 + last, d - last, end1)
    table[0, COST], table[0, WEIGHT], table[0, COUNT] = cost0, weight0, len(members) - count1
    table[1, COST], table[1, WEIGHT], table[1, COUNT] = cost1, weight1, count1
    return table


def halve(chunk: Chunk, members: np.ndarray, centers: np.ndarray) -> Halves:
    weights = _NO_WEIGHTS if chunk.weights is None else chunk.weights
    sides, centers = np.empty(len(members), np.int32), np.array(centers, np.float64, order="C")
    n_pairs = len(members) * (chunk.n_columns + _ROW_WORK) // (2 * _TASK_WORK)
    if n_pairs == 0:
        return Halves(sides, _halve(chunk.data, weights, members, centers, sides))
    n_tasks = min(2 * round(n_pairs**0.5), _MOST_TASKS)
    tables = pool.run(
        lambda span: _halve(chunk.data, weights, members[span], centers, sides[span]),
        pool.spans(len(members), -(-len(members) // n_tasks)),
    )
    return Halves(sides, sum(tables[1:], tables[0]))
