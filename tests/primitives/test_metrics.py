import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukm.backends import open_backend
from gpukm.protocols import BadValueError
from gpukm.protocols.metrics import METRICS
from tests.samples import clustered, load_chunk, squared_distances

TOLERANCE = {np.float32: 2e-5, np.float64: 1e-13}


def direct(X, points, metric):
    if metric == "manhattan":
        return np.abs(X[:, None].astype(np.float64) - points).sum(axis=2)
    squares = squared_distances(X, points)
    return {"euclidean": np.sqrt(squares), "sqeuclidean": squares, "cosine": squares / 2}[metric]


def direct_sums(X, sizes, points, metric):
    groups = np.split(direct(X, points, metric), np.cumsum(sizes)[:-1])
    return np.array([group.sum(axis=0) for group in groups])


def distances(backend, X, points, metric="euclidean"):
    return backend.download(backend.distances(load_chunk(backend, X), points, metric))


def sums(backend, X, sizes, points, metric="euclidean"):
    chunk = load_chunk(backend, X)
    return backend.download(backend.distance_sums(chunk, np.array(sizes), points, metric))


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("metric", METRICS)
def test_distances_one_off_every_tile_size(backend, dtype, metric):
    for n, m, d in [(1, 1, 1), (7, 2, 3), (9, 17, 16), (65, 33, 17), (31, 129, 33), (130, 8, 2)]:
        X, points = clustered(n, d, 3, dtype), clustered(m, d, 3, dtype, seed=1).astype(np.float64)
        result = distances(backend, X, points, metric)
        assert result.dtype == dtype
        assert_allclose(result, direct(X, points, metric), rtol=TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_distances_among_rows_are_symmetric_and_zero_between_copies(backend, dtype):
    X = clustered(70, 5, 3, dtype) + dtype(1e5)
    X[50] = X[3]
    result = distances(backend, X, None)
    assert_array_equal(result, result.T)
    assert not result.diagonal().any() and result[3, 50] == 0
    assert_allclose(result, direct(X, X, "euclidean"), rtol=TOLERANCE[dtype])


@pytest.mark.parametrize("scales", [(1e20, 1e20), (1e-25, 1e-25), (1e-25, 1e20), (1, 1e-25)])
@pytest.mark.parametrize("d", [3, 100])
def test_float32_squares_neither_overflow_nor_vanish(backend, scales, d):
    X = (clustered(40, d, 3) * np.tile(scales, 20)[:, None]).astype(np.float32)
    X[0] = 0
    expected = direct(X, X, "euclidean")
    assert_allclose(distances(backend, X, None), expected, rtol=1e-6)
    assert_allclose(distances(backend, X, X[:5].astype(np.float64)), expected[:, :5], rtol=1e-6)
    sizes = [1, 1, 1, 37]
    for metric in ("euclidean", "sqeuclidean"):
        expected = direct_sums(X, sizes, X, metric)
        assert_allclose(sums(backend, X, sizes, None, metric), expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("metric", METRICS)
def test_distance_sums_by_cluster(backend, dtype, metric):
    for sizes, m, d in [([1], 1, 1), ([0, 3, 1, 0, 70, 17, 0], 33, 5), ([1, 2] * 15, 67, 17)]:
        X, points = clustered(sum(sizes), d, 3, dtype), clustered(m, d, 3, dtype, seed=1)
        for given, actual in [(points, points), (None, X)]:
            result = sums(backend, X, sizes, given, metric)
            assert result.dtype == np.float64
            assert_allclose(result, direct_sums(X, sizes, actual, metric), rtol=TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("n", "d"), [(2501, 3), (1203, 40), (301, 900), (45, 20_000)])
def test_many_cpu_tasks_agree_with_the_reference_on_any_thread_count(n, d, dtype, monkeypatch):
    cpu, reference = open_backend("cpu"), open_backend("numpy")
    X = clustered(n, d, 4, dtype)
    sizes = np.bincount(np.random.default_rng(0).geometric(0.1, n))

    def everything(backend):
        found = [distances(backend, X, points) for points in (None, X[: n // 2])]
        return found + [sums(backend, X, sizes, points) for points in (None, X[: n // 2])]

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    alone = everything(cpu)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    for one, three, expected in zip(alone, everything(cpu), everything(reference), strict=True):
        assert_array_equal(one, three)
        assert_allclose(one, expected, rtol=TOLERANCE[dtype])


def test_distance_sums_over_a_long_cluster(backend):
    X = clustered(40_000, 1, 3, np.float32)
    sizes, points = [39_000, 1000], X[:2]
    expected = direct_sums(X, sizes, points, "euclidean")
    assert_allclose(sums(backend, X, sizes, points), expected, rtol=1e-6)


@pytest.mark.parametrize("d", [1, 7, 8, 19])
def test_cpu_unit_rows_agree_with_the_reference(d):
    cpu, reference = open_backend("cpu"), open_backend("numpy")
    X = clustered(40_000, d, 3)
    for block in (X, X * 1e-200, X * 1e130, np.float32(X * 1e-25), np.float32(X * 1e20)):
        found, expected = (b.load(block, block.dtype, unit_rows=True) for b in (cpu, reference))
        assert_allclose(found.data, expected.data, rtol=4 * np.finfo(block.dtype).eps)
    X[[39_000, 39_500]] = 0
    with pytest.raises(BadValueError) as caught:
        cpu.load(X, X.dtype, unit_rows=True)
    assert caught.value.row == 39_000


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("n", "d"), [(1, 1), (300, 3), (90, 8), (70, 17), (700, 1500)])
def test_halves_are_those_of_direct_differences(backend, dtype, n, d):
    if d > 100 and backend.name == "cuda":
        n, d = 40, 100
    rng = np.random.default_rng(0)
    X, weights = (rng.integers(3, size=(n, d)) / 10).astype(dtype), rng.random(n)
    members = np.flatnonzero(np.arange(n) % 7 != 3)
    centers = X[[0, -1]].astype(np.float64)  # many rows are equally far, but for rounding
    squares = squared_distances(X[members], centers)
    expected = squares.argmin(axis=1)
    for given in (None, weights):
        sides, table = backend.halve(load_chunk(backend, X, given), members, centers)
        assert_array_equal(backend.download(sides), expected)
        for side in (0, 1):
            own = expected == side
            mass = np.ones(own.sum()) if given is None else weights[members][own]
            offsets = mass @ (X[members][own] - centers[side])
            sums = [*offsets, mass @ squares[own, side], mass.sum(), own.sum()]
            assert_allclose(table[side], sums, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype] * 10)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("n_groups", [2, 30])
def test_wide_rows_do_not_cancel(backend, dtype, metric, n_groups):
    X = clustered(67, 131, n_groups, dtype, spread=300) + dtype(3000)
    X[60] = X[1]
    expected = direct(X, X, metric)
    result = distances(backend, X, None, metric)
    assert_array_equal(result, result.T)
    assert_allclose(result, expected, rtol=TOLERANCE[dtype])
    assert_array_equal(distances(backend, X[40:41], X, metric), result[40:41])
    found = sums(backend, X, [20, 47], None, metric)
    assert_allclose(found, direct_sums(X, [20, 47], X, metric), rtol=TOLERANCE[dtype])
