"""The copy bandwidth and matrix-product rates that a device reaches, measured on that device."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from gpukm.backends.cpu import pool
from gpukm.benchmark.datasets import make_noise
from gpukm.benchmark.records import Call, Ceiling
from gpukm.benchmark.runtime import Runtime
from gpukm.benchmark.timing import describe_error, time_call

_SAMPLE_COUNT = 5
_HOST_COPY_TASK_BYTES = 16 << 20


def measure_ceilings(runtime: Runtime, copy_bytes: int, matrix_size: int) -> list[Ceiling]:
    """Measure a copy of `copy_bytes`, and products of square matrices of order `matrix_size`."""
    ceilings = [_try_measurement("copy", "GB/s", partial(_measure_copy, runtime, copy_bytes))]
    for dtype in ("float32", "float16") if runtime.is_gpu else ("float32",):
        measure = partial(_measure_product, runtime, matrix_size, dtype)
        ceilings.append(_try_measurement(f"{dtype} matrix product", "TFLOP/s", measure))
    return ceilings


def _try_measurement(name: str, unit: str, measure: Callable[[], float]) -> Ceiling:
    try:
        return Ceiling(name, unit, measure())
    except Exception as error:  # Such as a CuPy installation without cuBLAS.
        return Ceiling(name, unit, None, describe_error(error))


def _measure_min_seconds(runtime: Runtime, call: Call) -> float:
    return min(time_call(runtime, call)[0] for _ in range(_SAMPLE_COUNT))


def _measure_copy(runtime: Runtime, byte_count: int) -> float:
    """Return GB/s, counting the bytes read and the bytes written."""
    source = runtime.to_device(runtime.xp.ones(byte_count, np.uint8))
    target = source.copy()

    def copy() -> None:
        if runtime.cupy is not None:
            runtime.cupy.copyto(target, source)
        else:
            spans = pool.spans(byte_count, _HOST_COPY_TASK_BYTES)
            pool.run(lambda span: np.copyto(target[span], source[span]), spans)

    return 2 * byte_count / _measure_min_seconds(runtime, copy) / 1e9


def _measure_product(runtime: Runtime, size: int, dtype: DTypeLike) -> float:
    """Return TFLOP/s on random values. Zeros would draw less power and overstate the rate."""
    matrix = runtime.to_device(make_noise(size, size, runtime.xp).astype(dtype))
    return 2 * size**3 / _measure_min_seconds(runtime, partial(matrix.dot, matrix)) / 1e12
