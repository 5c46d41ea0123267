"""Agglomerative trees beside fastcluster and quitefastmst."""

import time
import tracemalloc

import numpy as np
import pytest
from scipy.spatial.distance import pdist

import gpukm
from bench import datasets
from gpukm.benchmark.datasets import make_blobs, make_noise, sample_rows

fastcluster = pytest.importorskip("fastcluster")
quitefastmst = pytest.importorskip("quitefastmst")

DATA = {
    "flights 20,000": lambda: sample_rows(datasets.flights(), 20_000),
    "flights 100,000": lambda: sample_rows(datasets.flights(), 100_000),
    "all flights": datasets.flights,
    "fashion 20,000": lambda: datasets.fashion()[:20_000],
    "noise 20,000 x 32": lambda: make_noise(20_000, 32),
    "noise 500,000 x 2": lambda: make_noise(500_000, 2),
    "noise 5,000 x 784": lambda: make_noise(5_000, 784),
}
WORKLOADS = [
    ("ward", "flights 20,000", 5),
    ("ward", "flights 100,000", 20),
    ("ward", "fashion 20,000", 3),
    ("ward", "noise 20,000 x 32", None),
    ("ward", "noise 5,000 x 784", None),
    ("centroid", "flights 20,000", 2),
    ("centroid", "noise 20,000 x 32", None),
    ("average", "flights 20,000", 2),
    ("complete", "flights 20,000", 2),
    ("average", "noise 20,000 x 32", None),
    ("single", "all flights", 1),
    ("single", "noise 500,000 x 2", None),
    ("single", "fashion 20,000", 2),
    ("single", "noise 5,000 x 784", None),
]


def peer_heights(X, method):
    if method == "single":
        return {"quitefastmst": lambda: quitefastmst.mst_euclid(X)[0]}
    # On wide rows, storing the distances is the quicker of fastcluster's two ways.
    stores = method in ("average", "complete") or X.shape[1] > 16
    link = fastcluster.linkage if stores else fastcluster.linkage_vector
    return {"fastcluster": lambda: link(X, method)[:, 2]}


def same_heights(tree, peers):
    """Ties may be broken either way, which changes a few heights under all but single linkage."""
    for name, heights in peers.items():
        ours, theirs = np.sort(tree[:, 2]), np.sort(heights)
        if name == "quitefastmst":  # computes in float32 where the rows are
            np.testing.assert_allclose(ours, theirs, rtol=1e-4)
            continue
        matches = theirs[theirs.searchsorted(ours * (1 - 1e-9)).clip(max=len(ours) - 1)]
        assert np.isclose(ours, matches, rtol=1e-9, atol=0).mean() > 0.99
        assert ours.sum() == pytest.approx(theirs.sum(), rel=2e-3)


@pytest.mark.parametrize(
    ("method", "data", "target"), WORKLOADS, ids=[f"{m}, {d}" for m, d, _ in WORKLOADS]
)
def test_linkage(race, backend, method, data, target):
    X = DATA[data]()
    race(
        "Agglomerative trees",
        lambda: gpukm.linkage(X, method, backend=backend),
        peer_heights(X, method),
        same_heights,
        target,
    )


@pytest.mark.parametrize("method", ["average", "single"], ids="{}, 10,000 condensed".format)
def test_given_distances(race, backend, method):
    distances = pdist(sample_rows(datasets.flights(), 10_000))
    race(
        "Agglomerative trees",
        lambda: gpukm.linkage(distances, method, backend=backend),
        {"fastcluster": lambda: fastcluster.linkage(distances, method)[:, 2]},
        same_heights,
    )


def test_ward_from_100_000_to_a_million_rows(report):
    seconds, peaks = [], []
    for n in (100_000, 1_000_000):
        X = make_noise(n, 3)
        tracemalloc.start()
        gpukm.linkage(X, "ward", backend="cpu")
        peaks.append(tracemalloc.get_traced_memory()[1] / 1e6)
        tracemalloc.stop()
        start = time.perf_counter()
        tree = gpukm.linkage(X, "ward", backend="cpu")
        seconds.append(time.perf_counter() - start)
        assert (tree[:, 2] ** 2).sum() / 2 == pytest.approx(n * X.var(axis=0, dtype="f8").sum())
        report("Ward in 3 columns", f"{n:,} rows: {seconds[-1]:.2f} s, peak {peaks[-1]:.0f} MB")
    growth = f"time {seconds[1] / seconds[0]:.1f}x (target 25x), memory {peaks[1] / peaks[0]:.1f}x"
    report("Ward in 3 columns", growth)


def test_ward_of_a_million_by_32_on_a_gpu(race, backend):
    if backend != "cuda":
        pytest.skip("the cpu backend is the peer here")
    X = make_blobs(1_000_000, 32, 100, spread=3)
    race(
        "Agglomerative trees",
        lambda: gpukm.linkage(X, "ward", backend="cuda"),
        {"gpukm cpu": lambda: gpukm.linkage(X, "ward", backend="cpu")[:, 2]},
        same_heights,
    )
