"""A batch of rows in the grouped scan: its scratch space, and how rows enter it."""

from typing import NamedTuple

import numpy as np

from gpukm.backends.cpu.centers.codes import encode, step_of
from gpukm.backends.cpu.centers.screen import (
    Kept,
    Screen,
    screened_columns,
)
from gpukm.backends.cpu.jit import as_index, inline
from gpukm.backends.cpu.simd import (
    LANES,
    lane_sum,
    load,
    prefetch,
    splat,
    store,
)
from gpukm.backends.cpu.vector import fma

# How scores are computed. Each way is slower than the last, and leaves fewer close calls.
CODES, PRODUCTS, DIFFERENCES = range(3)

FILTER_ROWS = 512


class Layout(NamedTuple):
    bound_of: np.ndarray  # (k,) int32: the lower bound that covers each centre
    span: int  # panels in a group
    per_center: bool
    n_lower: int  # lower bounds per row, in whole vectors; the upper bound follows them


class Batch(NamedTuple):
    """Scratch space for the rows that are being scanned together, each in a slot."""

    rows: np.ndarray  # (slots,) int32
    values: np.ndarray  # (slots, stride) float32: y, or -2 y for products
    lengths: np.ndarray  # (slots,) |y|^2
    wanted: np.ndarray  # (n_lower / LANES, slots) uint16: a bit for each bound that failed
    minima: np.ndarray  # (slots, n_lower) the best score under each lower bound
    # (groups, slots, 1 or 3, LANES) by lane: the best score and, in a group of several panels,
    # the second best and the panel of the best
    leaders: np.ndarray
    queue: np.ndarray  # (slots + TILE,) int32: the slots that want the current group
    scores: np.ndarray  # (TILE, LANES)
    failing: np.ndarray  # (FILTER_ROWS + TILE,) int32: rows that wait for a slot
    candidates: np.ndarray  # (positions,) int32: centres to recheck
    words: np.ndarray  # (slots, words + LANES) int32: the codes of y
    steps: np.ndarray  # (slots + TILE,) float32
    way: np.ndarray  # (1,) int64


@inline
def leaders_at(batch: Batch, group: int, slot: int) -> int:
    return (group * batch.leaders.shape[1] + slot) * batch.leaders.shape[2] * LANES


@inline
def admit(
    data: np.ndarray, row: int, coming: int, screen: Screen, kept: Kept, batch: Batch, slot: int
) -> None:
    """Put a row in a slot, in the form that scoring needs, and start fetching a `coming` one."""
    if has_codes(kept, row, batch):
        _admit_coded(kept.words, kept.lengths, row, coming, batch, slot)
        return
    _admit_values(data, row, coming, screen, batch, slot)
    if batch.way[0] == CODES:
        _encode(data.shape[1], row, kept.words, kept.lengths, batch, slot)


@inline
def has_codes(kept: Kept, row: int, batch: Batch) -> bool:
    return batch.way[0] == CODES and len(kept.lengths) > 0 and kept.lengths[np.uint64(row)] >= 0


@inline
def _admit_values(
    data: np.ndarray, row: int, coming: int, screen: Screen, batch: Batch, slot: int
) -> None:
    squares = splat(np.float32(0), LANES)
    factor = np.float32(-2 if batch.way[0] == PRODUCTS else 1)
    at = 0 if batch.way[0] == CODES else slot * batch.values.shape[1]  # soon to be coded
    for column in range(0, data.shape[1], LANES):
        prefetch(data, coming * data.shape[1] + column)
        values = screened_columns(data, row, column, screen)
        store(batch.values, at + column, values * factor)
        squares = fma(values, values, squares)
    batch.rows[np.uint64(slot)], batch.lengths[np.uint64(slot)] = row, lane_sum(squares)


@inline
def _encode(
    d: int, row: int, words: np.ndarray, lengths: np.ndarray, batch: Batch, slot: int
) -> None:
    length, at = batch.lengths[np.uint64(slot)], slot * batch.words.shape[1]
    batch.steps[np.uint64(slot)] = step = step_of(length)
    encode(batch.values, as_index(0), d, step, batch.words, at)
    if len(lengths):
        lengths[np.uint64(row)] = length
        for word in range(0, words.shape[1], LANES):
            store(words, row * words.shape[1] + word, load(batch.words, at + word, LANES))


@inline
def _admit_coded(
    words: np.ndarray, lengths: np.ndarray, row: int, coming: int, batch: Batch, slot: int
) -> None:
    width, at = words.shape[1], slot * batch.words.shape[1]
    for word in range(0, width, LANES):
        prefetch(words, coming * width + word)
        store(batch.words, at + word, load(words, row * width + word, LANES))
    batch.rows[np.uint64(slot)], batch.lengths[np.uint64(slot)] = row, lengths[np.uint64(row)]
    batch.steps[np.uint64(slot)] = step_of(lengths[np.uint64(row)])
