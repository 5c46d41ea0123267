"""A tree of boxes with 16 children a node, so that one vector tests them all.

Panel 0 is the root. Lane l of panel p is entry e = 16 p + l: in a leaf it is a point, and elsewhere
the box around panel e + 1. The tree holds rotated, rounded coordinates, which only shortlist.
"""

from typing import NamedTuple

import numpy as np

from gpukm.backends.cpu.jit import inline, kernel
from gpukm.backends.cpu.simd import LANES, lane_max, lane_min, load, where

_SAMPLE = 32  # points that choose the axis of a split
MIXED = -1

# How a cost comes from the sums of squared or absolute gaps: between two means, or over all pairs
# of members. None is less than the sum between the means, which is what the tree bounds.
BETWEEN_MEANS, GREATEST, MEAN, SQUARED_MEAN_OF_ROOTS = range(4)


class Index(NamedTuple):
    points: np.ndarray  # (n, d) float64, by slot; they move only for costs BETWEEN_MEANS
    rotated: np.ndarray  # (n, d rounded up to even) float64 means, the widest axes first
    shares: np.ndarray  # (n,) float64
    weights: np.ndarray  # (n,) float64, the sizes before any merge
    rings: np.ndarray  # (n,) the next member of the same cluster
    entries: np.ndarray  # (n,) each slot's entry
    slots: np.ndarray  # each entry's slot
    leaves: np.ndarray  # (leaves, axes, 16)
    boxes: np.ndarray  # (panels above the leaves, 2, leading axes, 16): low and high corners
    reach: np.ndarray  # by entry, the greatest share inside; NaN, which passes no test, if empty
    groups: np.ndarray  # by entry, the int32 group of all inside, or MIXED
    roundoff: float
    manhattan: bool
    pooling: int


@inline
def _widest_axis(rotated: np.ndarray, order: np.ndarray, n_axes: int) -> int:
    step = max(1, len(order) // _SAMPLE)
    widest, widest_spread = 0, -1.0
    for axis in range(n_axes):
        origin, total, squares, count = rotated[order[0], axis], 0.0, 0.0, 0
        for at in range(0, len(order), step):
            value = rotated[order[at], axis] - origin
            total, squares, count = total + value, squares + value * value, count + 1
        spread = squares - total * total / count
        if spread > widest_spread:
            widest, widest_spread = axis, spread
    return widest


@inline
def _partition(keys: np.ndarray, order: np.ndarray, low: int, high: int, pivot: float) -> int:
    """Move the keys below the pivot to the front, without a branch to mispredict."""
    for at in range(low, high):
        key, slot = keys[at], order[at]
        keys[at], order[at] = keys[low], order[low]
        keys[low], order[low] = key, slot
        low += key < pivot
    return low


@inline
def _select(keys: np.ndarray, order: np.ndarray, rank: int) -> None:
    low, high, turn = 0, len(keys), 0
    while low < rank < high:
        turn = (turn * 1103515245 + 12345) & 0x7FFFFFFF  # no order of the rows is always unlucky
        span = high - low
        first, second = keys[low + (turn * span >> 31)], keys[low + span // 2]
        pivot = max(min(first, second), min(max(first, second), keys[high - 1]))
        border = _partition(keys, order, low, high, pivot)
        if border == low:  # the pivot is the least: set its copies aside
            border = _partition(keys, order, low, high, np.nextafter(pivot, np.inf))
            low = border
        elif border <= rank:
            low = border
        else:
            high = border


@kernel
def halve(
    rotated: np.ndarray, order: np.ndarray, keys: np.ndarray, n_axes: int, size: int, last: int
) -> None:
    """Split runs of `size` slots at their middles, then their halves, down to runs of `last`."""
    while size > last:
        for start in range(0, len(order) - size // 2, size):
            run = order[start : start + size]
            axis = _widest_axis(rotated, run, n_axes)
            for at in range(len(run)):
                keys[at] = rotated[run[at], axis]
            _select(keys[: len(run)], run, size // 2)
        size //= 2


@inline
def _place(index: Index, slot: int, entry: int) -> None:
    index.entries[slot], index.slots[entry] = entry, slot
    index.reach[entry], index.groups[entry] = index.shares[slot], slot
    leaf = entry // LANES - len(index.boxes)
    for axis in range(index.rotated.shape[1]):
        index.leaves[leaf, axis, entry % LANES] = index.rotated[slot, axis]


@kernel
def fill(index: Index, order: np.ndarray, start: int, stop: int) -> None:
    for at in range(start, stop):
        _place(index, order[at], LANES * len(index.boxes) + at)


@kernel
def refit(index: Index, start: int, stop: int) -> None:
    """Bring the entries that describe these panels up to date, the last first."""
    boxes, n_axes = index.boxes, index.boxes.shape[2]
    for panel in range(stop - 1, start - 1, -1):
        entry = panel - 1
        reach = load(index.reach, LANES * panel, LANES)
        used = reach > 0
        greatest = lane_max(where(used, reach, 0))
        index.reach[entry] = greatest if greatest > 0 else np.nan
        if greatest == 0:
            continue
        groups = load(index.groups, LANES * panel, LANES)
        group = lane_max(where(used, groups, MIXED))
        index.groups[entry] = group if lane_min(where(used, groups, group)) == group else MIXED
        if panel < len(boxes):
            corners, low = boxes.reshape(-1), 2 * panel * n_axes * LANES
            high = low + n_axes * LANES
        else:
            corners = index.leaves.reshape(-1)
            low = high = (panel - len(boxes)) * index.leaves.shape[1] * LANES
        for axis in range(n_axes):
            least = lane_min(where(used, load(corners, low + axis * LANES, LANES), np.inf))
            most = lane_max(where(used, load(corners, high + axis * LANES, LANES), -np.inf))
            boxes[entry // LANES, 0, axis, entry % LANES] = least
            boxes[entry // LANES, 1, axis, entry % LANES] = most


@inline
def _pull(rows: np.ndarray, kept: int, absorbed: int, pull: float) -> None:
    for axis in range(rows.shape[1]):
        rows[kept, axis] += (rows[absorbed, axis] - rows[kept, axis]) * pull


@kernel
def merge_pair(
    index: Index, sizes: np.ndarray, ward: bool, kept: int, absorbed: int, refits: bool
) -> None:
    """The union takes the place of its larger part, which is the nearer to its mean."""
    place, vacated = index.entries[kept], index.entries[absorbed]
    if sizes[absorbed] > sizes[kept]:
        place, vacated = vacated, place
    sizes[kept] += sizes[absorbed]
    if index.pooling == BETWEEN_MEANS:
        _pull(index.points, kept, absorbed, sizes[absorbed] / sizes[kept])
    else:
        index.rings[kept], index.rings[absorbed] = index.rings[absorbed], index.rings[kept]
    _pull(index.rotated, kept, absorbed, sizes[absorbed] / sizes[kept])
    sizes[absorbed] = 0
    if ward:
        index.shares[kept] = 0.5 / sizes[kept]
    index.reach[vacated] = np.nan
    _place(index, kept, place)
    first, second = place // LANES, vacated // LANES
    while refits and first > 0:
        refit(index, first, first + 1)
        if second != first:
            refit(index, second, second + 1)
        first, second = (first - 1) // LANES, (second - 1) // LANES


@kernel
def merge_pairs(
    index: Index,
    sizes: np.ndarray,
    ward: bool,
    kept: np.ndarray,
    absorbed: np.ndarray,
    refits: bool,
) -> None:
    for pair in range(len(kept)):
        merge_pair(index, sizes, ward, kept[pair], absorbed[pair], refits)
