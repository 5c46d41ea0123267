import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.cluster import hierarchy
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpukm import BisectingKMeans
from gpukm.algorithms.tree import cut
from tests.samples import clustered, same_partition, three_blobs

STRATEGIES = ["biggest_inertia", "largest_cluster"]


def extremes(X, n_clusters, random_state):
    return X[[X[:, 0].argmin(), X[:, 0].argmax()]]


@parametrize_with_checks(
    [BisectingKMeans(3, n_init=2)],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "holds from the same start only"
    },
)
def test_is_a_scikit_learn_estimator(estimator, check):
    check(estimator)


@pytest.mark.parametrize("memory_limit", [None, "30kB"])
def test_labels_and_inertia_are_those_of_predict(backend_name, memory_limit):
    X, weights = clustered(300, 3, 6, np.float32), np.arange(300) % 3
    options = {"backend": backend_name, "memory_limit": memory_limit}
    model = BisectingKMeans(4, n_init=1, max_iter=3, random_state=0, **options)
    model.fit(X, sample_weight=weights)
    assert_array_equal(model.labels_, model.predict(X))
    assert_array_equal(np.unique(model.labels_), np.arange(4))
    gaps = X.astype(np.float64) - model.cluster_centers_[model.labels_]
    assert model.inertia_ == pytest.approx(weights @ (gaps**2).sum(axis=1), rel=1e-6)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("memory_limit", [None, "60kB"])
@pytest.mark.parametrize("init", ["random", "k-means++", extremes])
def test_the_tree_replays_its_splits(host_backend_name, strategy, memory_limit, init):
    X, k = clustered(600, 3, 8), 12
    options = {"bisecting_strategy": strategy, "memory_limit": memory_limit, "init": init}
    model = BisectingKMeans(k, tol=0, random_state=1, backend=host_backend_name, **options).fit(X)
    tree = model.linkage_matrix_
    assert hierarchy.is_valid_linkage(tree) and hierarchy.is_monotonic(tree)
    assert_array_equal(hierarchy.leaves_list(tree), np.arange(k))
    for count in range(1, k):
        before, after = cut(tree, count)[model.labels_], cut(tree, count + 1)[model.labels_]
        groups = [X[before == label] for label in range(count)]
        costs = [group.var(axis=0).sum() * len(group) for group in groups]
        assert tree[-count, 2] == pytest.approx(sum(costs))
        scores = costs if strategy == "biggest_inertia" else list(map(len, groups))
        (split,) = (j for j in range(count) if len(set(after[before == j])) == 2)
        assert scores[split] == max(scores)


def test_weights_are_repeats_from_the_same_start(host_backend_name):
    X, weights = clustered(200, 2, 5), np.arange(200) % 3 + 1
    for strategy in STRATEGIES:
        model = BisectingKMeans(
            6, init=extremes, bisecting_strategy=strategy, backend=host_backend_name
        )
        weighted = model.fit(X, sample_weight=weights).cluster_centers_
        assert_allclose(weighted, model.fit(X.repeat(weights, axis=0)).cluster_centers_)


def test_origin_and_unit_do_not_matter(host_backend_name):
    X, truth = three_blobs()
    for moved in (X + 1.7e9, np.float32(X + 1e5), np.float32(X * 1e20), np.float32(X * 1e-25)):
        model = BisectingKMeans(3, random_state=0, backend=host_backend_name).fit(moved)
        assert same_partition(model.labels_, truth)
        assert_array_equal(model.predict(moved), model.labels_)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("memory_limit", [None, "4kB"])
def test_copies_are_never_split(host_backend_name, strategy, memory_limit):
    X = np.repeat([[0.1], [5.3], [5.7]], [90, 5, 1], axis=0)
    options = {"bisecting_strategy": strategy, "memory_limit": memory_limit}
    model = BisectingKMeans(3, random_state=0, backend=host_backend_name, **options)
    assert same_partition(model.fit_predict(X), X[:, 0])
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(3\)") as caught:
        model.set_params(n_clusters=6).fit(X)
    assert len(caught) == 1 and model.inertia_ == 0
    assert model.cluster_centers_.shape == (6, 1)
    assert hierarchy.is_valid_linkage(model.linkage_matrix_)
    assert_array_equal(model.predict(X), model.labels_)


def test_one_cluster_and_one_per_row():
    X = clustered(30, 2, 3)
    model = BisectingKMeans(1).fit(X)
    assert_allclose(model.cluster_centers_, [X.mean(axis=0)])
    assert model.linkage_matrix_.shape == (0, 4) and not model.predict(X).any()
    assert sorted(BisectingKMeans(30).fit_predict(X)) == list(range(30))


def test_a_tree_deeper_than_the_stack():
    X = 1.2 ** np.arange(1200.0)[:, None]

    def peel(X, n_clusters, random_state):
        return X[-2:]

    model = BisectingKMeans(1100, init=peel, max_iter=1, backend="numpy").fit(X)
    assert_array_equal(model.predict(X), model.labels_)


@pytest.mark.parametrize(
    "options",
    [{"init": np.zeros((2, 2))}, {"n_init": 0}, {"bisecting_strategy": "x"}, {"n_clusters": 31}],
)
def test_bad_parameters(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        BisectingKMeans(**options).fit(clustered(30, 2, 3))
