"""How time and memory grow from a usual size to ten times that."""

import time
import tracemalloc

import pytest

import gpukm
from gpukm.benchmark.datasets import make_blobs

# The usual number of rows of 16 float32 columns, and the job.
JOBS = {
    "KMeans": (1_000_000, lambda X: gpukm.KMeans(32, max_iter=10, tol=0, random_state=0).fit(X)),
    "MiniBatchKMeans": (1_000_000, gpukm.MiniBatchKMeans(32, random_state=0).fit),
    "BisectingKMeans": (1_000_000, gpukm.BisectingKMeans(32, random_state=0).fit),
    "SelfOrganizingMap": (1_000_000, gpukm.SelfOrganizingMap((4, 8), max_iter=10).fit),
    "GaussianMixture": (1_000_000, gpukm.GaussianMixture(8, max_iter=5, tol=0, random_state=0).fit),
    "MiniBatchGaussianMixture": (1_000_000, gpukm.MiniBatchGaussianMixture(8, random_state=0).fit),
    "Ward": (10_000, lambda X: gpukm.linkage(X, "ward")),
    "silhouette": (10_000, lambda X: gpukm.silhouette_score(X, X[:, 0] > 0)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", JOBS)
def test_ten_times_the_rows(report, monkeypatch, name):
    monkeypatch.setenv("GPUKM_BACKEND", "cpu")
    usual, job = JOBS[name]
    X = make_blobs(10 * usual, 16, 32)
    job(X[:usual])
    seconds, peaks = [], []
    for rows in (X[:usual], X):
        start = time.perf_counter()
        job(rows)
        seconds.append(time.perf_counter() - start)
        tracemalloc.start()
        job(rows)
        peaks.append(tracemalloc.get_traced_memory()[1] / 1e6)
        tracemalloc.stop()
    figures = f"{seconds[0]:.2f} s to {seconds[1]:.2f} s, {peaks[0]:.0f} MB to {peaks[1]:.0f} MB"
    report("Ten times the rows, cpu", f"{name}, from {usual:,}: {figures}")
    assert peaks[1] <= 12 * peaks[0]
