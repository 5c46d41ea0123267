import pytest

from gpukm.benchmark.runtime import open_runtime


@pytest.fixture
def runtime():
    return open_runtime("numpy")
