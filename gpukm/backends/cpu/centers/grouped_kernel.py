"""The kernel of the grouped scan: filter rows by their bounds, score a batch, settle it."""

import numpy as np

from gpukm.backends.cpu.centers.batch import (
    CODES,
    DIFFERENCES,
    FILTER_ROWS,
    Batch,
    Layout,
    admit,
    leaders_at,
)
from gpukm.backends.cpu.centers.exact import recheck
from gpukm.backends.cpu.centers.scoring import plan_stream, score_groups, score_singly
from gpukm.backends.cpu.centers.screen import (
    GROW,
    INFINITY,
    SHRINK,
    Kept,
    Screen,
    lower_bound,
    upper_bound,
)
from gpukm.backends.cpu.jit import as_index, inline, kernel
from gpukm.backends.cpu.simd import (
    LANES,
    TILE,
    bits,
    lane_min,
    load,
    lowest_bit,
    splat,
    store,
    where,
)

_MOST_SINGLY = 6
_MOST_DOUBT = 200_000  # cycles spent on rechecks, less those that the next way would have added
_CYCLES_TO_START_RECHECK = 800
_LONGEST = np.float32(2.0**120)
_LANE_NUMBERS = np.arange(LANES, dtype=np.int32)


@kernel
def scan(
    data: np.ndarray,
    screen: Screen,
    layout: Layout,
    kept: Kept,
    gained: np.ndarray,
    lost: np.ndarray,
    batch: Batch,
) -> None:
    (n, d), labels, bounds = data.shape, kept.labels, kept.bounds
    bounded, ahead = len(gained) > 0, min(1 + 256 // d, TILE)
    used = doubt = n_scored = as_index(0)
    for first in range(0, n, FILTER_ROWS):
        count = as_index(0)
        for row in range(first, min(first + FILTER_ROWS, n)):
            batch.failing[np.uint64(count)] = row
            count += _loosen(bounds, row, gained[np.uint32(labels[row])], lost) if bounded else True

        index = as_index(0)
        while True:
            while index < count and used < len(batch.rows):
                row = as_index(batch.failing[np.uint64(index)])
                own = layout.bound_of[np.uint32(labels[np.uint64(row)])] if bounded else -1
                coming = as_index(batch.failing[np.uint64(index + ahead)])
                admit(data, row, coming, screen, kept, batch, used)
                _mark_failing(bounds, row, own, screen, layout, batch, used)
                index, used = index + 1, used + 1
            is_last = index == count and first + FILTER_ROWS >= n
            if used < len(batch.rows) and not is_last:
                break
            stream = plan_stream(data, kept, batch, used, n_scored)
            n_scored = score_groups(d, screen, layout, batch, used, stream)
            doubt = max(doubt, 0) - (n_scored + used) * (d // 2 if batch.way[0] == CODES else d)
            for slot in range(used):
                rechecked = _settle(data, screen, layout, labels, bounds, batch, slot)
                doubt += min(rechecked, 1) * _CYCLES_TO_START_RECHECK + rechecked * (d // 4 + 20)
            if doubt > _MOST_DOUBT:
                batch.way[0], doubt = min(batch.way[0] + 1, DIFFERENCES), 0
            used = 0
            if is_last:
                break


@inline
def _loosen(bounds: np.ndarray, row: int, gain: np.float32, lost: np.ndarray) -> bool:
    """Allow for the centres' moves. True if another centre may now be as near as the row's own."""
    start = row * bounds.shape[1]
    least = splat(INFINITY, LANES)
    for at in range(0, len(lost), LANES):
        lower = load(bounds, start + at, LANES) * SHRINK - load(lost, at, LANES)
        store(bounds, start + at, lower)
        least = min(lower, least)
    upper = (bounds[np.uint64(row), np.uint64(len(lost))] + gain) * GROW
    bounds[np.uint64(row), np.uint64(len(lost))] = upper
    return bits(~(least > upper)) != 0


@inline
def _mark_failing(
    bounds: np.ndarray, row: int, own: int, screen: Screen, layout: Layout, batch: Batch, slot: int
) -> None:
    """Want the groups whose bounds fail, and the row's own; all of them if it has none yet."""
    for at in range(0, layout.n_lower, LANES):
        store(batch.minima, slot * layout.n_lower + at, splat(INFINITY, LANES))
        failing = (1 << LANES) - 1
        if own < 0:
            store(bounds, row * bounds.shape[1] + at, splat(INFINITY, LANES))
        else:
            lower = load(bounds, row * bounds.shape[1] + at, LANES)
            upper = bounds[np.uint64(row), np.uint64(layout.n_lower)]
            failing = bits(~(lower > upper) | (load(_LANE_NUMBERS, 0, LANES) == own - at))
        if layout.per_center and len(screen.points) == len(screen.labels):
            failing &= (1 << min(len(screen.centers) - at, LANES)) - 1
            rest = failing
            for _ in range(_MOST_SINGLY):
                rest &= rest - 1
            while failing and not rest:  # these few cost less one by one than as a panel
                position = at + lowest_bit(failing)
                score = score_singly(screen, position, batch, slot)
                batch.minima[np.uint64(slot), np.uint64(position)] = score
                failing &= failing - 1
        batch.wanted[np.uint64(at // LANES), np.uint64(slot)] = failing


@inline
def _take_best(batch: Batch, layout: Layout, slot: int) -> tuple[np.float32, int, int]:
    """The best score, its bound and its position. That bound's minimum goes on without it."""
    least, starts = splat(INFINITY, LANES), splat(np.int32(0), LANES)
    for at in range(0, layout.n_lower, LANES):
        minima = load(batch.minima, slot * layout.n_lower + at, LANES)
        least, starts = min(minima, least), where(minima < least, at, starts)
    best, lanes = lane_min(least), load(_LANE_NUMBERS, 0, LANES)
    own = position = as_index(lane_min(where(least == best, starts + lanes, layout.n_lower - 1)))
    rest = INFINITY
    if not layout.per_center:
        at = leaders_at(batch, own, slot)
        scores = load(batch.leaders, at, LANES)
        lane = lowest_bit(bits(scores == best)) & (LANES - 1)
        position = own * layout.span * LANES + lane
        scores = where(lanes == lane, INFINITY, scores)
        if layout.span > 1:
            position += int(batch.leaders[own, slot, 2, lane]) * LANES
            scores = min(scores, load(batch.leaders, at + LANES, LANES))
        rest = lane_min(scores)
    at = slot * layout.n_lower + own - own % LANES
    store(batch.minima, at, where(lanes == own % LANES, rest, load(batch.minima, at, LANES)))
    return best, own, position


@inline
def _settle(
    data: np.ndarray,
    screen: Screen,
    layout: Layout,
    labels: np.ndarray,
    bounds: np.ndarray,
    batch: Batch,
    slot: int,
) -> int:
    """Turn a row's scores into its label and new bounds. Gives the centres rechecked for it."""
    row, direct = as_index(batch.rows[slot]), batch.way[0] == DIFFERENCES
    length = splat(batch.lengths[slot], LANES)
    best, own, position = INFINITY, 0, 0
    if batch.lengths[slot] < _LONGEST:  # otherwise scores may overflow, and all are rechecked
        best, own, position = _take_best(batch, layout, slot)
    if batch.way[0] == CODES:
        steps = batch.steps[np.uint64(slot)] * screen.steps[np.uint64(position)]
        best += np.float32(4) * steps * screen.word_error
    upper = upper_bound(best, length, screen, direct)
    failing = 0
    for at in range(0, layout.n_lower, LANES):
        start = row * bounds.shape[1] + at
        minima = load(batch.minima, slot * layout.n_lower + at, LANES)
        earlier = where(
            load(_LANE_NUMBERS, 0, LANES) == own - at, INFINITY, load(bounds, start, LANES)
        )
        lower = where(minima < INFINITY, lower_bound(minima, length, screen, direct), earlier)
        store(bounds, start, lower)
        failing |= bits(~(lower > upper))
    bounds[np.uint64(row), np.uint64(layout.n_lower)] = lane_min(upper)
    labels[np.uint64(row)] = screen.labels[np.uint64(position)]
    if not failing:
        return 0

    count = _shortlist(bounds, row, own, screen, layout, batch, slot)
    winner = recheck(data, row, screen.centers, batch.candidates, count)
    if winner != labels[row]:
        labels[row], bounds[row, own] = winner, 0
    return count


@inline
def _shortlist(
    bounds: np.ndarray, row: int, own: int, screen: Screen, layout: Layout, batch: Batch, slot: int
) -> int:
    """List the centres that a row's bounds and fresh scores do not rule out, and count them."""
    upper, direct = bounds[row, layout.n_lower], batch.way[0] == DIFFERENCES
    length = splat(batch.lengths[slot], LANES)
    count = 0
    for at in range(0, layout.n_lower, LANES):
        failing = bits(~(load(bounds, row * bounds.shape[1] + at, LANES) > upper))
        failing |= bits(load(_LANE_NUMBERS, 0, LANES) == own - at)
        while failing:
            bound = at + lowest_bit(failing)
            failing &= failing - 1
            first, last, lanes = bound, bound + 1, -1
            if not layout.per_center:
                first, last = bound * layout.span * LANES, (bound + 1) * layout.span * LANES
                if bound < len(batch.leaders) and batch.wanted[at // LANES, slot] >> bound - at & 1:
                    leaders = load(batch.leaders, leaders_at(batch, bound, slot), LANES)
                    lanes = bits(~(lower_bound(leaders, length, screen, direct) > upper))
            for other in range(first, min(last, len(screen.centers))):
                batch.candidates[count] = screen.labels[other]
                count += lanes >> other % LANES & 1
    return count
