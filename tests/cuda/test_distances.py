"""Distances and their sums on CUDA: products, close pairs and symmetry."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukm import pairwise_distances
from tests.emulator import EmulatedArray, emulated_backend
from tests.primitives.test_metrics import direct, direct_sums, distances, sums
from tests.samples import clustered, load_chunk

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
PRODUCT_TOLERANCE = 1e-5


def make_rows(case, n, d):
    rng = np.random.default_rng(0)
    X = clustered(n, d, 4, spread=1)
    if case == "tight_groups":  # Whole quadrants of close pairs.
        X = clustered(n, d, 3, spread=300) + 3000
    elif case == "near_copies":  # A few close pairs, at every degree of cancellation.
        X[n // 2 :] = (
            X[: n - n // 2] + np.geomspace(1e-6, 1, n - n // 2)[:, None] * X[::-1][n // 2 :]
        )
    elif case == "positive":  # Truncation errors all have one sign.
        X = np.sign(X[:, :1]) * (1 + 0.9 * rng.random((n, d)))
    elif case == "mixed_scales":
        X *= rng.choice([1e-25, 1e-12, 1, 1e12, 1e18], (n, 1))
    X[n - 1] = X[1]
    return X.astype(np.float32)


@pytest.mark.parametrize("case", ["tight_groups", "near_copies", "positive", "mixed_scales"])
def test_products_are_accurate_symmetric_and_independent_of_the_batch(backend, case):
    X = make_rows(case, 140, 35)
    actual, expected = distances(backend, X, None), direct(X, X, "euclidean")
    assert_allclose(actual, expected, rtol=PRODUCT_TOLERANCE)
    assert_array_equal(actual, actual.T)
    assert_array_equal(distances(backend, X[130:133], X), actual[130:133])
    sizes = [70, 0, 70]
    expected_sums = direct_sums(X, sizes, X, "euclidean")
    assert_allclose(sums(backend, X, sizes, None), expected_sums, rtol=PRODUCT_TOLERANCE)


def test_products_of_wide_positive_rows_do_not_accumulate_truncation(backend):
    X = make_rows("positive", 66, 600)
    assert_allclose(distances(backend, X[:8], X), direct(X[:8], X, "euclidean"), rtol=3e-6)


@pytest.mark.parametrize("metric", ["sqeuclidean", "cosine"])
def test_products_of_full_tiles_match_direct_differences(backend, metric):
    X = make_rows("near_copies", 256, 24)
    assert_allclose(distances(backend, X, None, metric), direct(X, X, metric), PRODUCT_TOLERANCE)


@pytest.mark.parametrize(("d", "dtype"), [(3, "f4"), (17, "f8"), (24, "f4")])
@pytest.mark.parametrize("max_piece_count", [2, 100])
def test_symmetric_sums_match_direct_sums(backend, d, dtype, max_piece_count):
    sizes = [260, 0, 1, 100]
    X = clustered(sum(sizes), d, 3, dtype)
    chunk = load_chunk(backend, X)
    chunk.scratch_bytes = 16 * len(X) * max_piece_count
    actual = backend.download(backend.distance_sums(chunk, np.array(sizes), None))
    tolerance = PRODUCT_TOLERANCE if dtype == "f4" else 1e-13
    assert_allclose(actual, direct_sums(X, sizes, X, "euclidean"), rtol=tolerance)


def test_matrix_of_several_bands_matches_direct_differences(backend):
    X = clustered(17 * 128 + 5, 1, 3, "f4")
    assert_allclose(distances(backend, X, X[:130]), direct(X, X[:130], "euclidean"), rtol=1e-6)


@pytest.mark.toolchain
def test_symmetry_skips_the_mirrored_tiles():
    backend, X = emulated_backend(), clustered(3 * 128, 24, 50, "f4")
    chunk, multiplies = load_chunk(backend, X), []
    backend.distances(load_chunk(backend, X[:1]), X)  # First-use checks.
    for points in (None, chunk.data):
        with backend.device.counting() as counters:
            backend.distances(chunk, points)
            backend.distance_sums(chunk, np.array([len(X)]), points)
        multiplies.append(counters.total("multiplies"))
    assert multiplies[0] * 9 == multiplies[1] * 6 > 0


@pytest.mark.toolchain
def test_points_on_the_gpu_are_not_downloaded(monkeypatch):
    backend, X = emulated_backend(), clustered(50, 30, 3, "f4")
    monkeypatch.setattr("gpukm.backends.cuda.open_backend", lambda: backend)
    rows, points = EmulatedArray(X[:10]), EmulatedArray(X[10:])
    pairwise_distances(rows, points)  # First-use checks.
    with backend.device.counting() as counters:
        actual = pairwise_distances(rows, points)
    assert counters.bytes_to_host <= 64
    assert_allclose(actual.values, direct(X[:10], X[10:], "euclidean"), rtol=1e-6)
