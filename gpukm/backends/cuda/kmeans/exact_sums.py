"""The layout of the fixed-point sums of kernels/exact_sums.cuh."""

from typing import NamedTuple

import numpy as np

from gpukm.backends.cuda.buffers import Buffer, ValueRange
from gpukm.backends.cuda.launch import ceil_div
from gpukm.backends.cuda.memory import CudaMemory
from gpukm.protocols import Chunk

# Atomics on fewer cells than this contend, so blocks spread over copies of the sums.
_MIN_UNCONTENDED_CELLS = 1 << 14
_MAX_COPY_COUNT = 8
_MAX_DIGIT_BITS = 54  # As in kernels/exact_sums.cuh.
_MIN_ROWS_PER_COPY = 4096


class SumLayout(NamedTuple):
    """Kernel arguments. The defaults describe no sums."""

    sums: Buffer | None = None
    copy_count: int = 1
    digit_bits: int = 0
    row_digit_count: int = 0
    row_exponent: int = 0
    weight_digit_count: int = 0
    weight_exponent: int = 0


def allocate_sums(backend: CudaMemory, chunk: Chunk, k: int) -> SumLayout:
    """Return zeroed sums with a digit for every bit that the chunk's values can set."""
    n, d = chunk.data.shape
    digit_bits = min(63 - n.bit_length(), _MAX_DIGIT_BITS)

    def plan_digits(*factors: ValueRange) -> tuple[int, int]:
        """Return the digit count for products of the factors, and the first digit's exponent."""
        top = sum(factor.top_exponent for factor in factors)
        bottom = sum(factor.bottom_exponent for factor in factors)
        return ceil_div(top - bottom, digit_bits), top - digit_bits

    values = backend.get_value_range(chunk.data)
    if chunk.weights is None:
        row_digits, weight_digits = plan_digits(values), (1, 0)
    else:
        weights = backend.get_value_range(chunk.weights)
        row_digits, weight_digits = plan_digits(values, weights), plan_digits(weights)
    copy_count = min(_MAX_COPY_COUNT, _MIN_UNCONTENDED_CELLS // (k * d), n // _MIN_ROWS_PER_COPY)
    shape = max(copy_count, 1), k, row_digits[0] * d + weight_digits[0]
    sums = backend.device.zeros(shape, np.uint64)
    return SumLayout(sums, len(sums), digit_bits, *row_digits, *weight_digits)
