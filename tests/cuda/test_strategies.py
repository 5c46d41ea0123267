"""Every strategy of assignment, forced in turn, on inputs built to break its error bound."""

import os
from fractions import Fraction
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukm.backends.cuda.kmeans.strategies import STRATEGIES
from tests.primitives.test_centers import AMPLE, EVERYTHING, check_nearest
from tests.samples import clustered, load_chunk, squared_distances

FILTERS = ["direct", "tensor"]


def force_strategy(backend, strategy):
    nearest = partial(backend.nearest, strategy=strategy)
    return SimpleNamespace(nearest=nearest, download=backend.download)


def rounding_all_one_way(rng, n, d, k):
    """Rows just under a float16 midpoint and centres just over one, so that errors add up."""
    signs = np.where(np.arange(n) % 2, 1, -1)[:, None]
    X = signs * (1 + rng.integers(0, 3, (n, d)) / 1024 + 0.499 / 1024)
    X[1::2] = -X[::2]
    return X, np.sign(X[:k]) * (1 + rng.integers(0, 3, (k, d)) / 1024 + 0.501 / 1024)


def truncation_all_one_way(rng, n, d, k):
    """Float16 holds these exactly, but each small product is just short of one step of the sum."""
    X = np.where(np.arange(d) == 0, 1, 2.0**-12 * (1.4 - rng.integers(0, 4, (n, d)) / 1024))
    X = X.astype("f2").astype("f8") * np.where(np.arange(n) // 2 % 2, 1, -1)[:, None]
    return X, X[:k]


def halfway_between_centers(rng, n, d, k):
    points = rng.normal(size=(k, d))
    return (points[rng.integers(k, size=n)] + points[rng.integers(k, size=n)]) / 2, points


def crowded_subsets(rng, n, d, k):
    """Near copies 8 and 64 apart, which one thread holds and a screen cannot all name."""
    points = rng.normal(size=(8, d))[np.arange(k) % 8] + 1e-5 * rng.normal(size=(k, d))
    return points[rng.integers(k, size=n)] + 0.1 * rng.normal(size=(n, d)), points


def one_far_row(rng, n, d, k):
    """It pushes all other rows into float16's subnormals."""
    X = rng.normal(size=(n, d))
    X[1] = 1e11
    return X, X[2 : k + 2]


def centers_round_to_subnormals(rng, n, d, k):
    """Rows at the origin, and centres that round away from it, in steps of 2^-24 once scaled."""
    X = np.zeros((n, d))
    X[-1] = 1000
    return X, (rng.integers(300, 900, (k, d)) + 0.501) * 2.0**-22


def centers_out_of_range(rng, n, d, k):
    X = rng.normal(size=(n, d))
    return X, rng.normal(size=(k, d)) * np.geomspace(10, 1e45, k)[::-1, None]


def tight_groups_far_apart(rng, n, d, k):
    """Rounding to float32 about a common origin is as large as the distances within a group."""
    X = rng.normal(size=(n, d)) + 1e7 * (np.arange(n) % 2)[:, None]
    return X, X[:k] + rng.normal(size=(k, d))


def subnormal_rows(rng, n, d, k):
    X = rng.normal(size=(n, d)) * 1e-41
    return X, X[:k]


def far_origin(rng, n, d, k):
    """In float32, the centres fall between the numbers that rows can hold."""
    return rng.normal(size=(n, d)) + 3e5, rng.normal(size=(k, d)) + 3e5


HARD_CASES = [
    rounding_all_one_way,
    truncation_all_one_way,
    halfway_between_centers,
    crowded_subsets,
    one_far_row,
    centers_round_to_subnormals,
    centers_out_of_range,
    tight_groups_far_apart,
    subnormal_rows,
    far_origin,
]


def check_slacks(backend, chunk, X, points):
    """A positive slack must not exceed the true one, whether or not a label depends on it."""
    assigner = chunk.cache["assigner"]
    labels, distances = backend.download(assigner.labels), np.sqrt(squared_distances(X, points))
    own = distances[np.arange(len(X)), labels]
    distances[np.arange(len(X)), labels] = np.inf
    slacks = backend.download(assigner.slacks).astype("f8") / assigner.center_state.format.scale
    assert not np.any(slacks > distances.min(axis=1) - own)


@pytest.mark.parametrize("case", HARD_CASES)
@pytest.mark.parametrize(
    ("strategy", "d", "k", "dtype"),
    [
        ("fused", 13, 30, "f4"),
        ("fused", 7, 30, "f8"),
        ("direct", 37, 66, "f4"),
        ("tensor", 70, 30, "f4"),
        ("tensor", 9, 30, "f8"),
        ("tensor", 128, 30, "f4"),
    ],
)
def test_bounds_hold_on_hard_inputs(backend, strategy, d, k, dtype, case):
    X, points = case(np.random.default_rng(0), 70, d, k)
    X = X.astype(dtype)
    chunk = load_chunk(backend, X, cache_bytes=AMPLE)
    for step in (0, 1e-3):
        points = points + step * (X[:k] - points)
        check_nearest(force_strategy(backend, strategy), chunk, X, points)
        check_slacks(backend, chunk, X, points)


def make_row_rounding_case(d):
    """The row rounds towards the nearer center, and both centers are exact in float16."""
    return np.full(d, 1 + 0.499 / 1024), [np.full(d, 0.5), np.full(d, 1.5 + 3 / 1024)]


def make_center_rounding_case(d):
    """The nearer center rounds towards the row, and the other away from it."""
    return np.ones(d) / 64, [np.full(d, 1 + 0.499 / 1024), np.full(d, 1 + 3.501 / 1024)]


def make_subnormal_center_case(d):
    """The same among float16's subnormals, which are 2^-31 apart at this scale."""
    return np.eye(d)[0], [np.full(d, 300.499 * 2.0**-31), np.full(d, 303.501 * 2.0**-31)]


def make_truncation_case(d):
    """Each small product is just under one step of the accumulator, and only one center has any."""
    row = np.r_[np.full(d - 1, 1.40625 * 2.0**-12), 1]
    return row, [np.r_[np.zeros(d - 1), 0.875], np.r_[row[:-1], 1.125]]


def make_clamping_case(d):
    """Clamping into float16's range makes the farther center the nearer one."""
    return np.ones(d), [1e7 * np.eye(d)[0], 1e4 * np.eye(d)[:2].sum(axis=0)]


@pytest.mark.parametrize(
    "make_case",
    [
        make_row_rounding_case,
        make_center_rounding_case,
        make_subnormal_center_case,
        make_truncation_case,
        make_clamping_case,
    ],
)
@pytest.mark.parametrize(("strategy", "d"), [("tensor", 128), ("tensor", 384)])
def test_each_term_of_the_filters_bound_is_needed(backend, strategy, d, make_case):
    """Each case fails if one term is removed. The origin is 0, as only even rows are sampled."""
    row, points = make_case(d)
    X, points = np.zeros((128, d), "f4"), np.array(points)
    X[1] = row
    X[3, 0] = 1
    chunk = load_chunk(backend, X, cache_bytes=AMPLE)
    check_nearest(force_strategy(backend, strategy), chunk, X, points)
    check_slacks(backend, chunk, X, points)


@pytest.mark.parametrize("case", [truncation_all_one_way, crowded_subsets, halfway_between_centers])
@pytest.mark.parametrize("d", [64, 45])
def test_float16_rows_stay_float16(backend, case, d):
    X, points = case(np.random.default_rng(1), 40, d, 20)
    X = X.astype("f2")
    chunk = load_chunk(backend, X, cache_bytes=AMPLE)
    assert chunk.data.nbytes == X.nbytes
    check_nearest(force_strategy(backend, "tensor"), chunk, X, points)
    check_slacks(backend, chunk, X, points)


@pytest.mark.parametrize("strategy", FILTERS)
@pytest.mark.parametrize("cache_per_row", [0, 60, 150, 10_000])
def test_any_cache_size_follows_moving_centers(backend, strategy, cache_per_row):
    X = clustered(300, 9, 20, "f4")
    chunk = load_chunk(backend, X, cache_bytes=cache_per_row * 300 + 40_000 * (cache_per_row > 0))
    chunk.scratch_bytes = 5000
    points = X[:70].astype("f8")
    for iteration in range(3):
        points = check_nearest(force_strategy(backend, strategy), chunk, X, points)
        points[iteration * 30] += 1
    assigner = chunk.cache.get("assigner")
    assert (assigner.nbytes if assigner else 0) <= chunk.cache_bytes


@pytest.mark.parametrize("strategy", ["fused", *FILTERS])
def test_launches_cover_few_rows_on_a_slow_card(backend, monkeypatch, strategy):
    monkeypatch.setattr("gpukm.backends.cuda.buffers._MAX_LAUNCH_SECONDS", 1e-9)
    X = clustered(200, 8, 5, "f8")
    chunk, points = load_chunk(backend, X, cache_bytes=AMPLE), X[:9]
    for _ in range(2):
        points = check_nearest(force_strategy(backend, strategy), chunk, X, points)
    assert chunk.cache["assigner"].segment_rows == 64


@pytest.mark.parametrize("strategy", FILTERS)
@pytest.mark.parametrize("case", [crowded_subsets, halfway_between_centers])
def test_more_subtiles_than_index_bits(backend, monkeypatch, strategy, case):
    """As beyond 65,536 centers, where an index names a run of subtiles."""
    monkeypatch.setattr("gpukm.backends.cuda.kmeans.strategies._INDEX_BITS", 1)
    X, points = case(np.random.default_rng(0), 40, 9, 200)
    X = X.astype("f4")
    check_nearest(force_strategy(backend, strategy), load_chunk(backend, X), X, points)


@pytest.mark.parametrize("strategy", ["fused", *FILTERS])
def test_ties_go_to_the_lowest_index(backend, strategy):
    points = np.zeros((140, 8))
    points[:, 0] = 2 * np.random.default_rng(0).permutation(140)
    X = (points + np.eye(8)[0]).astype("f4")  # Each row lies halfway to the next center.
    chunk = load_chunk(backend, X, cache_bytes=AMPLE)
    check_nearest(force_strategy(backend, strategy), chunk, X, points)
    check_slacks(backend, chunk, X, points)


@pytest.mark.parametrize("seed", range(int(os.environ.get("GPUKM_TEST_CASES", 16))))
def test_random_shapes_scales_and_steps(backend, seed):
    rng, strategy = np.random.default_rng(seed), list(STRATEGIES)[seed % len(STRATEGIES)]
    n, k = rng.integers(1, 200), rng.integers(1, 150 if strategy == "fused" else 300)
    d = rng.integers(1, 17 if strategy == "fused" else rng.choice([70, 70, 300]))
    dtype, reach = [("f4", 25), ("f8", 100), ("f2", 2)][rng.integers(2 + (d > 32))]
    pool = clustered(n + k, d, 5, seed=seed, spread=10 ** rng.uniform(-1, 1))
    pool = pool.round() if rng.random() < 0.3 else pool + 100 * rng.integers(2)
    pool *= 10 ** rng.uniform(-reach, reach)
    X, points = pool[:n].astype(dtype), pool[n:]
    weights = 10 ** rng.uniform(-9, 9, n) * rng.integers(2, size=n) if rng.random() < 0.5 else None
    chunk = load_chunk(backend, X, weights, AMPLE)
    for _ in range(3):
        means = check_nearest(force_strategy(backend, strategy), chunk, X, points, weights)
        check_slacks(backend, chunk, X, points)
        points = points + (means - points) * 10 ** rng.uniform(-4, 0)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_assignment_is_bitwise_identical_across_strategies_and_cache_sizes(backend, dtype):
    X = clustered(400, 11, 6, dtype, spread=1)
    weights = np.random.default_rng(0).exponential(size=400)
    strategies = list(STRATEGIES)
    results = []
    for strategy, cache_bytes in [("fused", 0), *((strategy, AMPLE) for strategy in strategies)]:
        chunk, points = load_chunk(backend, X, weights, cache_bytes), X[:17].astype("f8")
        for _ in range(4):
            actual = backend.nearest(chunk, points, **EVERYTHING, strategy=strategy)
            points = backend.move_centers(points, actual, chunk.dtype).centers
        results.append([backend.download(part).tobytes() for part in (*actual, points)])
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize("strategy", ["fused", "direct"])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(("dtype", "offset", "outlier"), [("f8", 1.7e9, 1e130), ("f4", 0, 1e37)])
def test_sums_are_exact_after_an_outlier_leaves(
    backend, strategy, is_weighted, dtype, offset, outlier
):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(90, 3)) * [1, 1e-6, 1] + [offset, 0, 0]).astype(dtype)
    X[0, 2] = outlier
    weights = 10.0 ** rng.uniform(-12, 12, 90) if is_weighted else np.ones(90)
    chunk = load_chunk(backend, X, weights if is_weighted else None, AMPLE)
    backend.nearest(chunk, X[[1, 1]].astype("f8"), sums=True, strategy=strategy)
    actual = backend.nearest(chunk, X[[1, 0]].astype("f8"), sums=True, strategy=strategy)

    exact = np.vectorize(lambda value: Fraction(float(value)), otypes=[object])
    expected = exact(weights[1:]) @ (exact(X[1:]) - exact(X[1]))
    assert_allclose(backend.download(actual.offsets)[0], expected.astype("f8"), rtol=1e-15)
    assert_array_equal(backend.download(actual.offsets)[1], 0)
    assert_array_equal(
        backend.download(actual.weights), [float(sum(exact(weights[1:]))), weights[0]]
    )


def test_sums_spread_over_copies(backend):
    X = clustered(9000, 2, 3, "f4")
    check_nearest(backend, load_chunk(backend, X), X, X[:3].astype("f8"))


def test_draws_descend_three_levels(backend):
    closest = np.random.default_rng(0).integers(0, 3, 66_000).astype("f8")
    uniforms = np.array([0, 0.3, 0.995, np.nextafter(1, 0)])
    draw = backend.draw_rows(load_chunk(backend, np.zeros((66_000, 1), "f4")), uniforms, closest)
    expected = closest.cumsum().searchsorted(uniforms * closest.sum(), "right")
    assert_array_equal(backend.download(draw.rows), expected)
