"""Invariants on seeded random jobs. GPUKM_TEST_CASES raises their number."""

import os
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukm import GaussianMixture, KMeans
from tests.samples import clustered, squared_distances, unit_precisions

pytestmark = [
    pytest.mark.parametrize("seed", range(int(os.environ.get("GPUKM_TEST_CASES", "6")))),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]


def random_job(seed, most_rows=500, most_columns=150, most_clusters=150):
    """Rows, whole weights and a start, with sizes spread evenly in magnitude."""
    rng = np.random.default_rng(seed)
    n, d, k = (int(most ** rng.random()) for most in (most_rows, most_columns, most_clusters))
    X = clustered(n + 2 * k, d, k // 2 + 1, seed=seed, spread=3 * rng.random())
    weights = rng.integers(0, 4, len(X))
    weights[: max(k, 2)] = 1  # a mixture refuses a single row
    return X, weights, X[:k].copy(), rng


def kmeans(start, **options):
    return KMeans(len(start), init=start, tol=0, **{"max_iter": 4} | options)


def mixture(start, seed, scale=1.0, **options):
    k, d = start.shape
    kind = ["full", "tied", "diag", "spherical"][seed % 4]
    precisions = unit_precisions(kind, k, d)
    given = {"weights_init": np.full(k, 1 / k), "precisions_init": precisions / scale**2}
    options = {"max_iter": 3, "reg_covar": 0.01 * scale**2, "tol": 0} | given | options
    return GaussianMixture(k, covariance_type=kind, means_init=start, **options)


def test_labels_are_exact_on_awkward_data(seed, backend_name):
    X, weights, start, rng = random_job(seed)
    distortions = [np.round, np.exp, lambda X: X**3 + 1e4, lambda X: X * 1e-12, lambda X: X]
    X = distortions[rng.integers(5)](X).astype(rng.choice(["f4", "f8"]))
    model = kmeans(X[: len(start)], backend=backend_name).fit(X, sample_weight=weights)
    squared = squared_distances(X, model.cluster_centers_)
    assert_array_equal(model.labels_, squared.argmin(axis=1))
    assert model.inertia_ == pytest.approx(weights @ squared.min(axis=1), rel=1e-5, abs=0)


def test_labels_are_exact_on_wide_rows(seed):
    """Large enough for the CPU's 16-bit screen, and for it to give way to floats."""
    rng = np.random.default_rng(seed)
    n, d, k = rng.integers([256, 129, 2], [900, 300, 70])
    X = clustered(n, d, 6, seed=seed, spread=[0.1, 3, 1e3][seed % 3])
    X = [X, np.sign(X), X**3][seed // 2 % 3].astype(["f4", "f8"][seed % 2])
    model = kmeans(X[:k], backend="cpu").fit(X)
    assert_array_equal(model.labels_, squared_distances(X, model.cluster_centers_).argmin(axis=1))


def test_kmeans_survives_backends_chunks_repeats_and_units(seed, backend_name):
    X, weights, start, _ = random_job(seed)
    expected = kmeans(start, backend="numpy").fit(X.repeat(weights, axis=0)).cluster_centers_
    close = partial(assert_allclose, desired=expected, atol=1e-8)
    for limit in (None, 2 * X.nbytes + 60 * len(X)):  # resident with bounds; streamed without
        model = kmeans(start, backend=backend_name, memory_limit=limit)
        close(model.fit(X, sample_weight=weights).cluster_centers_)
    moved = kmeans(start * 1e3 + 1e6, backend=backend_name).fit(X * 1e3 + 1e6, None, weights / 8)
    close((moved.cluster_centers_ - 1e6) / 1e3)


def test_inertia_never_rises(seed, host_backend_name):
    X, weights, start, _ = random_job(seed)
    models = (kmeans(start, max_iter=steps, backend=host_backend_name) for steps in range(1, 7))
    costs = np.array([model.fit(X, sample_weight=weights).inertia_ for model in models])
    assert np.all(np.diff(costs) <= 1e-12 * costs[0])


def test_mixtures_survive_backends_chunks_repeats_and_units(seed, backend_name):
    X, weights, start, _ = random_job(seed, 300, 20, 8)
    expected = mixture(start, seed, backend="numpy").fit(X.repeat(weights, axis=0))
    streamed = mixture(start, seed, backend=backend_name, memory_limit=2 * X.nbytes + 60 * len(X))
    streamed.fit(X, sample_weight=weights)
    assert_allclose(streamed.means_, expected.means_, atol=1e-7)
    assert_allclose(streamed.covariances_, expected.covariances_, atol=1e-7)
    moved = mixture(start * 1e3 + 1e6, seed, 1e3, backend=backend_name)
    moved.fit(X * 1e3 + 1e6, sample_weight=weights)
    assert_allclose((moved.means_ - 1e6) / 1e3, expected.means_, atol=1e-6)


def test_likelihood_never_falls(seed, host_backend_name):
    X = clustered(600, 1 + seed % 5, 3, seed=seed, spread=1)
    options = {"reg_covar": 0, "backend": host_backend_name}
    scores = [
        mixture(X[:3], seed, max_iter=steps, **options).fit(X).score(X) for steps in range(1, 7)
    ]
    assert np.all(np.diff(scores) >= -1e-12)
