"""The M step, momentum and conversions of parameters, against direct arithmetic."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukm.algorithms.covariance import STRUCTURES
from gpukm.linalg import diagonals
from gpukm.protocols.mixture import Floor, Mixture, Moments

every_structure = pytest.mark.parametrize("structure", STRUCTURES.values(), ids=STRUCTURES)
SCRATCH_BYTES = 1 << 30


def make_precisions(structure, k, d, rng):
    shape = structure.shape(k, d)
    if not structure.full:
        return rng.uniform(0.5, 2, shape)
    roots = rng.normal(size=(shape[0], d, 2 * d + 3))
    return roots @ roots.mT / (2 * d + 3)


def make_model(backend, structure, k, d, rng):
    precisions = make_precisions(structure, k, d, rng)
    matrices = map(backend.upload, backend.invert_precisions(precisions, SCRATCH_BYTES))
    return Mixture(np.full(k, 1 / k), rng.normal(size=(k, d)), *matrices)


def assert_inverse_factors(covariances, whiteners, tolerance=1e-11):
    if covariances.ndim == 2:
        assert_allclose(whiteners**2 * covariances, 1, tolerance)
        return
    assert not np.triu(whiteners, 1).any()
    identities = np.broadcast_to(np.eye(covariances.shape[1]), covariances.shape)
    assert_allclose(whiteners @ covariances @ whiteners.mT, identities, atol=tolerance)


@every_structure
@pytest.mark.parametrize(("k", "d"), [(1, 1), (3, 2), (2, 16), (2, 17), (2, 83)])
def test_update_matches_the_weighted_covariances(backend, structure, k, d):
    rng = np.random.default_rng(d)
    model, centers = make_model(backend, structure, k, d, rng), rng.normal(size=(k, d))
    rows, past = rng.normal(size=(k, 2 * d + 5, d)), np.arange(k) * 1.5
    differences, floor = rows - centers[:, None], Floor(rng.uniform(0.01, 0.1, d), 0.0)
    weights = np.full(k, rows.shape[1], float)

    def pool(matrices):
        if structure.full:
            return matrices.sum(axis=0, keepdims=True) if structure.tied else matrices
        return diagonals(matrices).copy()

    scatter = backend.upload(pool(differences.mT @ differences))
    moments = Moments(weights, differences.sum(axis=1), scatter)
    actual = backend.update_mixture(model, moments, centers, floor, past)

    means = (rows.sum(axis=1) + past[:, None] * model.means) / (weights + past)[:, None]
    residuals, leads = rows - means[:, None], (model.means - means)[:, None]
    sums = residuals.mT @ residuals + past[:, None, None] * (leads.mT @ leads)
    sums = pool(sums + weights[:, None, None] * np.diag(floor.absolute))
    sums = sums.mean(axis=1, keepdims=True) if structure.spherical else sums
    if structure.tied:
        weights, past = weights.sum(keepdims=True), past.sum(keepdims=True)
    expected = ((sums.T + past * backend.download(model.covariances).T) / (weights + past)).T
    covariances = backend.download(actual.covariances)
    assert_allclose(backend.download(actual.means), means, atol=1e-13)
    assert_allclose(covariances, expected, atol=1e-12, strict=True)
    assert_inverse_factors(covariances, backend.download(actual.whiteners))


def test_update_repairs_an_indefinite_covariance_with_the_least_jitter(backend):
    model = make_model(backend, STRUCTURES["full"], 2, 2, np.random.default_rng(0))
    scatter = np.array([[[1, 1 + 5e-7], [1 + 5e-7, 1]], np.eye(2)])
    moments = Moments(np.ones(2), np.zeros((2, 2)), backend.upload(scatter))
    floor = Floor(np.full(2, 1e-30), 0.0)
    actual = backend.update_mixture(model, moments, model.means, floor, np.zeros(2))
    covariances = backend.download(actual.covariances)
    assert_allclose(diagonals(covariances) - 1, [[1.111111e-6] * 2, [0, 0]], rtol=1e-5)
    assert_inverse_factors(covariances, backend.download(actual.whiteners), 1e-8)


@every_structure
def test_extrapolation_moves_only_steady_components(backend, structure):
    previous = make_model(backend, structure, 3, 5, np.random.default_rng(0))
    old_whiteners = backend.download(previous.whiteners)
    weights = np.array([1.1, 1.3, 0.6]) / 3
    model = Mixture(weights, previous.means + 1, None, backend.upload(1.2 * old_whiteners))
    actual = backend.extrapolate_mixture(previous, model, 0.5, 0.25)
    expected_weights = weights * [1.1**0.5, 1, 1]
    assert_allclose(backend.download(actual.weights), expected_weights / expected_weights.sum())
    assert_allclose(backend.download(actual.means), previous.means + np.c_[[1.5, 1, 1]])
    factors = np.array([1.3, 1.2, 1.2])[: len(old_whiteners)]
    assert_allclose(backend.download(actual.whiteners), (factors * old_whiteners.T).T)

    model = model._replace(whiteners=backend.upload(1.3 * old_whiteners))
    actual = backend.extrapolate_mixture(previous, model, 0.5, 0.25)
    assert_array_equal(backend.download(actual.means), model.means)
    assert_array_equal(backend.download(actual.whiteners), 1.3 * old_whiteners)


@every_structure
@pytest.mark.parametrize("d", [1, 35])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_precisions_survive_inversion_and_export(backend, structure, d, dtype):
    precisions = make_precisions(structure, 2, d, np.random.default_rng(0))
    matrices = backend.invert_precisions(precisions, SCRATCH_BYTES)
    covariances, whiteners = map(backend.download, matrices)
    assert_inverse_factors(covariances, whiteners)
    model = Mixture(np.ones(2), np.zeros((2, d)), *matrices)
    factors = whiteners.mT if structure.full else whiteners
    actual = backend.export_covariances(model, np.dtype(dtype))
    for array, expected in zip(actual, (covariances, factors, precisions), strict=True):
        tolerance = 1e-6 if dtype == "f4" else 1e-12
        assert_allclose(array, expected.astype(dtype), atol=tolerance, strict=True)


@pytest.mark.parametrize(
    "invalid", [[[1, 2], [2, 1]], [[1, 0.1], [0.2, 1]], [[-1, 0], [0, 1]], [[0, 0], [0, 1]]]
)
def test_invalid_precision_raises_linalg_error(backend, invalid):
    with pytest.raises(np.linalg.LinAlgError):
        backend.invert_precisions(np.array([np.eye(2), invalid]), SCRATCH_BYTES)
