"""k-means on float32 data that is resident on the GPU, beside flashlib and cuML."""

import itertools

import pytest

from gpukm.benchmark.datasets import make_blobs, make_noise, make_patches
from gpukm.benchmark.suite import Shape
from gpukm.benchmark.workloads import kmeans

pytestmark = pytest.mark.gpu

SHAPES = [
    Shape(200_000, 8, 8),
    Shape(10_000_000, 3, 64),
    Shape(10_000_000, 16, 32),
    Shape(1_000_000, 64, 64),
    Shape(200_000, 256, 256),
    Shape(1_000_000, 128, 1024),
    Shape(1_000_000, 128, 4096),
    Shape(1_000_000, 768, 1024),
]
GENERATORS = {
    "blobs": lambda shape, xp: make_blobs(*shape, spread=3, xp=xp),
    "noise": lambda shape, xp: make_noise(shape.n, shape.d, xp),
    "patches": lambda shape, xp: make_patches(shape.n, shape.d, xp),
}


@pytest.fixture(
    scope="module",
    params=list(itertools.product(GENERATORS, SHAPES)),
    ids=lambda param: "{}-{}".format(*param),
)
def dataset(request, runtime, limit_shape):
    """Return X and k. The tests of this module share each X, so that it is generated once."""
    name, shape = request.param
    shape = limit_shape(shape)
    return GENERATORS[name](shape, runtime.xp), shape.k


def test_lloyd(measure, runtime, dataset):
    group = f"Lloyd, up to {kmeans.ITERATIONS} iterations, {runtime.device_name} (target: mean 3x)"
    measure(runtime, group, kmeans.make_lloyd_workload(runtime, *dataset), target=1.3)


def test_predict(measure, runtime, dataset):
    group = f"KMeans.predict, {runtime.device_name}"
    measure(runtime, group, kmeans.make_predict_workload(runtime, *dataset), target=1)


def test_default_fit(measure, runtime, dataset):
    group = f"Default KMeans.fit, {runtime.device_name} (target: inertia ratio at most 1)"
    measure(runtime, group, kmeans.make_default_fit_workload(runtime, *dataset), target=1 / 1.25)
