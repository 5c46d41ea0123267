import tracemalloc

import numpy as np
import pytest
from scipy.cluster import hierarchy
from scipy.spatial.distance import pdist, squareform

from gpukm import linkage
from gpukm.algorithms import merging
from gpukm.algorithms.linkage import METHODS
from gpukm.backends import open_backend
from gpukm.backends.reference import trees
from tests.replay import assert_greedy
from tests.samples import clustered, three_blobs

ANY_METRIC = ["single", "average", "complete"]
GRID = np.indices((6, 6)).reshape(2, -1).T


pytestmark = pytest.mark.usefixtures("searched_by_pairs")


def hub(n):
    """Every row's nearest is the first, and after that merges, the next."""
    return np.diag(1 + np.arange(n) / n**2)


def awkward(name):
    rng = np.random.default_rng(0)
    return {
        "grid": GRID,
        "copies": rng.integers(3, size=(90, 2)),
        "equal": np.full((9, 3), 7.0),
        "equidistant": np.eye(33),
        "chain": np.arange(70.0)[:, None] ** 2,
        "hub": hub(70),
        "far blobs": rng.normal(size=(60, 2)) + 1e9 * rng.integers(2, size=(60, 1)),
        "scales": rng.normal(size=(60, 3)) * 10.0 ** rng.integers(-30, 30, size=(60, 1)),
        "pair": [[0.0], [1.0]],
    }[name]


@pytest.mark.parametrize(
    ("method", "heights"),
    [
        ("single", [1, 1, 3, 4]),
        ("complete", [1, 1, 4, 9]),
        ("average", [1, 1, 3.5, 6.166667]),
        ("centroid", [1, 1, 3.5, 6.166667]),
        ("ward", [1, 1, 4.041452, 9.553359]),
    ],
)
def test_heights_of_five_points(backend_name, method, heights):
    tree = linkage([[1], [2], [6], [7], [10]], method, backend=backend_name)
    np.testing.assert_allclose(tree[:, 2], heights, rtol=1e-6)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["grid", "copies", "equidistant", "far blobs"])
def test_ties_give_a_greedy_tree(backend_name, method, name):
    X = awkward(name)
    tree = linkage(X, method, backend=backend_name)
    assert_greedy(tree, X, method)
    if name == "grid":
        np.testing.assert_array_equal(tree, linkage(X, method, backend=backend_name))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["equal", "chain", "hub", "scales", "pair"])
def test_awkward_rows_give_a_greedy_tree(host_backend_name, method, name):
    X = awkward(name)
    assert_greedy(linkage(X, method, backend=host_backend_name), X, method)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("seed", range(6))
def test_random_lattice_points_give_a_greedy_tree(host_backend_name, method, seed, monkeypatch):
    if seed % 2:  # leaves most of the work to chains
        monkeypatch.setattr(merging, "_EFFORT_PER_STEP", 0.5)
    rng = np.random.default_rng(seed)
    X = rng.integers(1, rng.integers(3, 9), size=(rng.integers(20, 90), rng.integers(2, 5))) / 10
    metric = ["euclidean", "manhattan", "cosine"][seed // 2 if method in ANY_METRIC else 0]
    assert_greedy(linkage(X, method, metric, backend=host_backend_name), X, method, metric)


def assert_same_tree(tree, expected, rtol=1e-9):
    np.testing.assert_array_equal(tree[:, [0, 1, 3]], expected[:, [0, 1, 3]])
    np.testing.assert_allclose(tree[:, 2], expected[:, 2], rtol=rtol)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("n", "d"), [(700, 1), (1100, 3), (600, 17), (300, 130), (17, 3000)])
def test_equals_scipy_without_ties(host_backend_name, method, n, d):
    X = clustered(n, d, 4)
    assert_same_tree(linkage(X, method, backend=host_backend_name), hierarchy.linkage(X, method))


@pytest.mark.parametrize("method", ANY_METRIC)
@pytest.mark.parametrize("metric", ["cityblock", "cosine", "sqeuclidean", "chebyshev"])
def test_other_metrics_equal_scipy(backend_name, method, metric):
    X = clustered(40, 5, 3)
    tree = linkage(X, method, metric, backend=backend_name)
    assert_same_tree(tree, hierarchy.linkage(X, method, metric))


@pytest.mark.parametrize("method", ANY_METRIC)
def test_precomputed_distances_equal_scipy_and_are_left_alone(host_backend_name, method):
    condensed = np.random.default_rng(0).random(300 * 299 // 2)
    for given in (condensed, squareform(condensed)):
        before = given.copy()
        tree = linkage(given, method, "precomputed", backend=host_backend_name)
        assert_same_tree(tree, hierarchy.linkage(condensed, method))
        np.testing.assert_array_equal(given, before)


@pytest.mark.parametrize("method", ["ward", "single", "centroid"])
@pytest.mark.parametrize("d", [1, 5])
def test_rows_in_spatial_order_give_the_same_tree(method, d, monkeypatch):
    X = clustered(9000, d, 4)
    tree = linkage(X, method, backend="cpu")
    monkeypatch.setattr("gpukm.algorithms.linkage._ROWS_IN_CACHE", len(X) + 1)
    assert_same_tree(tree, linkage(X, method, backend="cpu"), 1e-7)


@pytest.mark.parametrize("method", ANY_METRIC)
@pytest.mark.parametrize("seed", range(3))
def test_tied_distances_give_a_greedy_tree(backend_name, method, seed):
    condensed = np.random.default_rng(seed).integers(5**seed * 4, size=30 * 29 // 2)
    tree = linkage(condensed, method, backend=backend_name)
    assert_greedy(tree, squareform(condensed), method, "precomputed")


def test_defaults_are_those_of_scipy():
    X = clustered(30, 2, 3)
    assert_same_tree(linkage(X), hierarchy.linkage(X))
    assert_same_tree(linkage(pdist(X).tolist()), hierarchy.linkage(X))


@pytest.mark.parametrize("method", METHODS)
def test_origin_and_unit_do_not_matter(host_backend_name, method):
    X = (three_blobs(200)[0] + 1.7e9) - 1.7e9
    expected = linkage(X, method, backend=host_backend_name)
    assert_same_tree(linkage(X + 1.7e9, method, backend=host_backend_name), expected, 1e-12)
    for unit in (1e-200, 1e120):
        tree = linkage(X * unit, method, backend=host_backend_name)
        assert_same_tree(tree, expected * [1, 1, unit, 1])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("unit", [1e20, 1e-25])
def test_float32_rows_give_the_float64_tree(host_backend_name, method, unit):
    X = (three_blobs(200)[0] * unit).astype(np.float32)
    expected = hierarchy.linkage(X.astype(np.float64), method)
    assert_same_tree(linkage(X, method, backend=host_backend_name), expected)


@pytest.mark.parametrize("method", METHODS)
def test_thousands_of_copies_merge_at_zero(host_backend_name, method):
    X = np.tile([[0.0, 1.0], [-0.0, 1.0], [3.0, 5.0]], (1500, 1))
    tree = linkage(X, method, backend=host_backend_name)
    assert hierarchy.is_valid_linkage(tree)
    assert not tree[:-1, 2].any()
    assert tree[-1, 2] == pytest.approx(5 * np.sqrt(2000) if method == "ward" else 5)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("X", [hub(300), np.eye(300), np.arange(300.0)[:, None] ** 2])
def test_hubs_and_chains_take_a_linear_number_of_searches(method, X, monkeypatch):
    search, counts = trees._search, []
    monkeypatch.setattr(
        trees,
        "_search",
        lambda queries, *rest: counts.append(len(queries)) or search(queries, *rest),
    )
    linkage(X, method, backend="numpy")
    assert len(X) - 1 <= sum(counts) <= 30 * len(X)


def test_tied_edges_that_form_a_cycle_lose_one():
    roots = merging._cycle_roots(np.array([3, 2, 5, 1, 4, 6, 7, 8, 1, 4]))
    np.testing.assert_array_equal(roots, [1, 1, 1, 1, 4, 1, 1, 1, 1, 4])


def test_name_merges_of_a_deep_tree(host_backend_name):
    n = 5000
    nodes = open_backend(host_backend_name).name_merges(np.zeros(n - 1, int), np.arange(1, n))
    np.testing.assert_array_equal(nodes[:, -1], [n - 1, 2 * n - 3, n])


@pytest.mark.parametrize("method", ["ward", "single", "average"])
@pytest.mark.parametrize("d", [3, 40])
def test_bits_do_not_depend_on_the_thread_count(method, d, monkeypatch):
    X = np.random.default_rng(0).integers(20, size=(2500, d)) / 10
    found = []
    for threads in "13":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        found.append(linkage(X, method, backend="cpu"))
    np.testing.assert_array_equal(*found)


@pytest.mark.parametrize("method", ["ward", "centroid", "single"])
def test_memory_is_linear(host_backend_name, method):
    X = clustered(1500, 3, 4)
    linkage(X[:300], method, backend=host_backend_name)
    tracemalloc.start()
    try:
        linkage(X, method, backend=host_backend_name)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * len(X) ** 2  # half a condensed matrix


def test_small_distances_taken_from_1_may_be_off_by_its_rounding():
    distances = squareform(pdist(clustered(20, 3, 2))) * 1e-5 + np.diag(
        np.tile([2e-16, -2e-16], 10)
    )
    assert_same_tree(
        linkage(distances, "average", "precomputed"),
        hierarchy.linkage(squareform(distances, checks=False), "average"),
    )
