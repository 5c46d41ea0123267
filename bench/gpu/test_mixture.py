"""EM on resident float32 data, beside a batched PyTorch loop and scikit-learn's array API."""

import pytest

from gpukm.benchmark.datasets import make_blobs
from gpukm.benchmark.suite import Shape
from gpukm.benchmark.workloads.mixture import ITERATIONS, make_em_workload

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]

SHAPES = [
    Shape(1_000_000, 8, 8),
    Shape(200_000, 64, 16),
    Shape(200_000, 128, 64),
    Shape(200_000, 256, 8),
    Shape(200_000, 256, 64),
    Shape(500_000, 16, 1024),
]
# Full covariances of this size need millions of rows, and the peers take minutes on those.
WIDE_DIAGONAL_SHAPES = [Shape(1_000_000, 128, 1024), Shape(200_000, 256, 1024)]
CASES = [("full", shape) for shape in SHAPES]
CASES += [("diag", shape) for shape in SHAPES + WIDE_DIAGONAL_SHAPES]


@pytest.mark.parametrize(("covariance_type", "shape"), CASES, ids=str)
def test_em(measure, runtime, limit_shape, covariance_type, shape):
    shape = limit_shape(shape)
    X = make_blobs(*shape, xp=runtime.xp)
    group = f"EM, {ITERATIONS} iterations, {runtime.device_name} (target: mean 5x)"
    measure(runtime, group, make_em_workload(runtime, X, shape.k, covariance_type), target=2)
