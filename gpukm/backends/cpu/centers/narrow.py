"""The scan for narrow rows: rows in the lanes, against every centre, with one bound per row.

A row's slack is how much farther its second centre is than its first. Each move of the centres
uses some up, and the row is not looked at again until none is left (Hamerly's bound).
"""

from typing import Any

import numpy as np

from gpukm.backends.cpu.centers.exact import recheck
from gpukm.backends.cpu.centers.screen import (
    GROW,
    INFINITY,
    SHRINK,
    Kept,
    Screen,
    lower_bound,
    screened_columns,
    screened_half,
    upper_bound,
)
from gpukm.backends.cpu.jit import as_index, inline, kernel
from gpukm.backends.cpu.simd import (
    LANES,
    TILE,
    add_products,
    add_squared_gaps,
    aligned,
    bits,
    load,
    lowest_bit,
    prefetch,
    repeat,
    round_up,
    splat,
    store,
    transpose,
    where,
)
from gpukm.backends.cpu.vector import fma

_BLOCK = 2048


class NarrowScan:
    is_coded = False

    def __init__(self, k: int) -> None:
        self.order = np.minimum(np.arange(round_up(k, LANES), dtype=np.int32), k - 1)
        self.n_bounds = 1
        self.direct = False

    def losses(self, drifts: np.ndarray) -> tuple[np.ndarray, ...]:
        """The slack that each cluster's rows lose: its own drift and the largest other one."""
        farthest = drifts.argmax()
        losses = drifts + drifts[farthest]
        losses[farthest] = np.sort(drifts)[-2:].sum()
        return (losses * GROW,)

    def run(
        self,
        data: np.ndarray,
        screen: Screen,
        kept: Kept,
        losses: tuple[np.ndarray, ...] | None,
        spare: list[Any],
    ) -> None:
        """Update `kept`, whose labels and bounds are read only if there are `losses`."""
        try:
            waiting, tile = spare.pop()
        except IndexError:
            waiting = np.empty(_BLOCK + 4 * LANES, np.int32)
            tile = aligned((len(screen.origin) + 1, LANES), np.float32)
        lost = screen.norms[:0] if losses is None else losses[0]
        labels, slack = kept.labels, kept.bounds.reshape(-1)
        self.direct |= _scan(data, screen, labels, slack, lost, waiting, tile, self.direct)
        spare.append((waiting, tile))


@kernel
def _scan(
    data: np.ndarray,
    screen: Screen,
    labels: np.ndarray,
    slack: np.ndarray,
    losses: np.ndarray,
    waiting: np.ndarray,
    tile: np.ndarray,
    direct: bool,
) -> bool:
    """Gives whether products decided so few tiles that it went `direct` for good."""
    n, d = data.shape
    doubt = 0
    slack_row, winners_at = np.uint64(len(screen.origin)), _BLOCK + 3 * LANES
    for first in range(0, n, _BLOCK):
        count = min(_BLOCK, n - first)
        if len(losses):
            count = _out_of_slack(labels, slack, losses, first, first + count, waiting)
        else:
            for index in range(count):
                waiting[index] = first + index
        for index in range(count, count + 3 * LANES):
            waiting[np.uint64(index)] = first

        for start in range(0, count, LANES):
            _fill_tile(data, waiting, start, screen, tile)
            filled = min(LANES, count - start)
            directly = direct
            while True:
                winners, left = _best_two(tile, d, screen, directly)
                close = bits(~(left > 0)) & ((1 << filled) - 1)
                if directly or not close:
                    break
                directly = True
            doubt = doubt + 3 if directly else max(doubt - 1, 0)
            direct |= doubt > 24
            store(waiting, winners_at, winners)
            store(tile, len(screen.origin) * LANES, left)
            for lane in range(filled):
                at = np.uint64(waiting[np.uint64(start + lane)])
                labels[at] = waiting[winners_at + lane]
                slack[at] = tile[slack_row, lane]
            while close:
                row = waiting[start + lowest_bit(close)]
                labels[row] = recheck(
                    data, as_index(row), screen.centers, screen.labels, len(screen.centers)
                )
                close &= close - 1
    return direct


@inline
def _out_of_slack(
    labels: np.ndarray,
    slack: np.ndarray,
    losses: np.ndarray,
    start: int,
    stop: int,
    out: np.ndarray,
) -> int:
    count = 0
    for index in range(start, stop):  # without a branch, which would be mispredicted
        row = np.uint64(index)
        left = slack[row] * SHRINK - losses[np.uint32(labels[row])]
        slack[row] = left
        out[np.uint64(count)] = index
        count += not left > 0
    return count


@inline
def _fill_tile(
    data: np.ndarray, waiting: np.ndarray, start: int, screen: Screen, tile: np.ndarray
) -> None:
    """Put `LANES` waiting rows in the lanes, a column to a vector, and fetch the next ones."""
    d = data.shape[1]
    for column in range(0, d, LANES):
        for lane in range(LANES):
            row, at = waiting[np.uint64(start + lane)], (column + lane) * LANES
            if d - column > LANES // 2:
                store(tile, at, screened_columns(data, row, column, screen))
            else:
                store(tile, at, screened_half(data, row, column, screen))
            prefetch(data, waiting[np.uint64(start + lane + 2 * LANES)] * d + column)
        transpose(tile, column * LANES, LANES, tile, column * LANES, LANES)


@inline
def _best_two(tile: np.ndarray, d: int, screen: Screen, direct: bool) -> tuple[Any, Any]:
    """For the rows in the transposed tile: the best centre and the slack."""
    zero = splat(np.float32(0), LANES)
    length = zero
    for column in range(d):
        values = load(tile, column * LANES, LANES)
        length = fma(values, values, length)
    best = second = splat(INFINITY, LANES)
    winners = splat(np.int32(0), LANES)
    for first in range(0, len(screen.centers), TILE):
        at = (first // LANES) * screen.panels.shape[1] * LANES + first % LANES
        starts = screen.padding if direct else screen.norms
        scores = add_products(repeat(-zero, TILE), zero + 1, starts, first, 1)
        if direct:
            for column in range(d):
                values = load(tile, column * LANES, LANES)
                scores = add_squared_gaps(scores, values, screen.panels, at + column * LANES, 1)
        else:
            for column in range(d):
                values = load(tile, column * LANES, LANES) * -2
                scores = add_products(scores, values, screen.panels, at + column * LANES, 1)
        for index, score in enumerate(scores):
            winners = where(score < best, screen.labels[np.uint64(first + index)], winners)
            second = min(max(score, best), second)
            best = min(score, best)
    lower = lower_bound(second, length, screen, direct)
    return winners, lower - upper_bound(best, length, screen, direct)
