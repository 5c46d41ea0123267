"""The float32 screen that shortlists centres, and the proof of how far it can be trusted.

Rows and centres are shifted and scaled by a power of two to y and z, in float32. Let D be their
true scaled distance, u = 2^-24, and g = u times the longest chain of additions. Both ways to
estimate D^2 are within `relative * D^2 + absolute * |y|^2` of it, using |z| <= |y| + D:

- By products, |y|^2 + |z|^2 - 2 y.z errs by at most g (|y| + |z|)^2 <= g (6 |y|^2 + 3 D^2).
- By direct differences, at twice the operations, |y - z|^2 errs by g D^2 in the sum. Rounding the
  inputs moves D by u D + e, with e = 2.2 u |y|, and 2 D e <= D^2 / 2^14 + 2^14 e^2.

A product of 16-bit codes has its own error allowed for, and is then treated as any product.

No other centre enters the bound, so a far outlier does not loosen it. A row that overflows gets an
infinite upper bound, and is rechecked.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gpukm.backends.cpu.centers import codes
from gpukm.backends.cpu.jit import inline, kernel
from gpukm.backends.cpu.simd import (
    LANES,
    aligned,
    convert,
    lane_sum,
    load,
    load_first,
    round_up,
    splat,
    store,
    transpose,
)
from gpukm.backends.cpu.vector import fma

CHAIN = 128  # columns added in one chain; shorter chains keep the bound tight on wide rows
SHRINK = np.float32(1 - 2**-22)  # these two outweigh a rounding of a stored bound
GROW = np.float32(1 + 2**-22)
INFINITY = np.float32(np.inf)
_UNDERFLOW = np.float32(2**-90)
_ORIGIN_TRIPLES = 16


class Screen(NamedTuple):
    centers: np.ndarray  # (k, d) float64, as given
    labels: np.ndarray  # (positions,) int32: the centre at each position of the panels
    points: np.ndarray  # (positions, d padded) float32: z; or scratch, if not asked for
    panels: np.ndarray  # (positions / LANES, d padded, LANES): the same, transposed
    norms: np.ndarray  # (positions,) float32: |z|^2, infinite past the last centre
    padding: np.ndarray  # (positions,) float32: 0, infinite past the last centre
    origin: np.ndarray  # (d padded,) in the rows' dtype
    unit: float
    error: np.float32  # g
    words: np.ndarray  # (positions, words) int32: the codes of z; empty, if not asked for
    word_panels: np.ndarray  # (positions / LANES, words, LANES): the same, transposed
    steps: np.ndarray  # (positions,) float32
    word_error: np.float32


class Kept(NamedTuple):
    """What a scan knows of consecutive rows, and updates."""

    labels: np.ndarray  # (n,) int32
    bounds: np.ndarray  # (n, bounds) float32
    words: np.ndarray  # (n, words) int32: the codes of y; empty where they are not kept
    lengths: np.ndarray  # (n,) float32: |y|^2, NaN until the row is coded; empty likewise


def make_screen(
    data: np.ndarray, centers: np.ndarray, labels: np.ndarray, *, with_points: bool, coded: bool
) -> Screen:
    """The origin depends on the rows alone, so that their codes outlast the centres."""
    n, d = len(labels), centers.shape[1]
    points = aligned((n if with_points or coded else LANES, round_up(d, LANES)), np.float32)
    panels = aligned((n // LANES, round_up(d, LANES), LANES), np.float32)
    norms, origin = np.empty(n, np.float32), np.zeros(round_up(d, LANES), data.dtype)
    largest = float(np.finfo(data.dtype).max)
    unit = _fill(data, centers, labels, points, panels, norms, origin, largest)
    depth = min(d, CHAIN) + d // CHAIN + d // LANES + 20
    padding = np.zeros(n, np.float32)
    padding[len(centers) :] = np.inf
    error = np.float32(1.1 * depth * 2**-24)
    coding = _coded(points, norms) if coded else _NOT_CODED
    return Screen(centers, labels, points, panels, norms, padding, origin, unit, error, *coding)


_NOT_CODED = (
    np.empty((0, 0), np.int32),
    np.empty((0, 0, 0), np.int32),
    np.empty(0, np.float32),
    np.float32(0),
)


def _coded(points: np.ndarray, norms: np.ndarray) -> tuple[Any, Any, Any, Any]:
    n, d = points.shape
    words = aligned((n, codes.word_count(d)), np.int32)
    panels, steps = aligned((n // LANES, words.shape[1], LANES), np.int32), np.empty_like(norms)
    _fill_codes(points, norms, words, panels, steps)
    return words, panels, steps, codes.product_error(d)


@kernel
def _fill_codes(
    points: np.ndarray, norms: np.ndarray, words: np.ndarray, panels: np.ndarray, steps: np.ndarray
) -> None:
    d, width = points.shape[1], words.shape[1]
    for first in range(0, len(points), LANES):
        for position in range(first, first + LANES):
            steps[position] = step = codes.step_of(norms[position])
            store(words, (position + 1) * width - LANES, splat(np.int32(0), LANES))
            codes.encode(points, position * d, d, step, words, position * width)
        for word in range(0, width, LANES):
            at = first * width
            transpose(words, at + word, width, panels, at + word * LANES, LANES)


@inline
def _find_origin(data: np.ndarray, origin: np.ndarray) -> None:
    """A mean of medians of three rows, which a far row does not drag away."""
    n, d = data.shape
    count = min(-(-n // 3), _ORIGIN_TRIPLES)
    for column in range(0, d, LANES):
        total = splat(0.0, LANES)
        for triple in range(count):
            row = triple * n // (3 * count)
            first = load_first(data, row * d + column, d - column, LANES)
            middle = load_first(data, (row + n // 3) * d + column, d - column, LANES)
            last = load_first(data, (row + 2 * n // 3) * d + column, d - column, LANES)
            total += convert(max(min(first, middle), min(max(first, middle), last)), np.float64)
        store(origin, column, convert(total / count, origin))


@kernel
def _fill(
    data: np.ndarray,
    centers: np.ndarray,
    labels: np.ndarray,
    points: np.ndarray,
    panels: np.ndarray,
    norms: np.ndarray,
    origin: np.ndarray,
    largest: float,
) -> float:
    (k, d), width = centers.shape, len(origin)
    _find_origin(data, origin)
    reach = 0.0
    for center in range(k):
        squares = splat(0.0, LANES)
        for column in range(0, d, LANES):
            gap = _from_origin(centers, center, column, origin)
            squares = fma(gap, gap, squares)
        reach = max(reach, lane_sum(squares))
    # In coarse steps, so that the unit of stored bounds rarely changes between iterations.
    exponent = 32 * ((math.frexp(reach)[1] // 2 + 16) // 32)
    unit = min(max(math.ldexp(1.0, -exponent), 1 / largest * 8), largest / 8)
    unit = math.ldexp(1.0, math.frexp(unit)[1] - 1)

    for first in range(0, len(labels), LANES):
        at = first % len(points) * width
        for position in range(first, first + LANES):
            squares = splat(0.0, LANES)
            for column in range(0, d, LANES):
                scaled = _from_origin(centers, labels[position], column, origin) * unit
                squares = fma(scaled, scaled, squares)
                store(points, at + (position - first) * width + column, convert(scaled, np.float32))
            norms[position] = lane_sum(squares) if position < k else np.inf
        for column in range(0, width, LANES):
            transpose(points, at + column, width, panels, first * width + column * LANES, LANES)
    return unit


@inline
def _from_origin(centers: np.ndarray, center: int, column: int, origin: np.ndarray) -> Any:
    d = centers.shape[1]
    values = load_first(centers, center * d + column, d - column, LANES)
    return values - convert(load(origin, column, LANES), np.float64)


def _screened_columns(lanes: int) -> Any:
    @inline
    def screened(data: np.ndarray, row: int, column: int, screen: Screen) -> Any:
        """`lanes` columns of y, with zeros past the end of the row."""
        d = data.shape[1]
        at, left = row * d + column, d - column
        values = load(data, at, lanes) if left >= lanes else load_first(data, at, left, lanes)
        return convert((values - load(screen.origin, column, lanes)) * screen.unit, np.float32)

    return screened


screened_columns, screened_half = _screened_columns(LANES), _screened_columns(LANES // 2)


@inline
def _margins(screen: Screen, direct: bool) -> tuple[np.float32, np.float32, np.float32]:
    """The share of |y|^2 that a score lacks, then the `absolute` and `relative` errors."""
    if direct:
        return np.float32(0), np.float32(5 * 2.0**-34), screen.error + np.float32(2.0**-14)
    return np.float32(1), np.float32(6) * screen.error, np.float32(3) * screen.error


@inline
def lower_bound(score: Any, length: Any, screen: Screen, direct: bool) -> Any:
    """A vector under the distances with these scores, for rows whose |y|^2 is `length`."""
    lacking, absolute, relative = _margins(screen, direct)
    squared = fma(length, lacking, score) - fma(length, absolute, _UNDERFLOW)
    return math.sqrt(max(squared * (np.float32(1) - relative), 0))


@inline
def upper_bound(score: Any, length: Any, screen: Screen, direct: bool) -> Any:
    lacking, absolute, relative = _margins(screen, direct)
    squared = fma(length, lacking, score) + fma(length, absolute, _UNDERFLOW)
    widened = squared * (np.float32(1) / max(np.float32(1) - relative, np.float32(0)))
    return min(math.sqrt(widened), INFINITY)  # NaN becomes infinite
