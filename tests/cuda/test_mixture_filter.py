"""The tensor-core filter's bounds hold, and rule out most pairs on real data."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpukm import GaussianMixture
from gpukm.algorithms.mixture import as_gaussians
from gpukm.backends import open_backend
from gpukm.backends.cuda.mixture_filter import FILTER, ComponentFilter
from gpukm.benchmark.datasets import make_patches
from gpukm.protocols.mixture import Gaussians
from tests.primitives.test_mixture import STRUCTURES, assert_step, make_case, oracle
from tests.samples import load_chunk

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FILTERED_STRUCTURES = ["full", "tied", "diag"]


@pytest.fixture
def run_filter(backend, monkeypatch):
    """A function that returns the filter's results for one batch, with the probabilities."""
    select_candidates = ComponentFilter.select_candidates
    monkeypatch.setattr("gpukm.backends.cuda.mixture_batches._MIN_FILTERED_DIAGONALS", 2)
    monkeypatch.setattr("gpukm.backends.cuda.mixture.supports_whitened_step", lambda _: False)

    def run(X, gaussians):
        n, k, result = len(X), len(gaussians.means), SimpleNamespace()

        def record_results(self):
            select_candidates(self)
            scores, thresholds, masks = (
                backend.download(self._workspace[name])
                for name in ("scores", "thresholds", "component_masks")
            )
            result.upper_bounds = scores.reshape(k, -1)[:, :n].T
            result.lower_bounds = thresholds[:n]
            bits = np.unpackbits(masks.view(np.uint8), bitorder="little")
            result.is_candidate = bits.reshape(k, -1)[:, :n].T.astype(bool)

        backend.kernels(FILTER, REAL=X.dtype)
        with monkeypatch.context() as patch:
            patch.setattr(ComponentFilter, "select_candidates", record_results)
            step = backend.mixture_step(load_chunk(backend, X), gaussians, per_row="probabilities")
        result.probabilities = backend.download(step.per_row)
        return result

    return run


def compute_scores(X, gaussians):
    """Return the (n, k) scores in extended precision, of the model as rounded to X's dtype."""
    log_scales, means, whiteners = (np.longdouble(array.astype(X.dtype)) for array in gaussians[:3])
    differences = np.longdouble(X)[:, None] - means
    if gaussians.is_full:
        whitened = (whiteners @ differences[..., None])[..., 0]
    else:
        whitened = whiteners * differences
    return log_scales - (whitened**2).sum(axis=2) / 2


def assert_needed_pairs_are_candidates(result, X, gaussians):
    scores = compute_scores(X, gaussians)
    is_needed = scores - scores.max(axis=1, keepdims=True) > gaussians.log_cutoffs
    assert result.is_candidate[is_needed].all()
    assert (result.lower_bounds <= scores.max(axis=1)).all()
    is_too_low = result.upper_bounds < scores - gaussians.log_cutoffs
    assert not is_too_low[result.is_candidate].any()


@pytest.mark.parametrize("structure", FILTERED_STRUCTURES)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_bounds_hold_when_all_rounding_errors_align(run_filter, structure, dtype):
    """Equal columns round alike, and equal whitener entries add those errors up."""
    d, rng = 96, np.random.default_rng(0)
    values = rng.uniform(-2, 2, 96)
    means = np.float32([0.9, 0.9004, 0.9008])[:, None].repeat(d, axis=1).astype("f8")
    values[:48] = 0.9004 + rng.uniform(-6e-4, 6e-4, 48)
    X = values[:, None].repeat(d, axis=1).astype(dtype)
    triangle = 30.37 * np.tri(d) + 9 * np.eye(d)
    whiteners = {"full": [triangle] * 3, "tied": [triangle], "diag": np.full((3, d), 517.3)}
    gaussians = Gaussians(np.zeros(3), means, np.array(whiteners[structure]), np.full(3, -1e-3))
    assert_needed_pairs_are_candidates(run_filter(X, gaussians), X, gaussians)


@pytest.mark.parametrize("structure", FILTERED_STRUCTURES)
@pytest.mark.parametrize("seed", range(8))
def test_bounds_hold_for_random_shapes_scales_and_outliers(run_filter, structure, seed):
    rng = np.random.default_rng(seed)
    dtype, max_exponent = [(np.float32, 12), (np.float64, 100)][seed % 2]
    n, d, k = rng.integers(33, 70), rng.integers(17, 100), rng.integers(2, 8)
    k += 64 * (structure == "diag" and seed % 4 == 0)
    X, gaussians = make_case(n, d, k, structure, np.float64, spread=10 ** rng.uniform(-1, 3))
    units = 10 ** (rng.uniform(-max_exponent, max_exponent) + rng.uniform(-2, 2, d))
    shift = rng.choice([0, 1e3])
    X[rng.integers(n)] *= 10 ** rng.uniform(0, 7)
    X[:, rng.integers(d)] = 1
    widths = 10 ** rng.uniform(-2, 2, gaussians.whiteners.shape[:2])
    whiteners = (gaussians.whiteners.T / widths.T).T / units
    means = ((gaussians.means + shift) * units).astype(dtype).astype("f8")
    gaussians = Gaussians(gaussians.log_scales, means, whiteners, np.full(k, -0.5))
    X = ((X + shift) * units).astype(dtype)
    assert_needed_pairs_are_candidates(run_filter(X, gaussians), X, gaussians)


@pytest.mark.parametrize("structure", FILTERED_STRUCTURES)
def test_row_that_overflows_float16_keeps_every_component(run_filter, structure):
    X, gaussians = make_case(300, 20, 4, structure, np.float32, spread=10)
    X[1] *= 1e7  # The frame's sample skips this row.
    result = run_filter(X, gaussians)
    assert result.is_candidate[1].all() and not result.is_candidate.all(axis=1)[2:].any()
    assert_allclose(result.probabilities, oracle(X, gaussians)[2], atol=1e-4)


@pytest.mark.parametrize(("structure", "k"), [("full", 8), ("diag", 32)])
def test_photograph_patches_keep_few_pairs_and_accurate_probabilities(run_filter, structure, k):
    X = make_patches(1500, 48)
    options = {"covariance_type": structure, "means_init": X[:k], "tol": 0.5}
    model = GaussianMixture(k, backend="numpy", **options).fit(X)._model()
    gaussians = as_gaussians(open_backend("numpy"), model, X.dtype)
    result, probabilities = run_filter(X[:200], gaussians), oracle(X[:200], gaussians)[2]
    assert_needed_pairs_are_candidates(result, X[:200], gaussians)
    assert_allclose(result.probabilities, probabilities, atol=1e-4, rtol=0)
    needed_count = (probabilities > np.exp(gaussians.log_cutoffs)).sum()
    assert result.is_candidate.sum() <= 2.5 * needed_count


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("spread", [0.1, 4])
def test_filtered_step_matches_the_definition_for_sparse_and_dense_pairs(
    backend, structure, spread
):
    assert_step(backend, *make_case(70, 19, 35, structure, np.float32, spread, background=-40.0))


def test_tied_probabilities_of_photograph_patches_are_accurate(backend):
    X = make_patches(1500, 48)
    options = {"covariance_type": "tied", "means_init": X[:32], "tol": 0.5}
    model = GaussianMixture(32, backend="numpy", **options).fit(X)._model()
    gaussians = as_gaussians(open_backend("numpy"), model, X.dtype)
    step = backend.mixture_step(load_chunk(backend, X[:200]), gaussians, per_row="probabilities")
    expected = oracle(X[:200], gaussians)[2]
    assert_allclose(backend.download(step.per_row), expected, atol=1e-4, rtol=0)
