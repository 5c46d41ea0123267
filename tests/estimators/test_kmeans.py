import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpukm import KMeans, MiniBatchKMeans, kmeans_plusplus
from tests.samples import clustered, same_partition, squared_distances, three_blobs

BOTH = pytest.mark.parametrize("Model", [KMeans, MiniBatchKMeans])
IRIS = load_iris().data


@parametrize_with_checks(
    [KMeans(3, n_init=2), MiniBatchKMeans(3, max_iter=10)],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "holds from the same start only"
    },
)
def test_is_a_scikit_learn_estimator(estimator, check):
    check(estimator)


@BOTH
def test_pipeline_clone_and_pickle(Model):
    X, truth = three_blobs()
    pipeline = clone(make_pipeline(StandardScaler(), Model(3, random_state=0))).fit(X)
    assert same_partition(pickle.loads(pickle.dumps(pipeline)).predict(X), truth)
    assert len(pipeline.get_feature_names_out()) == 3


def test_iris_reaches_its_optimum_from_any_seed():
    for seed in range(30):
        assert KMeans(3, random_state=seed).fit(IRIS).inertia_ == pytest.approx(78.851441)
    assert KMeans(2, random_state=0).fit(IRIS).inertia_ == pytest.approx(152.347952)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_iterates_are_those_of_plain_lloyd(backend_name, dtype):
    X = clustered(600, 5, 4, dtype, spread=1)
    centers = X[:6]
    for _ in range(5):
        labels = squared_distances(X, centers).argmin(axis=1)
        centers = np.array([X[labels == j].mean(axis=0, dtype="f8") for j in range(6)], dtype)
    model = KMeans(6, init=X[:6], max_iter=5, tol=0, backend=backend_name).fit(X)
    squared = squared_distances(X, model.cluster_centers_)

    assert (model.n_iter_, model.backend_) == (5, backend_name)
    assert_allclose(model.cluster_centers_, centers, atol=50 * np.finfo(dtype).eps, strict=True)
    assert_array_equal(model.labels_, squared.argmin(axis=1))
    assert_array_equal(model.predict(X), model.labels_)
    assert model.inertia_ == pytest.approx(squared.min(axis=1).sum()) == -model.score(X)
    assert_allclose(model.transform(X), np.sqrt(squared), rtol=1e-5)


@BOTH
@pytest.mark.parametrize("init", ["k-means++", "k-means||", "farthest", "random"])
def test_each_start_recovers_blobs(Model, init, backend_name):
    X, truth = three_blobs(300)
    n_init = 12 if init == "random" else 2
    model = Model(3, init=init, n_init=n_init, max_iter=8, random_state=0, backend=backend_name)
    assert same_partition(model.fit_predict(X.astype("f4")), truth)


def test_callable_start():
    X, truth = three_blobs()
    model = KMeans(3, init=lambda X, k, random_state: X[random_state.randint(9) + np.arange(k)])
    assert same_partition(model.fit_predict(X), truth)


def test_farthest_first_takes_the_farthest_row_that_has_weight():
    X = np.array([[0.0], [1], [2], [100], [50], [1e6]])
    model = KMeans(3, init="farthest", n_init=1, max_iter=1, random_state=0)
    model.fit(X, sample_weight=[1, 1, 1, 1, 1, 0])
    assert sorted(model.cluster_centers_.ravel()) == [1, 50, 100]


@pytest.mark.parametrize("init", ["k-means++", "k-means||", "farthest"])
@pytest.mark.parametrize("memory_limit", [None, "400kB"])
def test_seeding_a_summary_finds_clusters_of_three_rows(init, memory_limit, host_backend_name):
    X = np.random.default_rng(0).normal(size=(60_000, 2))
    X[100:103] += 5e3
    X[-3:] -= 5e3
    options = {"backend": host_backend_name, "memory_limit": memory_limit, "random_state": 0}
    model = KMeans(3, init=init, max_iter=1, **options).fit(X)
    assert sorted(np.bincount(model.labels_)) == [3, 3, 59_994]


@pytest.mark.parametrize("n", [500, 40_000])
def test_kmeans_plusplus_gives_rows_with_weight(n, host_backend_name):
    X, weights = clustered(n, 3, 5, "f4", spread=50), np.arange(n) % 2
    options = {"sample_weight": weights, "random_state": 0, "backend": host_backend_name}
    centers, indices = kmeans_plusplus(X, 5, **options)
    assert_array_equal(centers, X[indices], strict=True)
    assert weights[indices].all()
    assert squared_distances(X, centers).min(axis=1).mean() < 15


def test_weights_are_repeats(backend_name):
    X = clustered(300, 4, 3, spread=1)
    weights = np.random.default_rng(0).integers(0, 4, len(X))
    start = np.vstack([X[:3], np.full((2, 4), 99)])
    model = KMeans(5, init=start, max_iter=6, backend=backend_name)
    weighted = clone(model).fit(X, sample_weight=weights)
    repeated = clone(model).fit(X.repeat(weights, axis=0))
    assert_allclose(weighted.cluster_centers_, repeated.cluster_centers_)
    assert weighted.inertia_ == pytest.approx(repeated.inertia_)


@BOTH
def test_cosine_clusters_directions(Model, backend_name):
    rng = np.random.default_rng(0)
    truth = np.arange(300) % 3
    directions = np.eye(6)[truth] + 0.05 * rng.normal(size=(300, 6))
    X = (directions * 10 ** rng.uniform(-3, 3, (300, 1))).astype("f4")
    model = Model(3, metric="cosine", n_init=2, random_state=0, backend=backend_name).fit(X)
    unit = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    cosine = 1 - unit @ model.cluster_centers_.T

    assert same_partition(model.labels_, truth)
    assert_allclose(np.linalg.norm(model.cluster_centers_, axis=1), 1, rtol=1e-6)
    assert_allclose(model.transform(X), cosine, atol=1e-6)
    assert model.inertia_ == pytest.approx(cosine.min(axis=1).sum(), rel=1e-4)


def test_partial_fit_keeps_running_means(backend_name):
    X, truth = three_blobs(600)
    model = MiniBatchKMeans(3, init=X[:3], backend=backend_name)
    for part in np.split(X, 6):
        model.partial_fit(part)
    assert model.n_steps_ == 6
    assert_allclose(model.cluster_centers_, [X[truth == j].mean(axis=0) for j in range(3)])
    assert_array_equal(model.labels_, truth[-100:])


def test_minibatch_moves_a_centre_that_nothing_needs():
    X, truth = three_blobs()
    model = MiniBatchKMeans(3, init=X[[0, 0, 1]] - [[0, 0], [9, 9], [0, 0]], random_state=0)
    for _ in range(60):
        model.partial_fit(X)
    assert same_partition(model.labels_, truth)


def test_minibatch_finds_the_few_rows_that_have_weight():
    X, truth = three_blobs(90_000)
    weights = np.zeros(len(X))
    weights[50_000:50_030] = 0.1
    model = MiniBatchKMeans(3, random_state=0).fit(X, sample_weight=weights)
    assert same_partition(model.labels_, truth)


def test_minibatch_without_labels_estimates_the_inertia():
    X, _ = three_blobs(30_000)
    model = MiniBatchKMeans(3, random_state=0, compute_labels=False).fit(X)
    assert not hasattr(model, "labels_")
    assert model.inertia_ == pytest.approx(-model.score(X), rel=0.05)


@BOTH
def test_verbose_shows_a_progress_bar(Model, capsys):
    Model(3).fit(IRIS)
    assert capsys.readouterr().err == ""
    Model(3, verbose=1).fit(IRIS)
    assert "iterations" in capsys.readouterr().err


@BOTH
@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"n_clusters": 0}, "'n_clusters' parameter"),
        ({"init": "best"}, "'init' parameter"),
        ({"init": np.zeros((2, 4))}, "number of clusters 8"),
        ({"tol": -1}, "'tol' parameter"),
        ({"metric": "manhattan"}, "'metric' parameter"),
        ({"backend": "tpu"}, "backend must be"),
    ],
)
def test_a_bad_parameter_is_named_and_nothing_is_fitted(Model, parameters, cause):
    model = Model(**parameters)
    with pytest.raises(ValueError, match=cause):
        model.fit(IRIS)
    assert not [name for name in vars(model) if name.endswith("_")]


def test_cosine_fit_drops_a_zero_row_of_weight_zero(backend_name):
    X, model = (
        np.array([[1.0, 0], [0, 1], [0, 0]]),
        KMeans(2, metric="cosine", backend=backend_name),
    )
    assert model.fit(X, sample_weight=[1, 1, 0]).inertia_ == 0
    assert not X[2].any()
    with pytest.raises(ValueError, match="all zeros at row 2"):
        model.fit(X, sample_weight=[1, 0, 1])
