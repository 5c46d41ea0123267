"""Scaling rows to unit length, on all cores."""

import math

import numpy as np

from gpukm.backends.cpu import pool, simd
from gpukm.backends.cpu.jit import inline, kernel
from gpukm.backends.cpu.simd import DOUBLE_LANES
from gpukm.backends.cpu.vector import fma
from gpukm.protocols import BadValueError

_VALUES_PER_TASK = 1 << 18
_TINY_SQUARE, _BOOST = 2.0**-900, 2.0**600


@inline
def _squared_length(rows: np.ndarray, row: int, boost: float) -> float:
    d = rows.shape[1]
    whole, total = d - d % DOUBLE_LANES, 0.0
    if whole:
        sums = simd.splat(0.0, DOUBLE_LANES)
        for column in range(0, whole, DOUBLE_LANES):
            lanes = (
                simd.convert(simd.load(rows, row * d + column, DOUBLE_LANES), np.float64) * boost
            )
            sums = fma(lanes, lanes, sums)
        total = simd.lane_sum(sums)
    for column in range(whole, d):
        total += (rows[row, column] * boost) ** 2
    return total


@kernel
def _scale(rows: np.ndarray, out: np.ndarray) -> int:
    """Returns the first row of zeros, or -1."""
    for row in range(len(rows)):
        boost, square = 1.0, _squared_length(rows, row, 1.0)
        if square < _TINY_SQUARE:  # its terms may have vanished
            boost, square = _BOOST, _squared_length(rows, row, _BOOST)
        if square == 0:
            return row
        length = math.sqrt(square)
        for column in range(rows.shape[1]):
            out[row, column] = rows[row, column] * boost / length
    return -1


def scale_to_unit(rows: np.ndarray) -> np.ndarray:
    out = np.empty_like(rows)
    spans = pool.spans(len(rows), max(1, _VALUES_PER_TASK // rows.shape[1]))
    zeros = pool.run(lambda span: _scale(rows[span], out[span]), spans)
    for span, zero in zip(spans, zeros, strict=True):
        if zero >= 0:
            raise BadValueError(span.start + zero, None, 0.0)
    return out
