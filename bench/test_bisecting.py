"""Whole default fits of bisecting k-means, beside scikit-learn's."""

import pytest
from sklearn.cluster import BisectingKMeans

import gpukm
from bench import datasets
from gpukm.benchmark.datasets import make_blobs

WORKLOADS = {
    "pixels-k64": (datasets.pixels, 64),
    "flights-k8": (datasets.flights, 8),
    "flights-k256": (datasets.flights, 256),
    "blobs-k32": (lambda: make_blobs(1_000_000, 16, 32), 32),
    "patches-k64": (datasets.patches, 64),
    "fashion-k10": (datasets.fashion, 10),
}


@pytest.mark.parametrize("workload", WORKLOADS)
def test_bisecting(race, backend, workload):
    load, k = WORKLOADS[workload]
    X = load()

    def check(ours, peers):
        ratio = ours.inertia_ / peers["scikit-learn"].inertia_
        assert ratio < 1.05  # the starts differ
        return f"inertia {ratio:.3f} of the peer's"

    race(
        "Bisecting k-means",
        lambda: gpukm.BisectingKMeans(k, random_state=0, backend=backend).fit(X),
        {"scikit-learn": lambda: BisectingKMeans(k, random_state=0).fit(X)},
        check,
        3,
    )
