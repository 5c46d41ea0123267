"""Distances by direct differences: points lie in lanes, and rows are read where they are.

A pair costs a subtraction and a multiply-add per column, and nothing cancels.
"""

import math
from typing import Any

import numpy as np

from gpukm.backends.cpu import simd
from gpukm.backends.cpu.jit import inline, kernel
from gpukm.backends.cpu.simd import (
    TILE,
    add_absolute_gaps,
    lanes_of,
    load,
    splat,
    store,
    store_first,
)
from gpukm.protocols.metrics import METRICS

EUCLIDEAN, MANHATTAN, COSINE = map(METRICS.index, ("euclidean", "manhattan", "cosine"))

# Two vectors of points halve the loads per multiply-add, where there are registers for them.
PANEL_BYTES = 128 if TILE == 8 else 64
panel_lanes = simd.lane_counter(PANEL_BYTES)
_SHORT_ROW = 16


@kernel
def copy_transposed(
    source: np.ndarray, start: int, height: int, width: int, target: np.ndarray, to: int
) -> None:
    """Transpose the `height` x `width` block at one flat offset into the block at another."""
    side = lanes_of(source)
    stride, step = source.shape[1], target.shape[1]
    tall, wide = height - height % side, width - width % side
    for column in range(0, wide, side):
        for row in range(0, tall, side):
            corner = start + row * stride + column
            simd.transpose(source, corner, stride, target, to + column * step + row, step)
    for row in range(height):
        for column in range(wide if row < tall else 0, width):
            store(target, to + column * step + row, load(source, start + row * stride + column, 1))


@kernel
def pack(points: np.ndarray, first: int, count: int, panels: np.ndarray) -> None:
    """Lay points out as panels of d vectors each. Spare lanes repeat the last point."""
    d, lanes = points.shape[1], panel_lanes(points)
    for done in range(0, count, lanes):
        filled = min(lanes, count - done)
        copy_transposed(points, (first + done) * d, filled, d, panels, done * d)
        for column in range(done // lanes * d, (done // lanes + 1) * d if filled < lanes else 0):
            for lane in range(filled, lanes):
                panels[column, lane] = panels[column, filled - 1]


def _panel_writer(lanes_for: Any) -> Any:
    @inline
    def write(
        rows: np.ndarray,
        row: int,
        height: int,
        panels: np.ndarray,
        point: int,
        count: int,
        metric: int,
        out: np.ndarray,
        at: int,
    ) -> tuple[float, float]:
        """The distances from a tile of rows, or from a lone row, to `count` points of a panel."""
        d, lanes = rows.shape[1], lanes_for(rows)
        stride = d if height > 1 else 0
        start = point * d - point % panel_lanes(rows) * (d - 1)
        tile = simd.repeat(splat(rows.dtype.type(0), lanes), TILE)
        if metric == MANHATTAN:
            for column in range(d):
                values = load(panels, start + column * panel_lanes(rows), lanes)
                tile = add_absolute_gaps(tile, values, rows, row * d + column, stride)
        else:
            for column in range(d):
                values = load(panels, start + column * panel_lanes(rows), lanes)
                tile = simd.add_squared_gaps(tile, values, rows, row * d + column, stride)
        step = out.shape[1] if height > 1 else 0
        low = high = tile[0]
        if metric == EUCLIDEAN:
            for index in range(TILE):
                low, high = min(low, tile[index]), max(high, tile[index])
                store_some(out, at + index * step, count, lanes, math.sqrt(tile[index]))
        else:
            factor = 0.5 if metric == COSINE else 1.0
            for index in range(TILE):
                store_some(out, at + index * step, count, lanes, tile[index] * factor)
        return simd.lane_min(low), simd.lane_max(high)

    return write


@inline
def store_some(out: np.ndarray, at: int, count: int, lanes: int, values: Any) -> None:
    if count >= lanes:
        store(out, at, values)
    else:
        store_first(out, at, count, values)


_write_panel, _write_half_panel = _panel_writer(panel_lanes), _panel_writer(lanes_of)


@kernel
def fill(
    rows: np.ndarray,
    panels: np.ndarray,
    count: int,
    metric: int,
    out: np.ndarray,
    at: int,
) -> tuple[float, float]:
    """Write the distances from rows to packed points, from the flat offset `at` of `out` on.

    Under the Euclidean metric, returns the least and the greatest square.
    """
    least, greatest = rows.dtype.type(np.inf), rows.dtype.type(0)
    # In short rows the roots dominate, and those of a small tile overlap the next tile's sums.
    step = (
        lanes_of(rows) if metric == EUCLIDEAN and rows.shape[1] <= _SHORT_ROW else panel_lanes(rows)
    )
    row = np.intp(0)
    while row < len(rows):
        height = TILE if len(rows) - row >= TILE else 1
        for point in range(0, count, step):
            left, to = count - point, at + row * out.shape[1] + point
            if min(left, step) > lanes_of(rows):
                low, high = _write_panel(rows, row, height, panels, point, left, metric, out, to)
            else:
                low, high = _write_half_panel(
                    rows, row, height, panels, point, left, metric, out, to
                )
            least, greatest = min(least, low), max(greatest, high)
        row += height
    return least, greatest


@kernel
def squares_fit(values: np.ndarray) -> bool:
    """Whether float32 holds the sums of squared gaps between such values, with all their digits."""
    outside = 0
    for index in range(values.size):
        size = abs(values[index])
        outside += (size > np.float32(2.0**48)) | ((size < np.float32(2.0**-39)) & (size != 0))
    return outside == 0
