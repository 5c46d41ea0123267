"""Random draws, which must not depend on the chunks or on the scale of the weights."""

from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukm import KMeans, MiniBatchKMeans
from gpukm.algorithms import lloyd, seeding, weighted_draws
from gpukm.inputs import open_rows
from tests.samples import clustered, squared_distances


@pytest.mark.parametrize("seed", range(12))
def test_draws_invert_the_running_mass_for_any_chunks(monkeypatch, seed):
    monkeypatch.setattr(weighted_draws, "_MIN_CELL_COUNT", 1)
    rng = np.random.default_rng(seed)
    n = int(rng.integers(1, 4000))
    X, centers = clustered(n, 2, 3, seed=seed), rng.normal(size=(2, 2)) if seed % 2 else None
    weights = rng.lognormal(0, 3, n) * (np.arange(n) % 500 < 200) if seed % 3 else np.ones(n)
    uniforms = np.sort(np.r_[0, rng.random(30)])
    density = np.ones(n)
    if centers is not None:
        distances = squared_distances(X, centers).min(axis=1)
        density = distances + np.average(distances, weights=weights)
    running = np.cumsum(weights * density)
    expected = running.searchsorted(uniforms * running[-1], "right")

    for memory_limit in (int(rng.integers(3000, 60_000)), "1GB"):
        options = {"sample_weight": weights, "memory_limit": memory_limit, "backend": "numpy"}
        with closing(open_rows(X, 2, **options)) as rows:
            draw = weighted_draws.draw_by_mass(rows, uniforms, centers)
        assert_array_equal(draw.rows, expected)
        assert_allclose(draw.stands_for, running[-1] / density[expected])


@pytest.mark.parametrize("method", ["k-means++", "k-means||", "random"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_seed_gives_one_start_for_any_memory_limit_and_weight_scale(method, is_weighted):
    X = clustered(20_000, 2, 9)
    weights = np.r_[np.full(10_000, 0.5), np.full(10_000, 1.5)] if is_weighted else np.ones(len(X))
    starts = []
    for memory_limit, scale in [("1GB", 1), ("1MB", 1), ("1MB", 4)]:
        options = {"sample_weight": scale * weights, "memory_limit": memory_limit}
        with closing(open_rows(X, 6, 9, backend="numpy", **options)) as rows:
            assert rows.has_unequal_weights == is_weighted
            starts.append(next(seeding.starts(rows, 6, method, np.random.default_rng(0))))
    assert_array_equal(starts[1], starts[0])
    assert_array_equal(starts[2], starts[0])


@pytest.mark.parametrize("seed", range(3))
def test_minibatch_finds_a_rare_distant_cluster(seed):
    X = np.random.default_rng(0).normal(size=(100_010, 2))
    X[-10:] += 1000
    model = MiniBatchKMeans(2, random_state=seed, backend="numpy").fit(X)
    assert sorted(np.bincount(model.labels_)) == [10, 100_000]


def test_many_empty_clusters_are_relocated_in_a_few_passes(monkeypatch):
    """Binary rows have few distinct distances."""
    X = np.r_[np.random.default_rng(0).random((400, 16)) < 0.5, np.zeros((2000, 16))]
    calls, refill_empty = [], lloyd.refill_empty
    monkeypatch.setattr(lloyd, "refill_empty", lambda *a: calls.append(a) or refill_empty(*a))
    model = KMeans(150, init=np.zeros((150, 16)), max_iter=1, backend="numpy").fit(X)
    assert len(np.unique(model.labels_)) == 150
    assert len(calls) <= 3
