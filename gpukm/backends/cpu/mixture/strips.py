"""Strips: as many rows, one to a lane, as fill a quarter of a register tile; and their exp and log.

A tile holds its rows as (strips, columns, lanes), so that a kernel reads a strip front to back.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from gpukm.backends.cpu.jit import inline
from gpukm.backends.cpu.simd import TILE, lane_counter, lanes_of, transpose
from gpukm.backends.cpu.vector import emit_fma

STRIP_BYTES = 256 if TILE == 8 else 64
strip_lanes = lane_counter(STRIP_BYTES)


@inline
def fill_strip(data: np.ndarray, first: int, strip: np.ndarray) -> None:
    """Transpose the rows from `first` on. Lanes past the last row repeat it."""
    n, d = data.shape
    lanes, side = strip_lanes(data), lanes_of(data)
    done = 0
    if (first + lanes) * d + side <= n * d:  # a square may read on into the next row
        while d - done > 3:
            for lane in range(0, lanes, side):
                transpose(data, (first + lane) * d + done, d, strip, done * lanes + lane, lanes)
            done += side
    for column in range(done, d):
        for lane in range(lanes):
            strip[column, lane] = data[min(first + lane, n - 1), column]


class _Floats:
    """Constants and bit patterns for one vector type."""

    def __init__(self, context: Any, builder: Any, vector: Any) -> None:
        self.builder, self.double = builder, vector.dtype.bitwidth == 64
        self.floats = context.get_value_type(vector)
        self.integers = ir.VectorType(ir.IntType(vector.dtype.bitwidth), vector.lanes)
        self.fraction_bits, self.bias = (52, 1023) if self.double else (23, 127)

    def real(self, value: float) -> Any:
        return ir.Constant(self.floats, [value] * self.floats.count)

    def whole(self, value: int) -> Any:
        return ir.Constant(self.integers, [value] * self.floats.count)

    def polynomial(self, at: Any, coefficients: list[float]) -> Any:
        total = self.real(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = emit_fma(self.builder, total, at, self.real(coefficient))
        return total


@intrinsic
def exp(typing: Any, value: Any) -> Any:
    """To a few units in the last place where the result is a normal number; garbage elsewhere."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = _Floats(context, builder, value)
        # Adding this rounds to an integer, and leaves the biased exponent in the lowest bits.
        rounder = kind.real(1.5 * 2.0**kind.fraction_bits + kind.bias)
        shifted = emit_fma(builder, values[0], kind.real(1 / math.log(2)), rounder)
        power = builder.fsub(shifted, rounder)
        rest = emit_fma(builder, power, kind.real(-math.log(2)), values[0])
        series = [1 / math.factorial(order) for order in range(13 if kind.double else 7)]
        scale = builder.shl(builder.bitcast(shifted, kind.integers), kind.whole(kind.fraction_bits))
        return builder.fmul(kind.polynomial(rest, series), builder.bitcast(scale, kind.floats))

    return value(value), generate


@intrinsic
def log(typing: Any, value: Any) -> Any:
    """For positive normal numbers, through log m = 2 atanh((m - 1) / (m + 1)) with m near 1."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = _Floats(context, builder, value)
        raw, shift = builder.bitcast(values[0], kind.integers), kind.whole(kind.fraction_bits)
        lowest = builder.bitcast(kind.real(math.sqrt(0.5)), kind.integers)
        power = builder.ashr(builder.sub(raw, lowest), shift)
        near_one = builder.bitcast(builder.sub(raw, builder.shl(power, shift)), kind.floats)
        one = kind.real(1.0)
        ratio = builder.fdiv(builder.fsub(near_one, one), builder.fadd(near_one, one))
        series = [2 / (2 * order + 1) for order in range(11 if kind.double else 5)]
        rest = builder.fmul(ratio, kind.polynomial(builder.fmul(ratio, ratio), series))
        return emit_fma(builder, builder.sitofp(power, kind.floats), kind.real(math.log(2)), rest)

    return value(value), generate
