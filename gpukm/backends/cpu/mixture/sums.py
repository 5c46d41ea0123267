"""Adding a tile's rows to one component's float64 moments. Only lower triangles are kept.

Where few rows count, they are listed and their columns fill the lanes. Where many rows of few
columns do, the strips serve as they are.
"""

from typing import Any

import numpy as np

from gpukm.backends.cpu.jit import inline
from gpukm.backends.cpu.mixture.strips import strip_lanes
from gpukm.backends.cpu.simd import (
    TILE,
    add_products,
    convert,
    lane_sum,
    lanes_of,
    load,
    load_first,
    repeat,
    splat,
    store,
    store_first,
)
from gpukm.backends.cpu.vector import fma


@inline
def _add_to(sums: np.ndarray, offset: int, count: int, values: Any, like: np.ndarray) -> None:
    """Add the first `count` lanes of a 64-byte vector of the dtype of `like`."""
    lanes = lanes_of(like)
    if count >= lanes:
        store(sums, offset, load(sums, offset, lanes) + convert(values, sums))
    else:
        before = load_first(sums, offset, count, lanes)
        store_first(sums, offset, count, before + convert(values, sums))


@inline
def listed_gaps(data: np.ndarray, row: int, column: int, center: Any, like: np.ndarray) -> Any:
    d = data.shape[1]
    return convert(load_first(data, row * d + column, d - column, lanes_of(like)), like) - center


@inline
def add_listed_squares(
    data: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    mean: np.ndarray,
    offsets: np.ndarray,
    squares: np.ndarray,
) -> None:
    d, lanes = len(mean), lanes_of(mean)
    for column in range(0, d, lanes):
        center = load_first(mean, column, d - column, lanes)
        first = second = splat(mean.dtype.type(0), lanes)
        for entry in range(len(rows)):
            gap = listed_gaps(data, rows[entry], column, center, mean)
            weighted = gap * weights[entry]
            first, second = first + weighted, fma(weighted, gap, second)
        _add_to(offsets, column, d - column, first, mean)
        _add_to(squares, column, d - column, second, mean)


@inline
def add_listed_offsets(
    data: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    mean: np.ndarray,
    offsets: np.ndarray,
    panels: np.ndarray,
    by_row: bool,
) -> None:
    """Also fills `panels`, (2, column groups, entries, lanes), with the differences and their
    weighted form; or, `by_row`, adds each weighted difference to its row's place in the second.
    """
    d, lanes = len(mean), lanes_of(mean)
    for column in range(0, d, lanes):
        center = load_first(mean, column, d - column, lanes)
        plain, weighted = panels[0, column // lanes], panels[1, column // lanes]
        total = splat(mean.dtype.type(0), lanes)
        for entry in range(len(rows)):
            gap = listed_gaps(data, rows[entry], column, center, mean)
            share = gap * weights[entry]
            total += share
            if by_row:
                place = rows[entry] * lanes
                store(weighted, place, load(weighted, place, lanes) + share)
            else:
                store(plain, entry * lanes, gap)
                store(weighted, entry * lanes, share)
        _add_to(offsets, column, d - column, total, mean)


@inline
def add_outer_products(panels: np.ndarray, count: int, scatter: np.ndarray) -> None:
    """scatter[i, j] += sum of weighted[i] * plain[j] over the first `count` entries, for j <= i."""
    d, lanes = len(scatter), lanes_of(panels)
    for top in range(0, d, TILE):
        weighted = panels[1, top // lanes]
        for column in range(0, top + 1, lanes):
            plain = panels[0, column // lanes]
            tile = repeat(splat(panels.dtype.type(0), lanes), TILE)
            for place in range(0, count * lanes, lanes):
                tile = add_products(
                    tile, load(plain, place, lanes), weighted, place + top % lanes, 1
                )
            for line in range(min(TILE, d - top)):
                _add_to(scatter, (top + line) * d + column, d - column, tile[line], panels)


@inline
def _gap(strips: np.ndarray, strip: int, mean: np.ndarray, column: int) -> Any:
    lanes = strip_lanes(strips)
    return load(strips, (strip * strips.shape[1] + column) * lanes, lanes) - mean[column]


@inline
def add_strip_moments(
    strips: np.ndarray,
    weights: np.ndarray,
    mean: np.ndarray,
    offsets: np.ndarray,
    scatter: np.ndarray,
) -> None:
    """`scatter` is (d, d), or (1, d) for the diagonal alone."""
    lanes, full = strip_lanes(strips), len(scatter) > 1
    zero = splat(mean.dtype.type(0), lanes)
    for line in range(len(mean)):
        first = second = zero
        for strip in range(len(strips)):
            gap = _gap(strips, strip, mean, line)
            weighted = gap * load(weights, strip * lanes, lanes)
            first, second = first + weighted, fma(weighted, gap, second)
        offsets[line] += lane_sum(first)
        scatter[line * full, line] += lane_sum(second)
        for column in range(0, line * full, 2):
            first = second = zero
            for strip in range(len(strips)):
                weighted = _gap(strips, strip, mean, line) * load(weights, strip * lanes, lanes)
                first = fma(weighted, _gap(strips, strip, mean, column), first)
                second = fma(weighted, _gap(strips, strip, mean, column + 1), second)
            scatter[line, column] += lane_sum(first)
            if column + 1 < line:
                scatter[line, column + 1] += lane_sum(second)
