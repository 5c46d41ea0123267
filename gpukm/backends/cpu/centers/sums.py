"""Weighted float64 sums about each centre, updated only for the rows that changed cluster.

A table has a row per cluster: the offsets in whole vectors, then a vector of parts of the cost,
then a vector that starts with the weight.
"""

import numpy as np

from gpukm.backends.cpu.centers.exact import gaps
from gpukm.backends.cpu.jit import as_index, inline, kernel
from gpukm.backends.cpu.simd import (
    DOUBLE_LANES,
    aligned,
    bits,
    lane_sum,
    load,
    load_first,
    lowest_bit,
    prefetch,
    round_up,
    splat,
    store,
)
from gpukm.backends.cpu.vector import fma

COST, WEIGHT = -2 * DOUBLE_LANES, -DOUBLE_LANES  # columns of a table
_BLOCK = 1024
_NONE = np.int32(-1)
_CANCELLATION = 1e-5  # a sum that has shrunk this much has lost too many digits to be kept


def table_width(d: int) -> int:
    return round_up(d, DOUBLE_LANES) + 2 * DOUBLE_LANES


def empty_table(k: int, d: int) -> np.ndarray:
    table = aligned((k, table_width(d)), np.float64)
    table.fill(0)
    return table


def add_moves(
    data: np.ndarray,
    weights: np.ndarray,
    centers: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
    table: np.ndarray,
    clusters: slice,
) -> None:
    """Move rows between the sums of `clusters`, in row order.

    Empty `weights` mean ones, and empty `before` means that no row is in the sums yet.
    """
    moved = np.empty(_BLOCK, np.int64)
    _add_moves(data, weights, centers, before, after, table, clusters.start, clusters.stop, moved)


@kernel
def _add_moves(
    data: np.ndarray,
    weights: np.ndarray,
    centers: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
    table: np.ndarray,
    low: int,
    high: int,
    moved: np.ndarray,
) -> None:
    n, ahead = len(data), min(1 + 512 // data.shape[1], 8)
    for first in range(0, n, _BLOCK):
        count = 0
        for start in range(first, min(first + _BLOCK, n), 64):
            news = load_first(after, start, n - start, 64)
            olds = load_first(before, start, n - start, 64) if len(before) else splat(_NONE, 64)
            ours = ((news >= low) & (news < high)) | ((olds >= low) & (olds < high))
            changed = bits((news != olds) & ours) & (
                -1 if n - start >= 64 else (1 << n - start) - 1
            )
            while changed:
                moved[np.uint64(count)] = start + lowest_bit(changed)
                count, changed = count + 1, changed & (changed - 1)
        for index in range(count):
            row = moved[index]
            coming = moved[np.uint64(min(index + ahead, count - 1))]
            weight = weights[np.uint64(row)] if len(weights) else 1.0
            new = after[np.uint64(row)]
            old = before[np.uint64(row)] if len(before) else -1
            if low <= new < high:
                _add_row(data, row, coming, weight, centers, new, table)
            if low <= old < high:
                _add_row(data, row, coming, -weight, centers, old, table)


@inline
def _add_row(
    data: np.ndarray,
    row: int,
    coming: int,
    weight: float,
    centers: np.ndarray,
    label: int,
    table: np.ndarray,
) -> None:
    start, end = label * table.shape[1], (label + 1) * table.shape[1]
    cost = splat(0.0, DOUBLE_LANES)
    for column in range(0, data.shape[1], DOUBLE_LANES):
        prefetch(data, coming * data.shape[1] + column)
        gap = gaps(data, row, centers, as_index(label), column)
        weighted = gap * weight
        store(table, start + column, load(table, start + column, DOUBLE_LANES) + weighted)
        cost = fma(weighted, gap, cost)
    store(table, end + COST, load(table, end + COST, DOUBLE_LANES) + cost)
    table[np.uint64(label), np.uint64(table.shape[1] + WEIGHT)] += weight


@kernel
def recenter(table: np.ndarray, old: np.ndarray, new: np.ndarray) -> None:
    """Turn sums about the old centres into sums about the new ones."""
    k, d = new.shape
    for label in range(k):
        weight, start = table[label, WEIGHT], label * table.shape[1]
        change = splat(0.0, DOUBLE_LANES)
        for column in range(0, d, DOUBLE_LANES):
            step = gaps(new, label, old, label, column)
            before = load(table, start + column, DOUBLE_LANES)
            after = before - step * weight
            store(table, start + column, after)
            change = fma(step, before + after, change)
        table[label, COST] -= lane_sum(change)


@kernel
def still_accurate(table: np.ndarray, peaks: np.ndarray) -> bool:
    """Track each cluster's highest cost and weight, and say whether none has since collapsed."""
    accurate = True
    for label in range(len(table)):
        cost = lane_sum(load(table, (label + 1) * table.shape[1] + COST, DOUBLE_LANES))
        for column, value in enumerate((cost, table[label, WEIGHT])):
            peaks[label, column] = max(peaks[label, column], value)
            accurate &= value >= _CANCELLATION * peaks[label, column]
    return accurate
