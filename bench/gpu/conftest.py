"""Fixtures of the GPU benchmarks."""

import pytest

from bench.conftest import open_runtime_or_skip
from gpukm.benchmark.suite import Shape

_TINY_LIMITS = Shape(300, 16, 4)


@pytest.fixture(scope="session")
def runtime(pytestconfig):
    return open_runtime_or_skip("cuda", checks_on_host=pytestconfig.getoption("tiny"))


@pytest.fixture(scope="session")
def limit_shape(pytestconfig):
    """Return a function that shrinks a shape under `--tiny`, and otherwise returns it as it is."""
    if pytestconfig.getoption("tiny"):
        return lambda shape: Shape(*map(min, shape, _TINY_LIMITS))
    return lambda shape: shape


@pytest.fixture(autouse=True)
def release_device_memory(runtime):
    yield
    runtime.release_cached_memory()
