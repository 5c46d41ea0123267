import numpy as np
import pandas as pd
import pytest
from scipy.cluster import hierarchy
from scipy.spatial.distance import pdist, squareform
from sklearn import cluster
from sklearn.datasets import load_iris
from sklearn.exceptions import NotFittedError
from sklearn.metrics import pairwise_distances
from sklearn.metrics.pairwise import haversine_distances
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpukm import AgglomerativeClustering, linkage
from gpukm.algorithms.linkage import METHODS
from gpukm.protocols import BackendUnavailableError
from tests.samples import clustered, same_partition, three_blobs


@parametrize_with_checks([AgglomerativeClustering()])
def test_scikit_learn_contract(estimator, check):
    check(estimator)


@pytest.mark.parametrize("method", ["ward", "average", "complete"])
@pytest.mark.parametrize("cut", [{"n_clusters": 7}, {"n_clusters": None, "distance_threshold": 2}])
def test_attributes_equal_scikit_learns(method, cut):
    X = clustered(120, 3, 5)
    ours = AgglomerativeClustering(linkage=method, **cut).fit(X)
    theirs = cluster.AgglomerativeClustering(linkage=method, **cut).fit(X)
    assert hasattr(ours, "distances_") == hasattr(theirs, "distances_")
    for name in (name for name in vars(theirs) if name.endswith("_")):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), err_msg=name)


@pytest.mark.parametrize(("k", "r_squared"), [(2, 0.7726), (3, 0.8836), (4, 0.9137)])
def test_ward_on_iris(k, r_squared):
    X = load_iris().data
    model = AgglomerativeClustering(k).fit(X)
    within = sum(
        len(part) * part.var(axis=0).sum() for part in (X[model.labels_ == j] for j in range(k))
    )
    assert 1 - within / (len(X) * X.var(axis=0).sum()) == pytest.approx(r_squared, abs=5e-5)


@pytest.mark.parametrize("method", METHODS)
def test_cuts_agree_with_refits_and_with_scipy(method):
    X = clustered(150, 6, 1)
    model = AgglomerativeClustering(linkage=method).fit(X)
    tree = model.linkage_matrix_
    assert (np.diff(tree[:, 2]) < 0).any() == (method == "centroid")
    for k in (1, 10, 150):
        labels = model.cut(k)
        assert set(labels) == set(range(k))
        np.testing.assert_array_equal(
            labels, AgglomerativeClustering(k, linkage=method).fit_predict(X)
        )
    for height in np.linspace(0, 1.01 * tree[:, 2].max(), 30):
        assert same_partition(
            model.cut(height=height), hierarchy.fcluster(tree, height, "distance")
        )


def test_a_merge_at_the_height_of_the_cut_is_undone():
    model = AgglomerativeClustering(None, distance_threshold=1, linkage="single")
    assert model.fit([[0], [1], [1.5]]).n_clusters_ == 2
    np.testing.assert_array_equal(model.cut(height=1), model.labels_)


def test_a_deep_tree_is_cut_without_recursion():
    model = AgglomerativeClustering(3, linkage="single").fit(np.arange(3000.0)[:, None] ** 2)
    assert sorted(np.bincount(model.labels_)) == [1, 1, 2998]


@pytest.mark.parametrize(
    "arguments",
    [{}, {"n_clusters": 2, "height": 1}, {"n_clusters": 0}, {"n_clusters": 9}, {"height": np.nan}],
)
def test_bad_cuts_are_refused(arguments):
    with pytest.raises(NotFittedError):
        AgglomerativeClustering().cut(**arguments)
    with pytest.raises(ValueError, match=r"clusters|height"):
        AgglomerativeClustering().fit(np.eye(4)).cut(**arguments)


def test_every_form_of_distances_gives_the_same_labels():
    X, y = three_blobs(300)
    for given in (pdist(X), pairwise_distances(X), pairwise_distances(X.astype("f4"))):
        model = AgglomerativeClustering(3, metric="precomputed", linkage="average").fit(given)
        assert same_partition(model.labels_, y)
        assert model.n_features_in_ == 300
    model = AgglomerativeClustering(3, metric=lambda a, b: abs(a - b).max(), linkage="single")
    assert same_partition(model.fit_predict(pd.DataFrame(X[:30], columns=["a", "b"])), y[:30])
    assert list(model.feature_names_in_) == ["a", "b"]


def changed(row, column, value):
    distances = squareform(pdist(clustered(300, 2, 2)))
    distances[row, column] = value
    return distances


@pytest.mark.parametrize(
    ("distances", "message"),
    [
        (changed(290, 3, 99), "not symmetric, as at row 3, column 290"),
        (np.eye(3) - 1, "negative values"),
        (changed(1, 2, np.nan), "NaN"),
        (changed(5, 5, 1), "diagonal, as at row 5"),
        (np.ones((5, 3)), r"square, got matrix of shape \(5, 3\)"),
        (np.ones(4), "condensed"),
        (np.array([1, np.inf, 1]), "entry 1 .* is inf"),
        (np.ma.masked_equal([1, 2, 3], 3), "entry 2 .* is nan"),
        ([1, -2, 3], "entry 1 .* is -2"),
        (np.ones(0), "minimum of 2"),
    ],
)
def test_bad_distances_are_refused(distances, message):
    with pytest.raises(ValueError, match=message):
        linkage(distances, "average", "precomputed")


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"connectivity": np.eye(3)}, "connectivity is not supported"),
        ({"metric": "manhattan"}, "Ward can only work with euclidean"),
        ({"metric": "precomputed", "linkage": "centroid"}, "Centroid can only"),
        ({"metric": "cosine", "linkage": "single"}, "all zeros at row 1"),
        ({"metric": "nonsense", "linkage": "single"}, "nonsense"),
        ({"metric": 3}, "'metric' parameter"),
        ({"linkage": "median"}, "'linkage' parameter"),
        ({"n_clusters": 4}, "more clusters than samples"),
        ({"n_clusters": None}, "Exactly one of"),
        ({"memory_limit": 100}, "all 3 rows"),
    ],
)
def test_bad_parameters_are_refused(parameters, message):
    model = AgglomerativeClustering(**parameters)
    with pytest.raises(ValueError, match=message):
        model.fit([[1, 2, 3], [0, 0, 0], [2, 1, 5]])
    assert not hasattr(model, "labels_")


@pytest.mark.parametrize("method", ["average", "complete"])
def test_a_matrix_past_the_limit_is_refused_before_any_row_is_read(method):
    X = np.broadcast_to(np.nan, (1_000_000, 2))
    with pytest.raises(MemoryError, match=r"need 8 TB.* 2 GB.*15,811 rows.*ward"):
        linkage(X, method, backend="numpy", memory_limit="2GB")


def test_trees_are_cached_in_memory(tmp_path, monkeypatch):
    X = clustered(50, 2, 3)
    first = AgglomerativeClustering(memory=str(tmp_path)).fit(X)
    monkeypatch.setattr("gpukm.algorithms.linkage._merge_points", None)
    second = AgglomerativeClustering(5, memory=str(tmp_path)).fit(X)
    np.testing.assert_array_equal(second.labels_, first.cut(5))


def test_rows_that_arrive_in_chunks_give_the_same_tree(tmp_path):
    X = clustered(400, 2, 3)
    np.save(tmp_path / "rows.npy", X)
    np.testing.assert_array_equal(
        linkage(tmp_path / "rows.npy", "ward", backend="numpy", memory_limit="20kB"),
        linkage(X, "ward", backend="numpy"),
    )


@pytest.mark.parametrize(
    ("method", "d", "tries_cuda"), [("ward", 9, True), ("ward", 8, False), ("centroid", 9, False)]
)
def test_auto_takes_a_gpu_only_where_it_can_win(method, d, tries_cuda, monkeypatch):
    tried = []

    def open_cuda():
        tried.append("cuda")
        raise BackendUnavailableError

    monkeypatch.delenv("GPUKM_BACKEND", raising=False)
    monkeypatch.setattr("gpukm.backends.cuda.open_backend", open_cuda)
    assert AgglomerativeClustering(linkage=method).fit(clustered(5000, d, 3)).backend_ == "cpu"
    assert bool(tried) == tries_cuda


def test_single_linkage_reads_given_distances_in_place():
    X = clustered(300, 2, 3)
    square = squareform(pdist(X))
    for given in (pdist(X), square):
        tree = linkage(given, "single", "precomputed", memory_limit="100kB")
        np.testing.assert_array_equal(tree, hierarchy.linkage(X))
    with pytest.raises(MemoryError, match="need 720 kB"):
        linkage(square.astype(int), "single", "precomputed", memory_limit="100kB")


@pytest.mark.parametrize("method", ["ward", "centroid"])
def test_mean_methods_take_condensed_euclidean_distances(method):
    rows = np.random.default_rng(0).normal(size=(30, 3))
    np.testing.assert_allclose(linkage(pdist(rows), method), linkage(rows, method))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_float32_rounding_on_the_diagonal_is_accepted(dtype):
    distances = np.array([[5e-7, 0.001, 0.01], [0.001, 0, 0.009], [0.01, 0.009, -2e-7]], dtype)
    assert linkage(distances, "average", "precomputed")[-1, 2] == pytest.approx(0.0095)


def test_a_distance_matrix_passed_as_rows_warns():
    with pytest.warns(UserWarning, match="metric='precomputed'"):
        linkage(np.array([[0.0, 1, 10], [1, 0, 9], [10, 9, 0]]), "average")


def test_haversine_matches_scikit_learn_and_refuses_degrees():
    degrees = np.random.default_rng(0).uniform([-90, -180], [90, 180], (40, 2))
    expected = linkage(haversine_distances(np.radians(degrees)), "average", "precomputed")
    np.testing.assert_allclose(linkage(np.radians(degrees), "average", "haversine"), expected)
    with pytest.raises(ValueError, match="in radians"):
        linkage(degrees, "average", "haversine")
