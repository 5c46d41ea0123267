"""Distances and scores beside scikit-learn and SciPy."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
from sklearn import metrics
from sklearn.cluster import KMeans

import gpukm
from bench import datasets
from gpukm.benchmark.datasets import sample_rows
from gpukm.benchmark.workloads.distances import (
    label_by_random_rows,
    make_distance_workload,
    make_silhouette_workload,
)

SILHOUETTES = {
    "flights-30000x8-f8": (lambda: sample_rows(datasets.flights(), 30_000), 15),
    "fashion-20000x784-f4": (lambda: datasets.fashion()[:20_000], 2),
}
SIDES = {3: (datasets.pixels, 4000), 64: (datasets.patches, 3000), 784: (datasets.fashion, 1200)}


def agrees(tolerance):
    def check(ours, peers):
        for answer in peers.values():
            assert ours == pytest.approx(answer, rel=tolerance)

    return check


@pytest.mark.parametrize("name", SILHOUETTES)
def test_silhouette(measure, runtime, name):
    load, target = SILHOUETTES[name]
    workload = make_silhouette_workload(runtime, load(), 10)
    measure(runtime, "Exact silhouette", workload, 2 if runtime.is_gpu else target)


def test_silhouette_of_all_flights(benchmark, backend):
    X = datasets.flights()
    labels = label_by_random_rows(X, 10)
    estimate = gpukm.silhouette_score(X, labels, sample_size=5000, random_state=0, backend=backend)
    tracemalloc.start()
    score = benchmark.pedantic(partial(gpukm.silhouette_score, X, labels, backend=backend))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"\nAll {len(X):,} flights: silhouette {score:.4f}, peak {peak / 1e6:.0f} MB")
    assert score == pytest.approx(estimate, abs=0.01) and peak < 400 * len(X)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cityblock", "cosine"])
@pytest.mark.parametrize("d", SIDES)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_pairwise_distances(measure, runtime, dtype, d, metric):
    load, n = SIDES[d]
    X, Y = np.split(sample_rows(load(), 2 * n).astype(dtype) + 1 / 255, 2)
    workload = make_distance_workload(runtime, X, Y, metric)
    measure(runtime, f"Pairwise distances, {np.dtype(dtype)}", workload, target=1)


@pytest.mark.parametrize(
    ("load", "k"),
    [(datasets.flights, 2), (datasets.pixels, 64), (datasets.fashion, 10), (datasets.fashion, 256)],
)
def test_transform(race, backend, load, k):
    X = load()
    options = {"init": sample_rows(X, k), "max_iter": 1, "n_init": 1}
    peer = KMeans(k, **options).fit(X[:: len(X) // 2000])
    model = gpukm.KMeans(k, backend=backend, **options).fit(X[:: len(X) // 2000])
    model.cluster_centers_ = peer.cluster_centers_

    def check(ours, answers):
        np.testing.assert_allclose(ours[::50], answers["scikit-learn"][::50], rtol=1e-5, atol=1e-6)

    peers = {"scikit-learn": partial(peer.transform, X)}
    race("KMeans.transform", partial(model.transform, X), peers, check, 1)


@pytest.mark.parametrize("score", ["calinski_harabasz_score", "davies_bouldin_score"])
@pytest.mark.parametrize("load", [datasets.flights, datasets.fashion])
def test_moment_scores(race, backend, load, score):
    X = load()
    labels = label_by_random_rows(X, 10)
    ours = partial(getattr(gpukm, score), X, labels, backend=backend)
    peers = {"scikit-learn": partial(getattr(metrics, score), X, labels)}
    race("Scores from moments", ours, peers, agrees(1e-3))
