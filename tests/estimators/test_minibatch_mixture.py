import numpy as np
import pytest

from gpukm import GaussianMixture, MiniBatchGaussianMixture
from tests.samples import clustered, same_partition, three_blobs

pytestmark = pytest.mark.filterwarnings("error")
every_type = pytest.mark.parametrize("kind", ["full", "tied", "diag", "spherical"])


@every_type
def test_fit_comes_close_to_full_em_in_less_than_two_passes(kind):
    X = clustered(150_000, 5, 4, np.float32, spread=1.5)
    options = {"covariance_type": kind, "random_state": 0, "backend": "cpu"}
    online = MiniBatchGaussianMixture(4, batch_size=1024, **options).fit(X)
    assert GaussianMixture(4, **options).fit(X).score(X) - online.score(X) < 0.005
    assert online.converged_
    assert online.n_iter_ <= 2


def test_fit_on_every_backend(backend_name):
    X, labels = three_blobs(300)
    model = MiniBatchGaussianMixture(
        3, batch_size=100, tol=0.05, random_state=0, backend=backend_name
    )
    assert same_partition(model.fit_predict(X), labels)


def test_weights_and_streaming(host_backend_name):
    X, labels = three_blobs(30_000)
    options = {"batch_size": 512, "memory_limit": "1MB", "backend": host_backend_name}
    model = MiniBatchGaussianMixture(2, random_state=0, **options).fit(X, sample_weight=labels)
    order = model.weights_.argsort()
    np.testing.assert_allclose(model.weights_[order], [1 / 3, 2 / 3], atol=0.03)
    np.testing.assert_allclose(model.means_[order], [[10, 0], [0, 10]], atol=0.15)


@every_type
def test_partial_fit_averages_a_stream(kind):
    X = clustered(40_000, 3, 3, np.float32) + np.float32(1e5)
    options = {"covariance_type": kind, "random_state": 0, "backend": "cpu"}
    model = MiniBatchGaussianMixture(3, **options)
    for batch in np.split(X, 200):
        model.partial_fit(batch)
    assert model.n_steps_ == 200
    assert GaussianMixture(3, **options).fit(X).score(X) - model.score(X) < 0.005


def test_a_rare_component_survives_batches_without_it():
    X = np.random.default_rng(0).normal(size=(20_000, 2))
    X[:100] += 50
    model = MiniBatchGaussianMixture(2, random_state=0).partial_fit(X[:1000])
    for batch in np.split(X[1000:], 19):
        model.partial_fit(batch)
    model.partial_fit(X[:1])
    rare = model.weights_.argmin()
    np.testing.assert_allclose(model.means_[rare], 50, atol=0.3)
    np.testing.assert_allclose(model.covariances_[rare], np.eye(2), atol=0.3)


def test_the_outlier_box_grows_with_the_stream():
    X, _ = three_blobs()
    X[::20] = np.random.default_rng(0).uniform(-100, 100, (150, 2))
    model = MiniBatchGaussianMixture(3, outlier_component=True, random_state=0)
    for batch in np.split(X, 10):
        model.partial_fit(batch)
    np.testing.assert_array_equal(model.outlier_bounds_, [X.min(axis=0), X.max(axis=0)])
    assert model.outlier_weight_ == pytest.approx(0.05, abs=0.005)
    assert model.covariances_.max() < 1.2


def test_a_bad_batch_loses_nothing():
    X, _ = three_blobs()
    model = MiniBatchGaussianMixture(3, random_state=0).fit(X)
    means, n_steps = model.means_, model.n_steps_
    for bad in (X[:, :1], np.full((5, 2), np.nan)):
        with pytest.raises(ValueError, match=r"1 features|NaN"):
            model.partial_fit(bad)
    assert model.means_ is means
    assert model.partial_fit(X).n_steps_ == n_steps + 1


def test_partial_fit_follows_a_changed_reg_covar():
    X = np.random.default_rng(0).normal(size=(50, 2))
    model = MiniBatchGaussianMixture(backend="numpy").partial_fit(X)
    model.set_params(reg_covar=5.0).partial_fit(X)
    assert model.reg_covar_.tolist() == [5, 5]
    assert model.covariances_[0, 0, 0] > 3


def test_partial_fit_skips_an_empty_batch():
    X = np.random.default_rng(0).normal(size=(100, 2))
    model = MiniBatchGaussianMixture(2, random_state=0).partial_fit(X)
    expected = model.means_.copy()
    np.testing.assert_array_equal(model.partial_fit(X[:0]).means_, expected)


@pytest.mark.parametrize("seed", range(3))
def test_fit_finds_a_rare_distant_cluster(seed):
    X = np.random.default_rng(0).normal(size=(150_000, 2))
    X[:30] -= 500
    labels = MiniBatchGaussianMixture(2, random_state=seed).fit_predict(X)
    assert sorted(np.bincount(labels)) == [30, 149_970]
