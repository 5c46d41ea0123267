"""Gaussian mixtures beside scikit-learn's."""

import tracemalloc

import numpy as np
import pytest
import sklearn.mixture
from sklearn.datasets import load_breast_cancer, load_digits, load_iris

from bench import datasets
from gpukm import GaussianMixture, MiniBatchGaussianMixture
from gpukm.benchmark.datasets import make_blobs
from gpukm.benchmark.workloads.mixture import ITERATIONS, make_em_workload, make_fixed_start_options

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

SEEDS = range(3)


def patches():
    return datasets.patches(100_000)


WORKLOADS = {
    "flights-8-full": (datasets.flights, 8, "full"),
    "pixels-16-full": (datasets.pixels, 16, "full"),
    "patches-16-full": (patches, 16, "full"),
    "flights-8-diag": (datasets.flights, 8, "diag"),
    "patches-64-diag": (patches, 64, "diag"),
}
OTHER_SHAPES = {
    "patches-16-tied": (patches, 16, "tied"),
    "patches-64-spherical": (patches, 64, "spherical"),
    "500Kx1-3-full": (lambda: make_blobs(500_000, 1, 3), 3, "full"),
    "10Kx256-8-full": (lambda: make_blobs(10_000, 256, 8, 0.1), 8, "full"),
    "10Kx16-1000-diag": (lambda: make_blobs(10_000, 16, 1000), 1000, "diag"),
}
REAL_DATA = {
    "iris-3-full": (lambda: load_iris().data, 3, "full"),
    "cancer-2-full": (lambda: load_breast_cancer().data, 2, "full"),
    "digits-10-full": (lambda: load_digits().data, 10, "full"),
    "flights-8-full": (lambda: datasets.flights()[::4], 8, "full"),
    "pixels-16-full": (lambda: datasets.pixels()[::8].astype(np.float64), 16, "full"),
    "patches-16-diag": (lambda: patches()[::4], 16, "diag"),
}


@pytest.mark.parametrize("name", WORKLOADS | OTHER_SHAPES)
def test_iterations(measure, runtime, name):
    load, k, covariance_type = (WORKLOADS | OTHER_SHAPES)[name]
    shapes = ", other shapes" if name in OTHER_SHAPES else ""
    group = f"EM, {ITERATIONS} iterations{shapes} ({runtime.backend})"
    workload = make_em_workload(runtime, load(), k, covariance_type)
    measure(runtime, group, workload, target=5 if runtime.is_gpu else 4)


@pytest.mark.parametrize("method", ["predict", "predict_proba", "score_samples"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_scoring(race, backend, name, method):
    load, k, kind = WORKLOADS[name]
    X = load()
    ours = GaussianMixture(**make_fixed_start_options(X, k, kind), backend=backend).fit(X)
    peer = sklearn.mixture.GaussianMixture(k, covariance_type=kind)
    for attribute in ("weights_", "means_", "precisions_cholesky_"):
        setattr(peer, attribute, getattr(ours, attribute))

    def check(found, theirs):
        assert np.isclose(found, theirs["scikit-learn"], 1e-2, 1e-2).mean() > 0.9

    peers = {"scikit-learn": lambda: getattr(peer, method)(X)}
    race(f"Mixture {method} ({backend})", lambda: getattr(ours, method)(X), peers, check, target=5)


@pytest.mark.parametrize("name", REAL_DATA)
def test_default_fits(race, name):
    load, k, kind = REAL_DATA[name]
    X = np.ascontiguousarray(load())

    def fit_all(estimator, **options):
        return [estimator(k, covariance_type=kind, random_state=s, **options).fit(X) for s in SEEDS]

    def check(ours, theirs):
        # On tied values the likelihood depends on the floor, so it is compared at the peer's.
        fits = ours, fit_all(GaussianMixture, reg_covar=1e-6), theirs["scikit-learn"]
        found, same_floor, expected = (np.mean([m.score(X) for m in models]) for models in fits)
        assert same_floor >= expected - 1e-6
        return f"per row {found:.3f} ({same_floor:.3f} on its floor) against {expected:.3f}"

    peers = {"scikit-learn": lambda: fit_all(sklearn.mixture.GaussianMixture)}
    race(
        f"Default mixture fits, {len(SEEDS)} seeds",
        lambda: fit_all(GaussianMixture),
        peers,
        check,
        1,
    )


@pytest.mark.parametrize("start", ["default-start", "same-start"])
def test_mini_batch(race, backend, start):
    X = make_blobs(5_000_000, 8, 16)
    options = {"n_components": 16, "random_state": 0, "backend": backend}
    if start == "same-start":
        options |= {
            name: v
            for name, v in make_fixed_start_options(X, 16, "full").items()
            if "_init" in name
        }

    def check(ours, theirs):
        loss = theirs["full EM"].score(X) - ours.score(X)
        assert loss < 0.01
        return f"{loss:.4f} per row lower"

    race(
        f"Mini-batch EM, 5M x 8, 16 full components ({backend})",
        lambda: MiniBatchGaussianMixture(**options).fit(X),
        {"full EM": lambda: GaussianMixture(**options).fit(X)},
        check,
        target=5,
    )


def test_memory():
    X = make_blobs(5_000_000, 16, 256, spread=3)
    tracemalloc.start()
    GaussianMixture(256, max_iter=1, random_state=0, backend="cpu").fit_predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"\n5M x 16, 256 full components: {peak / X.nbytes:.2f} times the input's size")
    assert peak < 4 * X.nbytes
