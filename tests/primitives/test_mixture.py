import numpy as np
import pytest
from scipy.special import logsumexp

from gpukm.backends import open_backend
from gpukm.protocols.mixture import AMBIGUOUS, Gaussians
from tests.samples import clustered, load_chunk

DTYPES = [np.float32, np.float64]
STRUCTURES = ["full", "tied", "diag", "spherical"]
cuda_backends = pytest.mark.parametrize(
    "backend_name",
    [
        "cpu",
        pytest.param("emulated", marks=pytest.mark.toolchain),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
    indirect=True,
)
# One off the sizes of vectors, strips, tiles and blocks.
SHAPES = [(1, 1, 1), (300, 1, 2), (1100, 3, 5), (257, 8, 3), (130, 17, 9), (70, 37, 2), (65, 5, 70)]


def make_case(n, d, k, structure, dtype, spread=1.0, background=-np.inf):
    rng = np.random.default_rng(1)
    X = clustered(max(n, k), d, k, dtype, spread=spread)
    whiteners = {
        "full": np.tril(rng.normal(size=(k, d, d))) * 0.2 / d**0.5 + np.eye(d),
        "tied": np.tril(rng.normal(size=(1, d, d))) * 0.2 / d**0.5 + np.eye(d),
        "diag": rng.uniform(0.7, 1.2, (k, d)),
        "spherical": rng.uniform(0.7, 1.2, (k, 1)),
    }[structure]
    means = (X[:k] + 0.1).astype(np.float64)
    return X[:n], Gaussians(rng.normal(size=k), means, whiteners, np.full(k, -45.0), background)


def oracle(X, gaussians):
    """Differences (n, k, d), log densities (n,) and probabilities (n, outcomes)."""
    gaps = X.astype(np.float64)[:, None] - gaussians.means
    if gaussians.is_full:
        white = (gaussians.whiteners @ gaps[..., None])[..., 0]
    else:
        white = gaps * gaussians.whiteners
    logs = gaussians.log_scales - (white**2).sum(axis=2) / 2
    if gaussians.log_background > -np.inf:
        logs = np.column_stack([logs, np.full(len(X), gaussians.log_background)])
    log_densities = logsumexp(logs, axis=1)
    return gaps, log_densities, np.exp(logs - log_densities[:, None])


def assert_moments(backend, moments, gaps, shares, full, tolerance, tied=False):
    scatter = np.einsum("nc,nci,ncj->cij" if full else "nc,nci,nci->ci", shares, gaps, gaps)
    if tied:
        scatter = scatter.sum(axis=0, keepdims=True)
    wanted = shares.sum(axis=0), np.einsum("nc,nci->ci", shares, gaps), scatter
    for found, expected in zip(moments, wanted, strict=True):
        slack = tolerance * max(np.abs(expected).max(), wanted[0].max())
        np.testing.assert_allclose(backend.download(found), expected, atol=slack, strict=True)


def assert_step(backend, X, gaussians, weights=None):
    tolerance = 1e-4 if X.dtype == np.float32 else 1e-11
    result = backend.mixture_step(load_chunk(backend, X, weights), gaussians, moments=True)
    gaps, log_densities, shares = oracle(X, gaussians)
    weights = np.ones(len(X)) if weights is None else weights
    shares, k = shares * weights[:, None], len(gaussians.means)
    np.testing.assert_allclose(
        backend.download(result.totals), [log_densities @ weights, shares[:, k:].sum()], tolerance
    )
    full, tied = gaussians.is_full, gaussians.is_tied
    assert_moments(backend, result.moments, gaps, shares[:, :k], full, tolerance, tied)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("n", "d", "k"), SHAPES)
def test_labelled_moments_are_float64_sums(backend, n, d, k, dtype, full):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(n, d)) + 1e4).astype(dtype)
    means = rng.normal(size=(k, d)) + 1e4
    labels = rng.integers(k, size=n, dtype=np.int32) if k > 2 else None
    weights = rng.uniform(size=n) if n % 2 else None
    moments = backend.moments(load_chunk(backend, X, weights), labels, means, full=full)
    shares = np.eye(k)[np.zeros(n, int) if labels is None else labels]
    shares *= 1 if weights is None else weights[:, None]
    assert_moments(backend, moments, X[:, None] - means, shares, full, 1e-12)


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("n", "d", "k"), SHAPES)
def test_step_matches_the_definition(backend, n, d, k, dtype, structure):
    assert_step(backend, *make_case(n, d, k, structure, dtype))


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize(("d", "spread"), [(2, 40), (6, 0.5), (6, 10), (21, 3)])
def test_step_with_weights_and_a_background(backend, structure, d, spread):
    X, gaussians = make_case(200, d, 12, structure, np.float32, spread, background=-1.5 * d)
    weights = np.random.default_rng(0).integers(3, size=len(X)) * 1e60  # beyond float32
    assert_step(backend, X, gaussians, weights)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_step_over_many_tasks(host_backend_name, structure):
    assert_step(open_backend(host_backend_name), *make_case(9000, 20, 40, structure, np.float64))


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize(("dtype", "background"), [(np.float32, -9.0), (np.float64, -np.inf)])
def test_per_row_outputs(backend, structure, dtype, background):
    X, gaussians = make_case(150, 6, 5, structure, dtype, background=background)
    chunk = load_chunk(backend, X)
    _, log_densities, shares = oracle(X, gaussians)

    def output(kind):
        return backend.download(backend.mixture_step(chunk, gaussians, per_row=kind).per_row)

    tolerance = 1e-4 if dtype == np.float32 else 1e-12
    labels = np.where(shares.argmax(axis=1) == 5, -1, shares.argmax(axis=1)).astype(np.int32)
    assert (-1 in labels) == (background > -np.inf)
    np.testing.assert_array_equal(output("labels"), labels, strict=True)
    for kind, expected in [("log_densities", log_densities), ("probabilities", shares)]:
        expected = expected.astype(dtype)
        np.testing.assert_allclose(output(kind), expected, tolerance, 1e-19, strict=True)


def test_equal_components_give_the_lowest_label(backend):
    X = clustered(40, 2, 1, np.float32)
    scales = np.array([-np.inf, 0, 0])
    gaussians = Gaussians(scales, np.zeros((3, 2)), np.ones((3, 1)), np.full(3, -20.0))
    labels = backend.mixture_step(load_chunk(backend, X), gaussians, per_row="labels").per_row
    assert (backend.download(labels) == 1).all()


@pytest.mark.parametrize("structure", STRUCTURES)
def test_a_row_beyond_reach_is_reported_unless_it_has_no_weight(backend, structure):
    X, gaussians = make_case(50, 6, 3, structure, np.float64)
    gaussians = gaussians._replace(whiteners=gaussians.whiteners * 1e20)
    X[7] = 1e139
    lost = backend.mixture_step(load_chunk(backend, X), gaussians)
    assert not np.isfinite(backend.download(lost.totals)[0])
    kept = backend.mixture_step(load_chunk(backend, X, np.arange(50) != 7), gaussians, moments=True)
    assert all(np.isfinite(backend.download(part)).all() for part in (kept.totals, *kept.moments))


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize(("n", "d", "k"), [(20, 470, 2), (20, 5, 470)])
def test_more_columns_or_components_than_fit_on_a_chip(backend, structure, n, d, k):
    X, gaussians = make_case(n, d, k, structure, np.float32, spread=0.1)
    assert_step(backend, X, gaussians)
    moments = backend.moments(load_chunk(backend, X), None, gaussians.means[:1])
    assert_moments(
        backend, moments, X[:, None] - gaussians.means[:1], np.ones((n, 1)), False, 1e-12
    )


def make_boundary_case(d, structure, seed):
    """Float32 rows at every distance from a decision boundary, of an ill-conditioned model."""
    rng = np.random.default_rng(seed)
    k = 18 if d > 16 and structure != "full" else 3
    _, gaussians = make_case(1, d, k, structure, np.float32, spread=rng.choice([1, 30]))
    whiteners = gaussians.whiteners
    if gaussians.is_full:  # Differences of adjacent columns cancel.
        whiteners = whiteners + 20 * (np.eye(d) - np.eye(d, k=-1))
    gaussians = gaussians._replace(whiteners=whiteners, log_cutoffs=np.full(k, -17.0))
    noise = rng.normal(size=(60, 1)) + 0.05 * rng.normal(size=(60, d))
    inside, outside = gaussians.means[0] + noise, gaussians.means[1] + noise
    bisection_counts = np.arange(60)
    for step in range(30):
        middle = (inside + outside) / 2
        is_inside = oracle(middle, gaussians)[2].argmax(axis=1) == 0
        is_moving = step < bisection_counts
        inside[is_moving & is_inside] = middle[is_moving & is_inside]
        outside[is_moving & ~is_inside] = middle[is_moving & ~is_inside]
    return np.concatenate([inside, outside]).astype(np.float32), gaussians


@cuda_backends
@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize(("d", "seed"), [(2, 0), (7, 1), (7, 2), (24, 3)])
def test_certain_labels_equal_those_of_float64(backend, structure, d, seed):
    X, gaussians = make_boundary_case(d, structure, seed)
    labels, has_ambiguous_rows = backend.label_rows(load_chunk(backend, X), gaussians)
    labels, expected = backend.download(labels), oracle(X, gaussians)[2].argmax(axis=1)
    is_certain = labels != AMBIGUOUS
    np.testing.assert_array_equal(labels[is_certain], expected[is_certain])
    assert is_certain.any()
    assert has_ambiguous_rows and not is_certain.all()


@pytest.mark.parametrize("structure", STRUCTURES)
def test_few_ordinary_rows_are_ambiguous(backend, structure):
    X, gaussians = make_case(300, 6, 5, structure, np.float32, background=-9.0)
    labels = backend.download(backend.label_rows(load_chunk(backend, X), gaussians)[0])
    expected = oracle(X, gaussians)[2].argmax(axis=1)
    expected[expected == 5] = -1
    assert -1 in labels and (labels == AMBIGUOUS).sum() <= 1
    assert ((labels == expected) | (labels == AMBIGUOUS)).all()
