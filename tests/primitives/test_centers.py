import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukm.backends import open_backend
from gpukm.protocols.centers import Nearest
from tests.samples import clustered, load_chunk, squared_distances

EVERYTHING = {"labels": True, "distances": True, "sums": True, "cost": True}
AMPLE = 1 << 30


@pytest.fixture(autouse=True)
def small_chunks_get_groups(monkeypatch):
    """Otherwise the CPU's bounds per group of centres would only be tested on large inputs."""
    monkeypatch.setattr("gpukm.backends.cpu.centers.assignment._VALUES_THAT_PAY_FOR_GROUPS", 0)


def check_nearest(backend, chunk, X, centers, weights=None):
    """Compare with direct arithmetic, and return the clusters' means."""
    result = backend.nearest(chunk, centers, **EVERYTHING)
    found = Nearest._make(map(backend.download, result))
    squared = squared_distances(X, centers)
    labels, closest = squared.argmin(axis=1), squared.min(axis=1)
    weights = np.ones(len(X)) if weights is None else weights
    members = (labels == np.arange(len(centers))[:, None]) * weights
    gaps = X - centers[labels]
    tolerance = 1e-9 if X.dtype == np.float64 else 2e-5

    assert_array_equal(found.labels, labels.astype(np.int32), strict=True)
    assert_allclose(found.distances, closest, rtol=tolerance)
    assert_allclose(found.weights, members.sum(axis=1), rtol=1e-9)
    assert_allclose(found.cost, [weights @ closest], rtol=tolerance)
    # Errors are measured against each cluster's own spread, not against far rows elsewhere.
    size = members @ np.abs(gaps).max(axis=1) + 1e-6 * members @ np.abs(X, dtype="f8").max(axis=1)
    assert np.all(np.abs(found.offsets - members @ gaps) <= tolerance * size[:, None])
    return centers + members @ gaps / np.maximum(members.sum(axis=1), 1e-300)[:, None]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("n", "d", "k"),
    [
        (1, 1, 1),
        (15, 1, 15),
        (257, 3, 7),
        (1025, 8, 9),
        (511, 17, 33),
        (300, 65, 17),
        (600, 2, 257),
        (270, 33, 129),
        (9, 2001, 2),
        (70, 131, 35),
    ],
)
def test_nearest_on_shapes_off_the_tiles(backend, n, d, k, dtype):
    X = clustered(n, d, 5, dtype)
    weights = None if d % 2 else np.random.default_rng(1).integers(0, 4, n) / 3
    centers = clustered(k, d, 5) + 0.1
    check_nearest(backend, load_chunk(backend, X, weights), X, centers, weights)


@pytest.mark.parametrize(("d", "k"), [(2, 20), (40, 70)])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_ties_go_to_the_lowest_index(backend, d, k, dtype):
    X = (np.random.default_rng(0).integers(-1, 2, size=(400, d)) * 0.1).astype(dtype)
    centers = np.vstack([X[:k], X[:3]]).astype(np.float64)
    chunk = load_chunk(backend, X, cache_bytes=AMPLE)
    check_nearest(backend, chunk, X, centers)
    check_nearest(backend, chunk, X, centers)


@pytest.mark.parametrize(("d", "k"), [(3, 6), (48, 40), (130, 20)])
@pytest.mark.parametrize(
    "distort",
    [
        lambda X: X + 1e5,
        lambda X: X * 1e20,
        lambda X: X * 1e-25,
        lambda X: X + 1e5 * (np.arange(len(X)) % 2)[:, None],
        lambda X: X * np.where(np.arange(len(X)) % 100 == 99, 1e30, 1)[:, None],
    ],
    ids=["offset", "huge", "tiny", "far-apart", "outliers"],
)
def test_labels_are_exact_where_float32_products_are_not(backend, distort, d, k):
    X = distort(clustered(300, d, 4)).astype(np.float32)
    chunk, centers = load_chunk(backend, X, cache_bytes=AMPLE), X[:k].astype(np.float64)
    for _ in range(3):
        centers = check_nearest(backend, chunk, X, centers)


@pytest.mark.parametrize(
    ("n", "d", "k", "dtype"),
    [
        (900, 3, 12, "f8"),
        (700, 4, 300, "f4"),
        (500, 70, 10, "f4"),
        (600, 40, 90, "f4"),
        (200, 140, 40, "f4"),
        (300, 131, 21, "f8"),
    ],
)
def test_the_cache_never_changes_an_answer(backend, n, d, k, dtype):
    rng = np.random.default_rng(0)
    X, weights = (
        clustered(n, d, 9, dtype, spread=1),
        rng.exponential(size=n) * (rng.random(n) > 0.1),
    )
    weights[5] = 1e9
    chunk, centers = load_chunk(backend, X, weights, AMPLE), X[:k].astype(np.float64)
    for iteration in range(10):
        centers = check_nearest(backend, chunk, X, centers, weights)
        if iteration == 3:
            centers[5] = X[-1]
        elif iteration == 5:
            backend.nearest(chunk, centers + 0.05, labels=True)
        elif iteration == 6:
            centers = centers[::-1].copy()
        elif iteration == 8:
            centers = centers[:-1]


@pytest.mark.parametrize("k", [3, 40, 600])
@pytest.mark.parametrize("sign", [1, -1])
def test_labels_are_exact_where_every_16_bit_rounding_errs_one_way(host_backend_name, k, sign):
    """Two centres in opposite directions, and rows all but midway whose codes lean to one."""
    rng, d, backend = np.random.default_rng(0), 144, open_backend(host_backend_name)
    direction = np.tile([1.0, -1.0], d // 2)
    across = np.repeat(rng.integers(-4000, 4000, (200, d // 2)), 2, axis=1).astype(float)
    across[:, :2] = 0
    X = np.round(across / np.linalg.norm(across, axis=1, keepdims=True) * 31_000)
    X += sign * 0.49 * direction
    X[:, 2] -= sign * rng.integers(40, 100, len(X))
    X[:, :2] = np.sqrt((32_000**2 - (X[:, 2:] ** 2).sum(axis=1, keepdims=True)) / 2)
    X = np.vstack([X, np.zeros((800, d))])  # which keeps the origin at 0
    centers = np.vstack([direction, -direction, 40 * rng.normal(size=(k - 2, d))]) * 1000
    chunk = load_chunk(backend, X, cache_bytes=AMPLE)
    for step in range(3):
        check_nearest(backend, chunk, X, centers * (1 + 1e-3 * step))


def test_nearest_gives_only_what_was_asked(backend):
    X = clustered(50, 2, 3, "f4")
    found = backend.nearest(load_chunk(backend, X), X[:3].astype("f8"), sums=True)
    assert [field is None for field in found] == [True, True, False, False, True]


def test_move_centers(backend):
    centers = np.array([[1.0, 2.0], [5.0, 5.0], [0.0, 1.0]])
    sums = Nearest(weights=np.array([3.0, 0, 2]), offsets=np.array([[1.0, 3], [0, 0], [0, -2]]))

    move = backend.move_centers(centers, sums, np.dtype("f4"))
    expected = np.array([[4 / 3, 3], [5, 5], [0, 0]], "f4").astype("f8")
    assert_array_equal(backend.download(move.centers), expected, strict=True)
    assert move.n_empty == 1
    assert move.gain == pytest.approx(3 * (1 / 9 + 1) + 2)

    move = backend.move_centers(centers, sums, np.dtype("f8"), seen=np.full(3, 4.0), keep=0.5)
    assert_allclose(backend.download(move.centers), [[1.2, 2.6], [5, 5], [0, 0.5]])
    assert_array_equal(backend.download(move.seen), [5, 2, 4])
    assert move.n_empty == 0

    move = backend.move_centers(centers, sums, np.dtype("f8"), unit_length=True)
    assert_allclose(backend.download(move.centers), [[4, 9] / np.sqrt(97), [5, 5], [0, 1]])


@pytest.mark.parametrize("n", [1, 70, 5000])
@pytest.mark.parametrize("floor", [0.0, 2.0])
def test_draw_rows_inverts_the_running_mass(backend, n, floor):
    rng = np.random.default_rng(0)
    weights, closest = rng.integers(0, 3, n).astype("f8"), rng.integers(0, 5, n).astype("f8")
    weights[n // 2] = closest[n // 2] = 1
    chunk = load_chunk(backend, np.zeros((n, 1), "f4"), weights)
    uniforms = np.r_[0, rng.random(40), np.nextafter(1, 0)]

    draw = backend.draw_rows(chunk, uniforms, closest, floor)
    running = np.cumsum(weights * (closest + floor))
    rows = running.searchsorted(np.minimum(uniforms * running[-1], running[-1] - 0.5), "right")
    assert_array_equal(backend.download(draw.rows), rows)
    assert_allclose(backend.download(draw.stands_for), running[-1] / (closest[rows] + floor))

    by_weight = backend.download(backend.draw_rows(chunk, uniforms).rows)
    assert weights[by_weight].all()
    without_mass = backend.draw_rows(chunk, uniforms, np.zeros(n))
    assert_array_equal(backend.download(without_mass.rows), by_weight)


@pytest.mark.parametrize(
    ("n", "d", "dtype", "scale"),
    [(33, 1, "f8", 1), (1100, 5, "f4", 1e20), (300, 70, "f4", 1e-25), (2100, 19, "f8", 1)],
)
def test_best_seed(host_backend_name, n, d, dtype, scale):
    rng, backend = np.random.default_rng(0), open_backend(host_backend_name)
    X, weights = (clustered(n, d, 6) * scale).astype(dtype), rng.exponential(size=n)
    chunk, expected, closest = load_chunk(backend, X, weights, AMPLE), np.full(n, np.inf), None
    for n_candidates in (1, 3, 11):
        candidates = rng.choice(n, n_candidates, replace=False)
        row, closest = backend.best_seed(chunk, candidates, closest)
        reach = np.minimum(squared_distances(X[candidates], X), expected)
        best = (reach @ weights).argmin()
        expected = reach[best]
        assert backend.download(row).tolist() == [candidates[best]]
        assert_allclose(backend.download(closest), expected, rtol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("n", "d", "dtype", "scale", "trial_count"),
    [
        (33, 1, "f8", 1, 1),
        (1100, 5, "f4", 1e20, 3),
        (300, 70, "f4", 1e-25, 11),
        (2100, 20, "f8", 1, 8),
        (200, 40, "f2", 1, 2),
    ],
)
def test_choose_seeds_matches_greedy_kmeans_plusplus(backend, n, d, dtype, scale, trial_count):
    rng = np.random.default_rng(0)
    X = (clustered(n, d, 6) * scale).astype(dtype)
    weights = rng.exponential(size=n) * (rng.random(n) > 0.2)
    uniforms = rng.random((4, trial_count))
    expected, closest = [], np.full(n, np.inf)
    for step, trial_uniforms in enumerate(uniforms):
        running = np.cumsum(weights * closest if step else weights)
        trials = running.searchsorted(trial_uniforms * running[-1], "right")[: None if step else 1]
        trial_closest = np.minimum(squared_distances(X[trials], X), closest)
        best = (trial_closest @ weights).argmin()
        closest = trial_closest[best]
        expected.append(trials[best])
    actual = backend.choose_seeds(load_chunk(backend, X, weights, AMPLE), uniforms)
    assert_array_equal(actual, np.array(expected), strict=True)


def test_choose_seeds_draws_by_weight_once_every_row_is_on_a_seed(backend):
    X, weights = np.float32([[0], [5], [5], [0]]), [1, 0, 1, 2]
    uniforms = np.array([[0.1, 0.9], [0.5, 0.5], [0.9, 0.1]])
    assert backend.choose_seeds(load_chunk(backend, X, weights), uniforms).tolist() == [0, 2, 3]


@pytest.mark.parametrize("n", [9, 700])
def test_choose_farthest_seeds_takes_the_first_farthest_row_with_weight(backend, n):
    rng = np.random.default_rng(0)
    X, weights = rng.integers(4, size=(n, 3)).astype("f4"), np.arange(n) % 3
    expected = [1]
    while len(expected) < 6:
        closest = squared_distances(X, X[expected]).min(axis=1)
        expected.append(np.where(weights > 0, closest, -1).argmax())
    assert (
        backend.choose_farthest_seeds(load_chunk(backend, X, weights), 0.0, 6).tolist() == expected
    )


@pytest.mark.parametrize(("n", "count"), [(5, 8), (9000, 3)])
def test_find_highest_scores_returns_distinct_scores_of_rows_with_weight(backend, n, count):
    rng = np.random.default_rng(0)
    scores, weights = rng.integers(0, 900, n).astype("f8"), np.arange(n) % 2
    chunk = load_chunk(backend, np.zeros((n, 1), "f4"), weights)
    expected = np.unique(scores[(weights > 0) & (scores > 300)])[::-1][:count]
    highest, rows = backend.find_highest_scores(chunk, backend.upload(scores), count, 300.0)
    assert_array_equal(highest, expected)
    assert rows.tolist() == [((scores == score) & (weights > 0)).argmax() for score in expected]


def test_replace_centers_leaves_its_argument_unchanged(backend):
    centers = backend.upload(np.zeros((3, 2)))
    replaced = backend.replace_centers(centers, np.array([2, 0]), np.array([[1.0, 2], [3, 4]]))
    assert_array_equal(backend.download(replaced), [[3, 4], [0, 0], [1, 2]])
    assert_array_equal(backend.download(centers), 0)


@pytest.mark.parametrize(("d", "k"), [(3, 5), (40, 7), (130, 70)])
@pytest.mark.parametrize("unit_length", [False, True])
def test_batch_steps_match_nearest_and_move_centers(backend, d, k, unit_length):
    rng, reference = np.random.default_rng(0), open_backend("numpy")
    X = clustered(200, d, 4, "f4")
    weights = rng.exponential(size=200) if unit_length else None
    pool, reference_pool = (load_chunk(b, X, weights) for b in (backend, reference))
    centers, seen = X[:k].astype("f8"), np.zeros(k)
    for step_count in (3, 2):
        indices, keeps = rng.integers(200, size=(step_count, 30)), rng.random(step_count)
        steps = backend.iter_batch_steps(pool, indices, keeps, centers, seen, unit_length)
        for step, batch_indices, keep in zip(steps, indices, keeps, strict=True):
            batch = reference.take(reference_pool, batch_indices)
            sums = reference.nearest(batch, centers, sums=True, cost=True)
            options = {"seen": seen, "keep": keep, "unit_length": unit_length}
            expected = reference.move_centers(centers, sums, X.dtype, **options)
            centers, seen = backend.download(step.centers), step.seen
            assert_allclose(centers, expected.centers, atol=1e-5)
            assert_allclose(seen, expected.seen)
            assert_allclose([step.cost, step.gain], [sums.cost[0], expected.gain], rtol=1e-4)
