"""Exact nearest neighbours in an `Index`.

A query descends the tree alone for as long as boxes prune well. Those that outlast their budget
sweep the leaves together, through register tiles. Either way, a rounded sum over some of the axes
may only rule a point out; costs come from the float64 points.
"""

import math
from typing import Any

import numpy as np

from gpukm.backends.cpu import simd
from gpukm.backends.cpu.jit import inline, kernel
from gpukm.backends.cpu.simd import (
    DOUBLE_LANES,
    LANES,
    TILE,
    add_absolute_gaps,
    bits,
    lane_min,
    load,
    load_first,
    lowest_bit,
    splat,
    store,
    where,
)
from gpukm.backends.cpu.trees import layout
from gpukm.backends.cpu.trees.layout import Index
from gpukm.backends.cpu.vector import fma

MAX_DEPTH = 16
_STAGE = 32  # axes between looks at whether a leaf can be dropped
_UNDERFLOW = 2.0**-120
_SEED_LEAVES = 3  # enough to give a sweep a good bound to start from
_RETRY_EVERY = 16
_LANE_NUMBERS = np.arange(LANES, dtype=np.int32)


@inline
def _add(total: Any, gap: Any, manhattan: bool) -> Any:
    return total + abs(gap) if manhattan else fma(gap, gap, total)


@inline
def _sum_of_gaps(index: Index, query: int, other: int) -> float:
    points, d = index.points, index.points.shape[1]
    total = splat(0.0, DOUBLE_LANES)
    for axis in range(0, d, DOUBLE_LANES):
        ours = load_first(points, query * d + axis, d - axis, DOUBLE_LANES)
        theirs = load_first(points, other * d + axis, d - axis, DOUBLE_LANES)
        total = _add(total, ours - theirs, index.manhattan)
    return simd.lane_sum(total)


@kernel
def _cost(index: Index, query: int, other: int) -> float:
    if index.pooling == layout.BETWEEN_MEANS:
        return _sum_of_gaps(index, query, other) / (index.shares[query] + index.shares[other])
    greatest, total, weight = 0.0, 0.0, 0.0
    ours, theirs = query, other
    while weight == 0 or ours != query or theirs != other:
        gaps, both = _sum_of_gaps(index, ours, theirs), index.weights[ours] * index.weights[theirs]
        term = math.sqrt(gaps) if index.pooling == layout.SQUARED_MEAN_OF_ROOTS else gaps
        greatest, total, weight = max(greatest, gaps), total + both * term, weight + both
        theirs = index.rings[theirs]
        if theirs == other:
            ours = index.rings[ours]
    if index.pooling == layout.GREATEST:
        return greatest
    return total / weight if index.pooling == layout.MEAN else (total / weight) ** 2


# A query's row of scratch holds its rounded coordinates, followed by these.
_SLACK, _FACTOR, _BASE = -3, -2, -1
EXTRA = 3


@inline
def _tighten(index: Index, query: int, cost: float, rows: np.ndarray, row: int) -> None:
    """Anything within `cost` has a rounded sum of at most `base + factor * its share`.

    Rounding two points moves their distance by a roundoff of each one's length. The other's length
    is at most the query's plus that distance, whose part goes into the factor.
    """
    slack, share = np.float64(rows[row, _SLACK]), index.shares[query]
    factor = cost * (1 + (index.rotated.shape[1] + 16) * index.roundoff)
    if not index.manhattan:
        slack *= 2 * math.sqrt(factor * (share + 0.5)) + slack
    rows[row, _FACTOR], rows[row, _BASE] = factor, factor * share + slack + _UNDERFLOW


@inline
def _begin(index: Index, query: int, limit: float, rows: np.ndarray, row: int) -> None:
    length = 0.0
    for axis in range(index.rotated.shape[1]):
        value = index.rotated[query, axis]
        rows[row, axis] = value
        length += abs(value) if index.manhattan else value * value
    length = length if index.manhattan else math.sqrt(length)
    rows[row, _SLACK] = 2 * index.roundoff * length + _UNDERFLOW
    _tighten(index, query, limit, rows, row)


@inline
def _passes(sums: Any, reach: Any, rows: np.ndarray, row: int) -> Any:
    at = np.uintp(row)
    return sums <= fma(reach, rows[at, _FACTOR], rows[at, _BASE])


@inline
def _reach_outside(index: Index, panel: int, group: int) -> Any:
    reach = load(index.reach, LANES * panel, LANES)
    return where(load(index.groups, LANES * panel, LANES) != group, reach, np.nan)


@inline
def _box_sums(index: Index, panel: int, rows: np.ndarray, row: int) -> Any:
    boxes, n_axes = index.boxes, index.boxes.shape[2]
    total = splat(rows.dtype.type(0), LANES)
    for axis in range(n_axes):
        at, value = (2 * panel * n_axes + axis) * LANES, rows[np.uintp(row), np.uintp(axis)]
        below, above = load(boxes, at, LANES), load(boxes, at + n_axes * LANES, LANES)
        total = _add(total, min(max(below, value), above) - value, index.manhattan)
    return total


@inline
def _leaf_sums(index: Index, panel: int, reach: Any, rows: np.ndarray, row: int) -> Any:
    leaves, d = index.leaves, index.leaves.shape[1]
    start = (panel - len(index.boxes)) * d
    even = odd = splat(rows.dtype.type(0), LANES)
    for stage in range(0, d, _STAGE):
        if stage and not bits(_passes(even + odd, reach, rows, row)):
            break
        for axis in range(stage, min(stage + _STAGE, d), 2):
            at, values = (start + axis) * LANES, rows[np.uintp(row)]
            gap = load(leaves, at, LANES) - values[np.uintp(axis)]
            even = _add(even, gap, index.manhattan)
            gap = load(leaves, at + LANES, LANES) - values[np.uintp(axis + 1)]
            odd = _add(odd, gap, index.manhattan)
    return even + odd


@inline
def _most_promising(passing: Any, sums: Any) -> int:
    return lowest_bit(bits(passing & (sums == lane_min(where(passing, sums, np.inf)))))


@inline
def _recheck(
    index: Index,
    panel: int,
    sums: Any,
    reach: Any,
    query: int,
    best: tuple[int, float],
    rows: np.ndarray,
    row: int,
) -> tuple[int, float]:
    passing = _passes(sums, reach, rows, row)
    waiting = bits(passing)
    lane = _most_promising(passing, sums)
    while waiting:
        other = index.slots[LANES * panel + lane]
        cost = _cost(index, query, other)
        waiting &= ~(1 << lane)
        wins_tie = best[0] < 0 or other ^ query < best[0] ^ query
        if cost < best[1] or (cost == best[1] and wins_tie):
            best = other, cost
            _tighten(index, query, cost, rows, row)
            waiting &= bits(_passes(sums, reach, rows, row))
        lane = lowest_bit(waiting)
    return best


@kernel
def descend(
    index: Index,
    query: int,
    limit: float,
    budget: int,
    rows: np.ndarray,
    row: int,
    pending: np.ndarray,
) -> tuple[int, float, bool]:
    """The nearest in at most `budget` leaves, its cost, and whether no other can be nearer.

    `pending` keeps the sums of each level's boxes, with NaN for those that have been entered.
    """
    _begin(index, query, limit, rows, row)
    group = index.groups[index.entries[query]]
    best: tuple[Any, float] = np.int64(-1), limit
    panel, level = 0, 0
    sums = _box_sums(index, 0, rows, row)
    while True:
        passing = _passes(sums, _reach_outside(index, panel, group), rows, row)
        if not bits(passing):
            if level == 0:
                return best[0], best[1], True
            panel, level = (panel - 1) // LANES, level - 1
            sums = load(pending, level * LANES, LANES)
            continue
        lane = _most_promising(passing, sums)
        sums = where(load(_LANE_NUMBERS, 0, LANES) == lane, np.nan, sums)
        child = LANES * panel + lane + 1
        if child < len(index.boxes):
            store(pending, level * LANES, sums)
            panel, level, sums = child, level + 1, _box_sums(index, child, rows, row)
            continue
        if budget == 0:
            return best[0], best[1], False
        budget -= 1
        reach = _reach_outside(index, child, group)
        found = _leaf_sums(index, child, reach, rows, row)
        if bits(_passes(found, reach, rows, row)):
            best = _recheck(index, child, found, reach, query, best, rows, row)


@inline
def _sift(
    index: Index, panel: int, rows: np.ndarray, picked: np.ndarray, count: int, sums: np.ndarray
) -> int:
    """Sum a leaf against the picked rows, stage by stage. Returns how many are still picked."""
    leaves, d = index.leaves, index.leaves.shape[1]
    start, reach = (panel - len(index.boxes)) * d, load(index.reach, LANES * panel, LANES)
    first, last = 0, min(_STAGE, d)
    while count and first < d:
        store(picked, count, splat(picked[count - 1], TILE))
        kept = 0
        for done in range(0, count, TILE):
            spread = simd.offsets(picked, done, rows.shape[1], TILE)
            tile = simd.repeat(splat(rows.dtype.type(0), LANES), TILE)
            if index.manhattan:
                for axis in range(first, last):
                    values = load(leaves, (start + axis) * LANES, LANES)
                    tile = add_absolute_gaps(tile, values, rows, axis, spread)
            else:
                for axis in range(first, last):
                    values = load(leaves, (start + axis) * LANES, LANES)
                    tile = simd.add_squared_gaps(tile, values, rows, axis, spread)
            for member in range(TILE):
                at = np.uintp(done + member)
                row, total = picked[at], tile[member]
                if first:
                    total += load(sums, (done + member) * LANES, LANES)
                picked[np.uintp(kept)] = row
                store(sums, kept * LANES, total)
                kept += (bits(_passes(total, reach, rows, row)) != 0) & (done + member < count)
        count, first, last = kept, last, min(last + max(_STAGE, last // 2), d)
    return count


@kernel
def sweep(
    index: Index,
    queries: np.ndarray,
    slots: np.ndarray,
    costs: np.ndarray,
    rows: np.ndarray,
    sums: np.ndarray,
    lists: np.ndarray,
    n_rows: int,
) -> None:
    """Finish the searches of the first `n_rows` rows, visiting each leaf once for all of them."""
    owners, groups, wanted, picked = lists[0], lists[1], lists[2], lists[3]
    first_parent = (len(index.boxes) - 1) // LANES
    n_parents = (len(index.leaves) + LANES - 1) // LANES
    home = (index.entries[queries[owners[0]]] // LANES - 1) // LANES - first_parent
    for step in range(n_parents):  # from the queries' own part of the tree, where bounds fall fast
        parent = first_parent + (home + step) % n_parents
        anywhere = 0
        for row in range(n_rows):
            reach = _reach_outside(index, parent, groups[row])
            wanted[row] = bits(_passes(_box_sums(index, parent, rows, row), reach, rows, row))
            anywhere |= wanted[row]
        while anywhere:
            lane = lowest_bit(anywhere)
            anywhere &= anywhere - 1
            panel, count = LANES * parent + lane + 1, 0
            for row in range(n_rows):
                picked[np.uintp(count)] = row
                count += (wanted[row] >> lane) & 1
            for at in range(_sift(index, panel, rows, picked, count, sums)):
                row, found = picked[at], load(sums, at * LANES, LANES)
                owner, reach = owners[row], _reach_outside(index, panel, groups[row])
                best = slots[owner], costs[owner]
                best = _recheck(index, panel, found, reach, queries[owner], best, rows, row)
                slots[owner], costs[owner] = best


@kernel
def search(
    index: Index,
    queries: np.ndarray,
    slots: np.ndarray,
    costs: np.ndarray,
    budget: int,
    rows: np.ndarray,
    sums: np.ndarray,
    lists: np.ndarray,
) -> None:
    """Find the queries' neighbours. `costs` comes in holding their limits."""
    n_rows, failures = np.intp(0), 0
    for at in range(len(queries)):
        query = queries[at]
        allowed = budget if failures < 2 or failures % _RETRY_EVERY == 0 else _SEED_LEAVES
        slots[at], costs[at], done = descend(index, query, costs[at], allowed, rows, n_rows, sums)
        failures = 0 if done else failures + 1
        if not done:
            lists[0, n_rows], lists[1, n_rows] = at, index.groups[index.entries[query]]
            n_rows += 1
        if n_rows == len(rows) or (n_rows and at == len(queries) - 1):
            sweep(index, queries, slots, costs, rows, sums, lists, n_rows)
            n_rows = np.intp(0)
