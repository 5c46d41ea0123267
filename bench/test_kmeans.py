"""k-means beside scikit-learn, scikit-learn-intelex, faiss and superkmeans."""

import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pytest
from sklearn import cluster
from sklearn.datasets import load_digits, load_iris

import gpukm
from bench import datasets
from gpukm.benchmark.datasets import make_blobs, make_noise, sample_rows
from gpukm.benchmark.workloads import kmeans

REAL = {
    "pixels-k64": (datasets.pixels, 64),
    "flights-k8": (datasets.flights, 8),
    "patches-k256": (datasets.patches, 256),
    "fashion-k10": (datasets.fashion, 10),
    "fashion-k256": (datasets.fashion, 256),
}
WORKLOADS = REAL | {
    "blobs-k32": (lambda: make_blobs(1_000_000, 16, 32), 32),
    "embeddings-k100": (lambda: make_blobs(60_000, 512, 300, spread=0.2), 100),
    "noise-k1024": (lambda: make_noise(100_000, 128), 1024),
}
TARGETS = dict.fromkeys(REAL, 2) | {"noise-k1024": 1.3}


@pytest.mark.parametrize("name", WORKLOADS)
def test_lloyd(measure, runtime, name):
    load, k = WORKLOADS[name]
    group = f"Lloyd, {kmeans.ITERATIONS} iterations, {runtime.backend} (target: mean 3x)"
    measure(runtime, group, kmeans.make_lloyd_workload(runtime, load(), k), TARGETS.get(name, 1))


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize(("estimator", "target"), [("KMeans", 5), ("MiniBatchKMeans", 3)])
def test_default_fit(measure, runtime, name, estimator, target):
    load, k = REAL[name]
    seeds = range(1 if estimator == "KMeans" and k > 100 else 3)  # the peer takes a minute there
    workload = kmeans.make_default_fit_workload(
        runtime, load(), k, estimator, seeds=seeds, max_inertia_ratio=1.05
    )
    measure(
        runtime, f"Default {estimator}.fit, {runtime.backend} (target: mean {target}x)", workload
    )


@pytest.mark.parametrize("name", ["flights-k8", "patches-k256"])
def test_partial_fit(race, backend, name):
    load, k = REAL[name]
    X = load()
    batches = np.split(sample_rows(X, 100 * 1024), 100)

    def steps(module, **options):
        model = module.MiniBatchKMeans(k, init=sample_rows(X, k, 1), **options)
        for batch in batches:
            model.partial_fit(batch)
        return model.cluster_centers_

    def check(ours, theirs):
        assert kmeans.compute_inertia(X, ours) <= 1.05 * kmeans.compute_inertia(
            X, theirs["scikit-learn"]
        )

    peers = {"scikit-learn": lambda: steps(cluster)}
    race(
        f"100 partial_fit calls, {backend}", lambda: steps(gpukm, backend=backend), peers, check, 1
    )


@pytest.mark.parametrize("method", ["predict", "transform"])
@pytest.mark.parametrize(
    ("n", "d", "k"),
    [(1, 16, 32), (100, 784, 256), (1000, 4, 3), (10_000, 64, 100), (2_000_000, 8, 8)],
)
def test_scoring(race, method, n, d, k):
    X, train = make_blobs(n, d, k), make_blobs(20 * k, d, k)
    models = [
        module.KMeans(k, init=train[:k], max_iter=1).fit(train) for module in (gpukm, cluster)
    ]
    models[1].cluster_centers_ = models[0].cluster_centers_
    calls = max(1, min(200, 50_000_000 // (n * k * (d + 16))))

    def repeated(model):
        return lambda: [getattr(model, method)(X) for _ in range(calls)][-1]

    def check(ours, theirs):
        assert np.isclose(ours, theirs["scikit-learn"], atol=1e-2).mean() > 0.999
        return f"{calls} calls"

    race(f"KMeans.{method}", repeated(models[0]), {"scikit-learn": repeated(models[1])}, check, 1)


@pytest.mark.parametrize(("name", "k", "target"), [("iris", 3, 0.5), ("digits", 10, None)])
def test_small_fit(race, name, k, target):
    X = (load_iris if name == "iris" else load_digits)().data

    def check(ours, theirs):
        assert ours.inertia_ <= 1.05 * theirs["scikit-learn, n_init=10"].inertia_
        return ours.backend_

    peers = {"scikit-learn, n_init=10": lambda: cluster.KMeans(k, n_init=10, random_state=0).fit(X)}
    race("Small default fits", lambda: gpukm.KMeans(k, random_state=0).fit(X), peers, check, target)


@pytest.mark.parametrize("name", WORKLOADS)
def test_peak_memory(report, name):
    load, k = WORKLOADS[name]
    X, model = load(), gpukm.KMeans(k, max_iter=5, random_state=0, backend="cpu")
    model.fit(X[:50_000])
    tracemalloc.start()
    model.fit(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    allowed = 2 * X.nbytes + 64 * len(X)
    report(
        "Peak extra memory, cpu", f"{name}: {peak / 1e6:.0f} MB of {allowed / 1e6:.0f} MB allowed"
    )
    assert peak <= allowed


@pytest.mark.parametrize(("d", "k"), [(8, 8), (128, 256)])
def test_cold_start(report, tmp_path, monkeypatch, d, k):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    data = f"numpy.random.default_rng(0).random((30_000, {d}), 'f4')"
    script = f"import gpukm, numpy; gpukm.KMeans({k}, max_iter=2, backend='cpu').fit({data})"
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", script], check=True)
        seconds.append(time.perf_counter() - start)
    line = f"d={d}, k={k}: {seconds[0]:.1f} s the first time (target 15), then {seconds[1]:.1f} s"
    report("A whole process with one small fit, cpu", line)
    assert seconds[1] < seconds[0]
