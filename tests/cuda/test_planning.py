"""Fits at full size on a device that runs nothing, which shows their chunks and launches."""

import numpy as np
import pytest

from gpukm.backends.cuda.buffers import Limits, Strided
from gpukm.data.local import LocalRows, default_limit
from gpukm.data.sources import ArraySource
from tests.cuda.tracing import H100, T4, TracingBackend

GB = 10**9
A100 = Limits("A100", 80, 108, 163 << 10)


class UnallocatedArray:
    def __init__(self, shape, dtype):
        self.shape, self.dtype = shape, np.dtype(dtype)

    def __getitem__(self, rows):
        return UnallocatedArray((len(range(self.shape[0])[rows]), self.shape[1]), self.dtype)


def wrap_array(array):
    strides = array.shape[1] * array.dtype.itemsize, array.dtype.itemsize
    return Strided(array, 0, array.shape, strides, array.dtype)


def trace_iteration(limits, card_bytes, array_bytes, dtype, d, k, strategy=None):
    """Return the rows, and the launches of a later Lloyd pass over a borrowed GPU array."""
    backend = TracingBackend(limits)
    backend.device.capacity, backend.device.wrap = card_bytes - array_bytes, wrap_array
    plans = backend.device.launches
    array = UnallocatedArray((array_bytes // (d * np.dtype(dtype).itemsize), d), dtype)
    source = ArraySource(array, on_gpu=True)
    rows = LocalRows(source, backend, default_limit(backend), assigns_only=True)
    for _ in range(2):
        plans.clear()
        centers = backend.device.empty((k, d), np.float64)
        rows.reduce(lambda on, chunk, c=centers: on.nearest(chunk, c, sums=True, strategy=strategy))
    return rows, plans


@pytest.mark.parametrize("limits", [H100, A100], ids=lambda limits: limits.name)
def test_30_gb_on_an_80_gb_card_takes_the_launches_of_3_gb(limits):
    (_, small), (rows, large) = (
        trace_iteration(limits, 80 * GB, size * GB, "f4", 768, 1024) for size in (3, 30)
    )
    assert rows.resident().data.is_borrowed
    assert [plan.name for plan in large] == [plan.name for plan in small]
    assert len(large) == 5


@pytest.mark.parametrize(("dtype", "gigabytes"), [("f2", 30), ("f4", 60), ("f8", 70)])
def test_a_borrowed_array_stays_resident_without_room_for_its_float16_copy(dtype, gigabytes):
    rows, plans = trace_iteration(H100, 80 * GB, gigabytes * GB, dtype, 768, 1024)
    assert rows.resident().cache["assigner"].nbytes <= rows.memory_limit
    assert "pack_rows" in [plan.name for plan in plans]
    assert len(plans) <= 20


def test_float64_launches_on_a_t4_stay_within_its_float64_rate():
    d, k = 128, 1024
    _, plans = trace_iteration(T4, 16 * GB, 4 * GB, "f8", d, k, "direct")
    row_counts = [plan.arguments["n"] for plan in plans if plan.name == "filter_directly"]
    assert sum(row_counts) == 4 * GB // (8 * d)
    assert 3 * k * d * max(row_counts) / T4.float64_flops < 0.25
