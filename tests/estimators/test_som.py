import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpukm import SelfOrganizingMap
from tests.samples import clustered, same_partition, three_blobs

TOPOLOGIES = ["rectangular", "hexagonal"]


@parametrize_with_checks([SelfOrganizingMap((3, 1), max_iter=8)])
def test_is_a_scikit_learn_estimator(estimator, check):
    check(estimator)


def plain_map(X, weights, positions, radii):
    mean = np.average(X, axis=0, weights=weights)
    variances, axes = np.linalg.eigh(np.cov(X.T, aweights=weights, ddof=0))
    axes = axes[:, :-3:-1].T * np.sqrt(variances[:-3:-1, None])
    axes *= np.sign([axis[np.abs(axis).argmax()] for axis in axes])[:, None]
    steps = 5 * positions / positions.max(axis=0) - 2.5
    nodes = mean + steps[:, ::-1] @ axes  # the grid is wider than tall
    for radius in radii:
        best = cdist(X, nodes).argmin(axis=1)
        pull = np.exp(-cdist(positions, positions[best], "sqeuclidean") / (2 * radius**2)) * weights
        nodes = pull @ X / pull.sum(axis=1, keepdims=True)
    return nodes


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_training_follows_the_definition(backend_name, topology):
    X, weights = clustered(200, 4, 5), np.arange(200) % 3
    options = {"radius": 2, "final_radius": 0.5, "max_iter": 3, "topology": topology}
    model = SelfOrganizingMap((3, 4), backend=backend_name, **options).fit(X, sample_weight=weights)
    expected = plain_map(X, weights, model.grid_positions_, [2, 1, 0.5])
    assert_allclose(model.cluster_centers_, expected, atol=1e-9)
    assert_array_equal(model.labels_, model.predict(X))
    assert model.inertia_ == pytest.approx(weights @ cdist(X, expected).min(axis=1) ** 2)


@pytest.mark.parametrize(("topology", "n_neighbours"), [("rectangular", 8), ("hexagonal", 6)])
@pytest.mark.parametrize("memory_limit", [None, "20kB"])
def test_errors_follow_their_definitions(backend_name, topology, n_neighbours, memory_limit):
    X, weights = clustered(200, 5, 6, spread=1), np.arange(200) % 3
    model = SelfOrganizingMap((4, 4), topology=topology, backend="numpy").fit(X)
    model.set_params(backend=backend_name, memory_limit=memory_limit)
    neighbours = cdist(model.grid_positions_, model.grid_positions_) < np.sqrt(2) + 1e-9
    assert neighbours[5].sum() == neighbours[10].sum() == 1 + n_neighbours
    distances = cdist(X, model.cluster_centers_)
    apart = ~neighbours[*distances.argsort(axis=1)[:, :2].T]
    assert 0 < apart.mean() < 1
    for given in (None, weights):
        expected = np.average(distances.min(axis=1), weights=given)
        assert model.quantization_error(X, given) == pytest.approx(expected)
        assert model.topographic_error(X, given) == pytest.approx(np.average(apart, weights=given))


def test_origin_unit_order_and_chunks_do_not_matter(host_backend_name):
    X, truth = three_blobs()
    model = SelfOrganizingMap((5, 5), backend=host_backend_name)
    expected = model.fit(X).quantization_error(X)
    assert expected < 0.65
    cases = [(X + 1.7e9, 1), (X * 1000, 1000), (X[truth.argsort()], 1)]
    cases += [(np.float32(X * unit), unit) for unit in (1e20, 1e-25)]
    for moved, unit in cases:
        assert model.fit(moved).quantization_error(moved) / unit == pytest.approx(
            expected, rel=1e-3
        )
    model.set_params(memory_limit="200kB")
    assert model.fit(X).quantization_error(X) == pytest.approx(expected, rel=0.03)


def test_no_node_stays_empty_beside_one_that_holds_two_groups(backend_name):
    groups = np.repeat([0, 1, 2], [30, 20, 10])
    corners = np.array([[-0.9, -0.8], [1.3, 0.4], [0.1, 1.9]])
    X = corners[groups] + 0.05 * np.random.default_rng(0).normal(size=(60, 2))
    model = SelfOrganizingMap((1, 3), max_iter=12, backend=backend_name)
    assert same_partition(model.fit_predict(X), groups)


def test_a_start_whose_middle_node_wins_every_row_does_not_collapse():
    X = np.repeat([[-1.0], [1.0]], 10, axis=0)  # the other nodes start at 2.5 on either side
    model = SelfOrganizingMap((1, 3), final_radius=0.5)
    assert same_partition(model.fit_predict(X), X[:, 0])


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_a_flat_sheet_is_mapped_without_folds(topology):
    X = np.random.default_rng(0).random((3000, 2)) * [2, 1]
    assert SelfOrganizingMap((5, 10), topology=topology).fit(X).topographic_error(X) < 0.05


@pytest.mark.parametrize("grid", [(1, 1), (1, 7), (7, 1), (30, 30)])
@pytest.mark.parametrize("X", [[[2.0, 3.0]], [[1.0]] * 5, [[0.0], [1.0], [5.0]]])
def test_degenerate_data_and_grids(grid, X):
    model = SelfOrganizingMap(grid, radius=0.3, max_iter=2, backend="numpy").fit(X)
    assert np.isfinite(model.cluster_centers_).all()
    assert 0 <= model.topographic_error(X) <= 1
    if grid == (1, 1):
        assert_allclose(model.cluster_centers_[0], np.mean(X, axis=0))


@pytest.mark.parametrize(
    "options",
    [{"grid": 4}, {"grid": (0, 3)}, {"grid": (2.5, 2)}, {"topology": "x"}, {"radius": 0.1}],
)
def test_bad_parameters(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SelfOrganizingMap(**options).fit(clustered(30, 2, 3))
