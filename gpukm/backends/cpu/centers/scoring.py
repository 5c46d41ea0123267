"""Scoring a batch of rows against panels of centres, or against one centre."""

from typing import Any

import numpy as np

from gpukm.backends.cpu.centers.batch import (
    CODES,
    DIFFERENCES,
    Batch,
    Layout,
    has_codes,
    leaders_at,
)
from gpukm.backends.cpu.centers.codes import add_word_products, word_products
from gpukm.backends.cpu.centers.screen import (
    CHAIN,
    INFINITY,
    Kept,
    Screen,
)
from gpukm.backends.cpu.jit import as_index, inline
from gpukm.backends.cpu.simd import (
    LANES,
    TILE,
    add_products,
    add_squared_gaps,
    convert,
    fetch_later,
    lane_min,
    lane_sum,
    load,
    offsets,
    repeat,
    splat,
    store,
    where,
)
from gpukm.backends.cpu.vector import fma


@inline
def score_groups(
    d: int, screen: Screen, layout: Layout, batch: Batch, used: int, stream: tuple[int, int]
) -> int:
    """Score each group for the slots that want it, and give the number of panels scored."""
    n_scored, (coming, pace) = 0, stream
    for group in range(len(batch.leaders)):
        word = np.uint64(group if layout.per_center else group // LANES)
        mask = -1 if layout.per_center else 1 << group % LANES
        count = 0
        for slot in range(used):
            batch.queue[np.uint64(count)] = slot
            count += batch.wanted[word, slot] & mask != 0
        first = group * layout.span
        for panel in range(first, min(first + layout.span, len(screen.panels))):
            for start in range(0, count, TILE):
                if batch.way[0] == CODES:
                    coming = _score_codes(d, screen, panel, batch, start, coming, pace)
                else:
                    coming = _score(d, screen, panel, batch, start, coming, pace)
                for index in range(min(TILE, count - start)):
                    slot = batch.queue[np.uint64(start + index)]
                    _note(batch, layout, as_index(slot), index, group, panel - first)
            n_scored += count
    return n_scored


@inline
def plan_stream(
    data: np.ndarray, kept: Kept, batch: Batch, used: int, n_scored: int
) -> tuple[int, int]:
    """Where the next batch lies, and the bytes of it to fetch at each step of scoring this one.

    That hides the wait for memory. This batch is taken to score `n_scored` panels, like the last.
    """
    following = as_index(batch.rows[used - 1]) + 1 if used else len(data)
    if following >= len(data) or following - batch.rows[0] > 2 * used:
        return as_index(data.ctypes.data), 0
    start, size = as_index(data.ctypes.data), data.strides[0]
    if has_codes(kept, following, batch):
        start, size = as_index(kept.words.ctypes.data), kept.words.strides[0]
    per_tile = (data.shape[1] + 1) // 2 if batch.way[0] == CODES else data.shape[1]
    n_steps = max(n_scored, used) * per_tile
    return start + following * size, min((following - batch.rows[0]) * size * TILE // n_steps, 64)


@inline
def _score_codes(
    d: int, screen: Screen, panel: int, batch: Batch, queued_at: int, coming: int, pace: int
) -> int:
    rows = offsets(batch.queue, queued_at, batch.words.shape[1], TILE)
    base = panel * screen.word_panels.shape[1] * LANES
    tile = repeat(splat(np.int32(0), LANES), TILE)
    for word in range((d + 1) // 2):
        centers = load(screen.word_panels, base + word * LANES, LANES)
        tile = add_word_products(tile, centers, batch.words, word, rows)
        fetch_later(coming + word * pace)
    norms, steps = (
        load(screen.norms, panel * LANES, LANES),
        load(screen.steps, panel * LANES, LANES),
    )
    for index, products in enumerate(tile):
        step = batch.steps[np.uint64(batch.queue[np.uint64(queued_at + index)])]
        scores = _least_score(convert(products, np.float32), steps * step, norms, screen)
        store(batch.scores, index * LANES, scores)
    return coming + (d + 1) // 2 * pace


@inline
def _score(
    d: int, screen: Screen, panel: int, batch: Batch, queued_at: int, coming: int, pace: int
) -> int:
    """Score a panel of centres against a tile of queued rows."""
    rows = offsets(batch.queue, queued_at, batch.values.shape[1], TILE)
    base = panel * screen.panels.shape[1] * LANES
    direct = batch.way[0] == DIFFERENCES
    tile = repeat(load(screen.padding if direct else screen.norms, panel * LANES, LANES), TILE)
    for first in range(0, d, CHAIN):
        last = min(first + CHAIN, d)
        if direct:
            for column in range(first, last):
                centers = load(screen.panels, base + column * LANES, LANES)
                tile = add_squared_gaps(tile, centers, batch.values, column, rows)
        else:
            for column in range(first, last):
                centers = load(screen.panels, base + column * LANES, LANES)
                tile = add_products(tile, centers, batch.values, column, rows)
                fetch_later(coming + column * pace)
        for index, part in enumerate(tile):
            total = part + load(batch.scores, index * LANES, LANES) if first else part
            store(batch.scores, index * LANES, total)
        tile = repeat(splat(np.float32(0), LANES), TILE)
    return coming + d * pace


@inline
def score_singly(screen: Screen, position: int, batch: Batch, slot: int) -> np.float32:
    if batch.way[0] == CODES:
        count = screen.words.shape[1]
        a = b = c = splat(np.int32(0), LANES)  # sums take turns, which hides their latency
        for word in range(0, count, LANES):
            ours = load(batch.words, slot * batch.words.shape[1] + word, LANES)
            theirs = load(screen.words, position * count + word, LANES)
            a, b, c = b, c, word_products(ours, theirs, a)
        steps = batch.steps[np.uint64(slot)] * screen.steps[np.uint64(position)]
        product = np.float32(lane_sum(a + b + c))
        return _least_score(product, steps, screen.norms[np.uint64(position)], screen)
    width, direct = len(screen.origin), batch.way[0] == DIFFERENCES
    row, center = slot * batch.values.shape[1], position * width
    even = odd = splat(np.float32(0), LANES)
    for column in range(0, width, LANES):
        y, z = load(batch.values, row + column, LANES), load(screen.points, center + column, LANES)
        even, odd = odd, fma(y - z, y - z, even) if direct else fma(y, z, even)
    return lane_sum(even + odd) + (screen.padding if direct else screen.norms)[np.uint64(position)]


@inline
def _least_score(products: Any, steps: Any, norms: Any, screen: Screen) -> Any:
    """The least that products of codes allow. The most is 4 * steps * word_error higher."""
    return norms - (products + screen.word_error) * (steps + steps)


@inline
def _note(batch: Batch, layout: Layout, slot: int, index: int, group: int, panel: int) -> None:
    """Take in one row's scores for a group's `panel`-th panel."""
    scores = load(batch.scores, index * LANES, LANES)
    if layout.per_center:
        store(batch.minima, slot * layout.n_lower + group * LANES, scores)
        return
    at = leaders_at(batch, group, slot)
    if layout.span > 1:
        second, panels = splat(INFINITY, LANES), splat(np.float32(0), LANES)
        if panel:
            best = load(batch.leaders, at, LANES)
            second = min(max(scores, best), load(batch.leaders, at + LANES, LANES))
            panels = where(scores < best, panel, load(batch.leaders, at + 2 * LANES, LANES))
            scores = min(scores, best)
        store(batch.leaders, at + LANES, second)
        store(batch.leaders, at + 2 * LANES, panels)
    store(batch.leaders, at, scores)
    batch.minima[np.uint64(slot), np.uint64(group)] = lane_min(scores)
