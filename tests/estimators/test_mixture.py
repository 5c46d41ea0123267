import pickle
import tracemalloc

import numpy as np
import pytest
import sklearn.mixture
from scipy.stats import multivariate_normal
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpukm import GaussianMixture, MiniBatchGaussianMixture
from tests.primitives.test_mixture import cuda_backends
from tests.samples import clustered, same_partition, three_blobs, unit_precisions

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

TYPES = ["full", "tied", "diag", "spherical"]
PARAMETERS = ["weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_"]
IRIS = load_iris().data
# Converged log-likelihoods from R's mclust 6.1, in the order of TYPES.
IRIS_LOG_LIKELIHOODS = {
    1: [-379.9146, -379.9146, -741.0175, -889.5161],
    2: [-214.3547, -296.4476, -386.1853, -478.5591],
    3: [-180.1855, -256.3540, -307.1776, -384.3141],
}
unconverged = pytest.mark.filterwarnings("ignore:Best performing initialization")


def plain_em(X, k, kind, max_iter=5):
    """Parameters that fix the start and the number of iterations."""
    precisions = unit_precisions(kind, k, X.shape[1])
    start = {"weights_init": np.full(k, 1 / k), "means_init": X[:k], "precisions_init": precisions}
    return {"n_components": k, "covariance_type": kind, "tol": 0, "max_iter": max_iter, **start}


def assert_same_model(left, right, tolerance=1e-8):
    for name in PARAMETERS:
        np.testing.assert_allclose(getattr(left, name), getattr(right, name), tolerance, tolerance)


# Repeating rows changes which ones a random start draws; from one start, see test_weights.
@parametrize_with_checks(
    [GaussianMixture(2), MiniBatchGaussianMixture(2)],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "the start is random"
    },
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@unconverged
@pytest.mark.parametrize("kind", TYPES)
def test_iterates_and_scores_equal_plain_ems(backend_name, kind):
    X = clustered(200, 6, 3, spread=1.0)
    options = plain_em(X, 3, kind, 6) | {"reg_covar": 1e-3}
    ours = GaussianMixture(**options, backend=backend_name).fit(X)
    peer = sklearn.mixture.GaussianMixture(**options).fit(X)
    assert_same_model(ours, peer)
    assert (ours.n_iter_, ours.backend_) == (6, backend_name)
    np.testing.assert_allclose(ours.lower_bound_, peer.lower_bound_)
    for method in ("predict", "predict_proba", "score_samples", "score", "aic", "bic"):
        np.testing.assert_allclose(getattr(ours, method)(X), getattr(peer, method)(X), 1e-7)


def test_default_fit_on_every_backend(backend_name):
    X, labels = three_blobs(150)
    model = GaussianMixture(3, random_state=0, backend=backend_name)
    assert same_partition(model.fit_predict(X.astype(np.float32)), labels)
    assert all(getattr(model, name).dtype == np.float32 for name in PARAMETERS)
    assert same_partition(model.predict(X.tolist()), labels)


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("k", [1, 2, 3])
def test_iris(k, kind):
    expected = IRIS_LOG_LIKELIHOODS[k][TYPES.index(kind)]
    for seed in range(4):
        found = 150 * GaussianMixture(k, covariance_type=kind, random_state=seed).fit(IRIS).score(
            IRIS
        )
        assert expected - 1e-3 < found < expected + (1 if k == 3 else 1e-3)


def test_criteria():
    model = GaussianMixture(2, random_state=0).fit(IRIS)
    deviance, m = 2 * 214.3547, 1 + 2 * 4 + 2 * 10
    assert model.bic(IRIS) == pytest.approx(deviance + m * np.log(150), abs=1e-3)
    assert model.aicc(IRIS) == pytest.approx(deviance + 2 * m + 2 * m * 30 / 120, abs=1e-3)
    assert np.isnan(model.aicc(IRIS[: m + 1]))
    assert model.bic(IRIS, np.full(150, 2)) == pytest.approx(model.bic(np.tile(IRIS, (2, 1))))


@unconverged
@pytest.mark.parametrize("kind", TYPES)
def test_weights(host_backend_name, kind):
    X = clustered(300, 5, 3, spread=1.0)
    weights = np.random.default_rng(0).integers(3, size=len(X))
    options = plain_em(X, 3, kind) | {"backend": host_backend_name, "outlier_component": True}
    repeated = GaussianMixture(**options).fit(X.repeat(weights, axis=0))
    X = np.where(weights[:, None] > 0, X, 1e100)
    assert_same_model(GaussianMixture(**options).fit(X, sample_weight=weights), repeated)


@unconverged
@pytest.mark.parametrize("kind", TYPES)
def test_streaming_gives_the_resident_result(host_backend_name, kind):
    X = clustered(4000, 5, 3, spread=1.0)
    options = plain_em(X, 3, kind) | {"backend": host_backend_name}
    resident = GaussianMixture(**options).fit(X)
    streamed = GaussianMixture(**options, memory_limit="200kB").fit(X)
    assert_same_model(streamed, resident)
    np.testing.assert_allclose(streamed.predict_proba(X), resident.predict_proba(X), atol=1e-9)


@unconverged
def test_chunks_weights_outliers_and_a_far_query_on_every_backend(backend_name):
    X = clustered(400, 5, 3, np.float32)
    weights = np.arange(400) % 3
    options = plain_em(X, 3, "tied", 2) | {"outlier_component": True, "memory_limit": 50_000}
    found, expected = (
        GaussianMixture(**options, backend=name).fit(X, sample_weight=weights)
        for name in (backend_name, "numpy")
    )
    assert_same_model(found, expected, 1e-4)
    plain = GaussianMixture(**plain_em(X, 3, "full", 1), backend=backend_name).fit(X)
    assert plain.predict_proba(X[:2] * np.float32(1e20)).max(axis=1).tolist() == [1, 1]


def test_bits_do_not_depend_on_threads(monkeypatch):
    X = clustered(40_000, 8, 6, np.float32)
    fits = []
    for threads in "13":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        fits.append(GaussianMixture(6, random_state=0, backend="cpu").fit(X))
    assert_same_model(*fits, tolerance=0)


@unconverged
def test_memory_does_not_grow_with_rows_times_components(host_backend_name):
    X = clustered(30_000, 2, 128, np.float32, spread=30)
    model = GaussianMixture(**plain_em(X, 128, "full", 1), backend=host_backend_name)
    model.fit(X[:200])
    tracemalloc.start()
    model.fit_predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(X) * 128 * 4 / 2


@pytest.mark.parametrize("kind", TYPES)
def test_momentum_is_monotone_and_saves_iterations(kind):
    X = clustered(1000, 2, 3, spread=1.2, seed=3)
    hurried = GaussianMixture(**plain_em(X, 3, kind, 1000) | {"tol": "auto"}).fit(X)
    assert np.diff(hurried.lower_bounds_).min() > -1e-12
    with pytest.warns(ConvergenceWarning):
        plain = GaussianMixture(**plain_em(X, 3, kind, hurried.n_iter_)).fit(X)
    assert hurried.lower_bound_ > plain.lower_bound_


@unconverged
def test_warm_start_goes_on():
    X = clustered(300, 3, 3, spread=1.0)
    whole = GaussianMixture(**plain_em(X, 3, "full", 4)).fit(X)
    halves = GaussianMixture(**plain_em(X, 3, "full", 2), warm_start=True).fit(X).fit(X)
    assert_same_model(halves, whole)
    halves.set_params(max_iter=1, tol=1e-4)
    assert any(halves.fit(X).converged_ for _ in range(200))
    with pytest.raises(ValueError, match="cannot change"):
        halves.set_params(
            n_components=2, weights_init=None, means_init=None, precisions_init=None
        ).fit(X)


@pytest.mark.parametrize("method", ["kmeans", "k-means++", "random", "random_from_data"])
def test_every_start_recovers_clear_groups(method):
    X, labels = three_blobs(300)
    found = GaussianMixture(3, init_params=method, n_init=2, random_state=0).fit_predict(X)
    assert same_partition(found, labels)


def test_given_means_keep_their_order_and_get_their_own_rows_shape():
    X, labels = three_blobs(600)
    X[labels == 1] = [10, 0] + (X[labels == 1] - [10, 0]) / 10
    model = GaussianMixture(3, means_init=[[0, 0], [10, 0], [0, 10]], max_iter=0).fit(X)
    np.testing.assert_allclose(model.covariances_[:, 0, 0], [1, 0.01, 1], rtol=0.3)
    np.testing.assert_array_equal(model.predict(X), labels)


@pytest.mark.parametrize("kind", TYPES)
def test_samples_follow_the_model(kind):
    model = GaussianMixture(2, covariance_type=kind, random_state=0).fit(IRIS)
    X, labels = model.sample(20_000)
    refitted = GaussianMixture(2, covariance_type=kind, means_init=model.means_).fit(X)
    np.testing.assert_allclose(np.bincount(labels) / len(X), model.weights_, atol=0.02)
    np.testing.assert_allclose(refitted.means_, model.means_, atol=0.03)
    np.testing.assert_allclose(refitted.covariances_, model.covariances_, atol=0.03)


def test_a_model_can_be_set_by_hand_from_any_root_of_the_precision():
    covariance = np.array([[2.0, 0.7], [0.7, 1.0]])
    model = GaussianMixture(1)
    model.weights_, model.means_ = np.ones(1), np.zeros((1, 2))
    model.precisions_cholesky_ = np.linalg.cholesky(np.linalg.inv(covariance))[None]
    expected = multivariate_normal(cov=covariance).logpdf(IRIS[:, :2])
    np.testing.assert_allclose(model.score_samples(IRIS[:, :2]), expected)


def test_pipeline_pickle_and_progress(capsys):
    pipeline = make_pipeline(StandardScaler(), GaussianMixture(2, random_state=0, verbose=1))
    labels = pipeline.fit_predict(IRIS)
    assert "EM" in capsys.readouterr().err
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(pipeline)).predict(IRIS), labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_components": 151}, "n_components = 151, n_samples = 150"),
        ({"covariance_type": "round"}, "'covariance_type' parameter"),
        ({"reg_covar": -1}, "'reg_covar' parameter"),
        ({"weights_init": [0.5, 0.6]}, "should be normalized"),
        ({"weights_init": [-0.5, 1.5]}, "max value 1.50000, min value -0.50000"),
        ({"means_init": np.zeros((3, 4))}, r"shape of \(2, 4\), but got \(3, 4\)"),
        ({"precisions_init": np.ones((2, 4, 4))}, "symmetric, positive-definite"),
        ({"precisions_init": [1, 0], "covariance_type": "spherical"}, "should be positive"),
    ],
)
def test_bad_parameters_are_named_and_leave_the_fit(options, message):
    model = GaussianMixture(2, random_state=0).fit(IRIS)
    means = model.means_
    with pytest.raises(ValueError, match=message):
        model.set_params(**options).fit(IRIS)
    assert model.means_ is means


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("n_strays", [0, 15, 900])
def test_outlier_component_keeps_strays_out_of_the_covariances(kind, n_strays):
    X, labels = three_blobs()
    strays = np.random.default_rng(1).uniform(-200, 200, (n_strays, 2))
    X = np.vstack([X, strays])
    model = GaussianMixture(3, covariance_type=kind, outlier_component=True, random_state=0)
    found = model.fit_predict(X)
    kept = found[:3000] >= 0
    assert kept.mean() > 0.995
    assert same_partition(found[:3000][kept], labels[kept])
    assert (found[3000:] == -1).sum() >= 0.98 * n_strays
    assert np.abs(model.covariances_).max() < 1.15
    assert model.outlier_weight_ == pytest.approx(n_strays / len(X), abs=0.005)
    assert model.outlier_weight_ + model.weights_.sum() == pytest.approx(1)
    probabilities = model.predict_proba([[0, 0], [1e6, 0]])
    np.testing.assert_allclose(probabilities[:, -1], [0, 1], atol=0.01)
    assert (model.sample(5000)[1] == -1).mean() == pytest.approx(model.outlier_weight_, abs=0.02)


@cuda_backends
@pytest.mark.parametrize("kind", TYPES)
def test_predict_of_float32_rows_at_a_boundary_equals_float64(backend_name, kind):
    X = clustered(400, 6, 2, np.float32, spread=1.0)
    model = GaussianMixture(2, covariance_type=kind, random_state=0, backend="numpy").fit(X)
    labels = model.predict(X)
    inside, outside = (X[labels == label][:100].astype(np.float64) for label in (0, 1))
    for _ in range(40):
        middle = (inside + outside) / 2
        is_inside = (model.predict(middle) == 0)[:, None]
        inside, outside = np.where(is_inside, middle, inside), np.where(is_inside, outside, middle)
    queries = inside.astype(np.float32)
    expected = model.predict(queries.astype(np.float64))
    assert 20 < expected.sum() < 80
    np.testing.assert_array_equal(model.set_params(backend=backend_name).predict(queries), expected)
