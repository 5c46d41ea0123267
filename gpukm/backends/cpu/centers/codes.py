"""Rows and centres as 16-bit integers, which halve the operations and memory of products.

A vector y is stretched to length `_LENGTH` and rounded, so that y = step * (code + rounding), with
|rounding| <= h = sqrt(d) / 2. By Cauchy and Schwarz, the product of two codes fits in 32 bits, and
is within h (2 * `_LENGTH` + h) of the product of the stretched vectors. Codes lie two to a word.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpukm.backends.cpu.jit import inline
from gpukm.backends.cpu.simd import FEATURES, LANES, load, round_up, store, tile_update
from gpukm.backends.cpu.vector import INT32, VectorType, call, fma, shuffle

CODES_PAY = "+avx2" in FEATURES  # other processors multiply floats at least as quickly

_LENGTH = 32_000  # leaves 2% below 2^15 for the error of a float32 length
_SHORTEST, _LONGEST = np.float32(2.0**-80), np.finfo(np.float32).max  # squared lengths
_ROUNDER = np.float32(1.5 * 2**23)  # adding it leaves the nearest integer in the lowest bits


def word_count(d: int) -> int:
    """In whole vectors."""
    return round_up(d, 2 * LANES) // 2


def product_error(d: int) -> np.float32:
    rounding = math.sqrt(d) / 2
    return np.float32(rounding * (2 * 2**15 + rounding))


@inline
def step_of(length: np.float32) -> np.float32:
    """From the squared length. Where that is infinite, so is the score, or it goes unused."""
    return np.sqrt(min(max(length, _SHORTEST), _LONGEST)) * np.float32(1 / _LENGTH)


@inline
def encode(values: np.ndarray, at: int, d: int, step: np.float32, words: Any, to: int) -> None:
    """Both sides are flat offsets. The float32 values are padded with zeros to whole vectors."""
    stretch = np.float32(1) / step
    for column in range(0, d, LANES):
        rounded = fma(load(values, at + column, LANES), stretch, _ROUNDER)
        store(words, to + column // 2, _low_halves(rounded))


@intrinsic
def _low_halves(typing: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        whole = builder.bitcast(values[0], ir.VectorType(INT32, LANES))
        halves = builder.trunc(whole, ir.VectorType(ir.IntType(16), LANES))
        return builder.bitcast(halves, ir.VectorType(INT32, LANES // 2))

    return VectorType(types.int32, LANES // 2)(value), generate


def _emit_word_products(builder: Any, left: Any, right: Any, total: Any) -> Any:
    """Add to each lane the products of its two codes on either side."""
    codes = ir.VectorType(ir.IntType(16), 2 * LANES)
    sides = [builder.bitcast(side, codes) for side in (left, right)]
    lanes = list(range(2 * LANES))

    def part(picks: list[int]) -> list[Any]:
        return [shuffle(builder, side, side, picks) for side in sides]

    if "+avx512bw" in FEATURES:
        return builder.add(total, call(builder, "llvm.x86.avx512.pmaddw.d.512", total.type, sides))
    if CODES_PAY:
        half = ir.VectorType(INT32, LANES // 2)
        low = call(builder, "llvm.x86.avx2.pmadd.wd", half, part(lanes[:LANES]))
        high = call(builder, "llvm.x86.avx2.pmadd.wd", half, part(lanes[LANES:]))
        return builder.add(total, shuffle(builder, low, high, lanes[:LANES]))
    for picks in (lanes[::2], lanes[1::2]):
        widened = (builder.sext(side, total.type) for side in part(picks))
        total = builder.add(total, builder.mul(*widened))
    return total


add_word_products = tile_update(_emit_word_products)


@intrinsic
def word_products(typing: Any, left: Any, right: Any, total: Any) -> Any:
    return total(left, right, total), lambda _, builder, __, v: _emit_word_products(builder, *v)
