"""Euclidean distances and silhouettes of resident float32 data, beside `torch.cdist`."""

import pytest

from gpukm.benchmark.datasets import make_blobs
from gpukm.benchmark.suite import Shape
from gpukm.benchmark.workloads.distances import make_distance_workload, make_silhouette_workload

pytestmark = pytest.mark.gpu

COLUMN_COUNTS = [8, 32, 128, 768]


@pytest.mark.parametrize("operands", ["XX", "XY"])
@pytest.mark.parametrize("shape", [Shape(30_000, d, 10) for d in COLUMN_COUNTS], ids=str)
def test_pairwise_distances(measure, runtime, limit_shape, shape, operands):
    n, d, k = limit_shape(shape)
    rows = make_blobs(2 * n, d, k, xp=runtime.xp)
    workload = make_distance_workload(runtime, rows[:n], rows[n:] if operands == "XY" else None)
    measure(runtime, f"Pairwise distances, {runtime.device_name}", workload, target=1)


@pytest.mark.parametrize("shape", [Shape(100_000, d, 10) for d in COLUMN_COUNTS], ids=str)
def test_silhouette(measure, runtime, limit_shape, shape):
    shape = limit_shape(shape)
    workload = make_silhouette_workload(runtime, make_blobs(*shape, xp=runtime.xp), shape.k)
    measure(runtime, f"Exact silhouette, {runtime.device_name}", workload, target=2)
