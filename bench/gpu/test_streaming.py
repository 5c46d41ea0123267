"""k-means on host data that is streamed through the GPU, beside flashlib."""

import pytest

from gpukm.benchmark.datasets import make_blobs
from gpukm.benchmark.suite import Shape
from gpukm.benchmark.workloads.kmeans import make_streaming_workload
from gpukm.inputs import to_host

pytestmark = pytest.mark.gpu

ITERATIONS = 5


@pytest.mark.parametrize("shape", [Shape(8_000_000, 64, 256)], ids=str)
def test_streamed_lloyd(measure, runtime, limit_shape, shape):
    shape = limit_shape(shape)
    X = to_host(make_blobs(*shape, spread=3, xp=runtime.xp))
    group = f"Lloyd, {ITERATIONS} streamed iterations, {runtime.device_name}"
    measure(runtime, group, make_streaming_workload(runtime, X, shape.k, ITERATIONS))
