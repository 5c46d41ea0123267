from functools import partial

import numpy as np
import pytest
from scipy.spatial.distance import cdist, squareform

from gpukm.algorithms.distances import checked_distances
from gpukm.backends import open_backend
from tests.samples import clustered

pytestmark = pytest.mark.usefixtures("searched_by_pairs")


def unit(X):
    return X / 2.0 ** np.frexp(np.abs(X).max())[1]


def assert_nearest(found, queries, costs, exact=False):
    """`costs` has a row for each query, with infinity where a slot may not be chosen."""
    least = costs.min(axis=1)
    np.testing.assert_allclose(found.costs, least, rtol=1e-12)
    np.testing.assert_allclose(costs[np.arange(len(queries)), found.slots], least, rtol=1e-12)
    if exact:
        keys = np.where(costs == least[:, None], queries[:, None] ^ np.arange(costs.shape[1]), 1e9)
        np.testing.assert_array_equal(found.slots, keys.argmin(axis=1))


def merge_at_random(clusters, sizes, costs_of, counts):
    """Check searches between batches of arbitrary merges. `costs_of` takes each slot's members."""
    rng = np.random.default_rng(1)
    members = np.diag(sizes)
    for count in counts:
        alive = rng.permutation(np.flatnonzero(members.any(axis=1)))
        kept, absorbed, alive = alive[:count], alive[count : 2 * count], alive[::-1]
        if count == 1:
            clusters.merge_one(int(kept[0]), int(absorbed[0]))
        elif count:
            clusters.merge(kept, absorbed)
        members[kept] += members[absorbed]
        members[absorbed] = 0
        alive = np.setdiff1d(alive, absorbed)
        costs = np.full(members.shape, np.inf)
        costs[np.ix_(alive, alive)] = costs_of(members[alive])
        np.fill_diagonal(costs, np.inf)
        queries = rng.permutation(alive)[: max(2, 3 * len(alive) // 4)]
        found = clusters.nearest(queries)
        assert_nearest(found, queries, costs[queries])
        assert clusters.nearest_one(int(queries[0])) == (found.slots[0], found.costs[0])


def check_means(backend, X, ward, counts):
    sizes = np.random.default_rng(0).integers(1, 9, len(X)).astype(float)

    def costs_of(members):
        size = members.sum(axis=1)
        means = members @ X / size[:, None]
        return cdist(means, means, "sqeuclidean") * (
            2 / np.add.outer(1 / size, 1 / size) if ward else 1
        )

    clusters = backend.mean_clusters(X.copy(), sizes.copy(), ward=ward)
    merge_at_random(clusters, sizes, costs_of, counts)


@pytest.mark.parametrize(("n", "d", "ward"), [(65, 1, True), (130, 3, False), (63, 33, True)])
def test_means_follow_their_merges(backend, n, d, ward):
    check_means(backend, unit(clustered(n, d, 3)), ward, [0, 1, n // 3, 1, n // 4])


@pytest.mark.parametrize("ward", [False, True])
@pytest.mark.parametrize(("n", "d", "k"), [(1025, 2, 5), (900, 15, 1), (700, 99, 1), (700, 70, 9)])
def test_means_follow_their_merges_in_deep_trees(host_backend_name, n, d, k, ward):
    X = unit(clustered(n, d, k))
    check_means(open_backend(host_backend_name), X, ward, [0, 3, 1, 100, 1, 250, 2])


def pooled(base, method, members):
    if method == "average":
        weights = members / members.sum(axis=1, keepdims=True)
        return weights @ base @ weights.T
    rows = np.array([np.max(base[inside > 0], axis=0) for inside in members])
    return np.array([np.max(rows[:, inside > 0], axis=1) for inside in members])


@pytest.mark.parametrize("method", ["complete", "average"])
@pytest.mark.parametrize("n", [33, 290])
def test_a_matrix_follows_its_merges(backend, method, n):
    rng = np.random.default_rng(0)
    base = rng.random((n, n))
    base += base.T
    sizes = rng.integers(1, 9, n).astype(float)

    clusters = backend.matrix_clusters(backend.upload(base.copy()), sizes.copy(), method)
    merge_at_random(clusters, sizes, partial(pooled, base, method), [1, n // 3, 1, n // 4, 2])


@pytest.mark.parametrize("method", ["complete", "average"])
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "manhattan"])
def test_pairs_follow_their_merges(host_backend_name, method, metric):
    X = unit(clustered(600, 3, 4))
    sizes = np.random.default_rng(0).integers(1, 9, len(X)).astype(float)
    base = cdist(X, X, metric.replace("manhattan", "cityblock"))
    clusters = open_backend(host_backend_name).pair_clusters(X, sizes.copy(), method, metric)
    merge_at_random(clusters, sizes, partial(pooled, base, method), [250, 1, 150, 90, 1, 50, 20])


def check_groups(backend, X, labels, manhattan, queries, exact=False):
    groups = backend.point_groups(X.copy(), manhattan=manhattan)
    groups.regroup(labels)
    costs = cdist(X[queries], X, "cityblock" if manhattan else "sqeuclidean")
    costs[labels[queries, None] == labels] = np.inf
    found = groups.nearest_outside(queries, np.full(len(queries), np.inf))
    assert_nearest(found, queries, costs, exact)
    limits = found.costs * np.where(queries % 2, 0.9, 1 + 1e-9)
    limited = groups.nearest_outside(queries, limits)
    gave_up = (limited.slots < 0) & (limits <= found.costs)
    np.testing.assert_array_equal(limited.slots, np.where(gave_up, -1, found.slots))
    np.testing.assert_array_equal(limited.costs, np.where(gave_up, limits, found.costs))
    assert not len(groups.nearest_outside(queries[:0], limits[:0]).slots)


@pytest.mark.parametrize("manhattan", [False, True])
@pytest.mark.parametrize("d", [2, 37])
def test_the_nearest_outside_a_group_breaks_ties_by_xor(backend, manhattan, d):
    X = np.random.default_rng(0).integers(4, size=(300, d)) / 4
    labels = (X[:, 0] > 0.3) + 2 * (np.arange(300) % 7 == 0)
    check_groups(backend, X, labels, manhattan, np.arange(299, 0, -4), exact=True)


@pytest.mark.parametrize("manhattan", [False, True])
@pytest.mark.parametrize("spread", [1e-5, 1e-7, 1e-9, 1e-30])
def test_gaps_that_float32_blurs_or_loses(backend, manhattan, spread):
    rng = np.random.default_rng(0)
    # Two thirds sit at the origin, where the tiniest gaps survive in float64.
    X = (np.arange(90) % 3 == 0)[:, None] * rng.random(4) / 2 + spread * rng.normal(size=(90, 4))
    check_groups(backend, X, np.arange(90), manhattan, np.arange(90))


@pytest.mark.parametrize("d", [3, 80])
def test_large_groups_that_float32_cannot_resolve(host_backend_name, d):
    rng = np.random.default_rng(0)
    X = rng.random((3, d))[np.arange(5000) % 3] / 2 + 1e-10 * rng.normal(size=(5000, d))
    backend = open_backend(host_backend_name)
    check_groups(backend, X, np.arange(5000) // 7, False, np.arange(0, 5000, 25))


@pytest.mark.parametrize("blocks", [0, 1000])
def test_queries_in_several_launches_and_targets_in_one_part_or_many(backend, blocks, monkeypatch):
    monkeypatch.setattr("gpukm.backends.cuda.buffers.Limits.get_launch_flops", lambda *_: 1)
    monkeypatch.setattr("gpukm.backends.cuda.trees._BLOCKS_PER_MULTIPROCESSOR", blocks)
    check_groups(backend, unit(clustered(200, 3, 2)), np.arange(200) // 3, False, np.arange(70))


def test_nodes_are_named_in_order(backend):
    nodes = backend.name_merges(np.array([4, 0, 1, 2]), np.array([3, 1, 4, 3]))
    np.testing.assert_array_equal(nodes, [[3, 0, 5, 2], [4, 1, 6, 7], [2, 2, 4, 5]])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("n", [2, 15, 17, 128, 141, 300])
def test_given_distances(backend, n, dtype):
    rng = np.random.default_rng(n)
    upper = np.triu(rng.integers(50, size=(n, n)), 1).astype(dtype)
    square = upper + upper.T
    reached, costs = [0], []
    for _ in range(n - 1):
        nearest = square[reached].min(axis=0)
        nearest[reached] = np.inf
        reached.append(nearest.argmin())
        costs.append(nearest.min())
    for form in (square, squareform(square)):
        given = checked_distances(backend, form)
        assert form.flags.writeable
        np.testing.assert_array_equal(backend.full_matrix(given), square.astype("f8"), strict=True)
        assert [part.tolist() for part in backend.walk_outward(given)] == [reached, costs]

    for row, column in [(0, n - 1), (n - 1, n - 2), (n // 2, 0)]:
        for value in (-3, 99):
            changed = square.copy()
            changed[row, column] = value
            changed.flags.writeable = False
            gap = abs(value - square[row, column])
            assert backend.matrix_extremes(changed) == (changed.min(), changed.max(), gap)
