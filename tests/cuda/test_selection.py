"""Choosing a strategy, leaving one, and the Lloyd steps that run without the host."""

import logging

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpukm
from gpukm import KMeans, MiniBatchKMeans
from gpukm.backends.cuda import CudaBackend
from gpukm.backends.cuda.buffers import Buffer
from gpukm.backends.cuda.kmeans import selection
from gpukm.backends.cuda.programs import Program
from gpukm.benchmark.datasets import make_patches
from tests.emulator import emulated_backend, emulated_device
from tests.primitives.test_centers import AMPLE, check_nearest
from tests.samples import clustered, load_chunk


@pytest.fixture(autouse=True)
def select_tensor_for_small_jobs(monkeypatch, caplog):
    monkeypatch.setattr(selection, "MIN_ROWS_FOR_TENSOR", 0)
    caplog.set_level(logging.INFO, "gpukm")


@pytest.fixture
def fresh_backend(backend, monkeypatch):
    """The backend that estimators get, with nothing remembered or logged yet."""
    monkeypatch.setattr("gpukm.backends.cuda.open_backend", lambda: backend)
    monkeypatch.setattr(backend, "selector", selection.StrategySelector(backend))
    return backend


def get_strategy_taken(backend, X, points):
    chunk = load_chunk(backend, X, cache_bytes=AMPLE)
    check_nearest(backend, chunk, X, points.astype("f8"))
    return chunk.cache["assigner"].name


def make_inseparable_rows(n):
    """Two tight groups so far apart that float16 rounds each to one point."""
    rng = np.random.default_rng(0)
    return (rng.normal(size=(n, 40)) + 1e5 * (np.arange(n) % 2)[:, None]).astype("f4")


def break_kernels(monkeypatch, old, new):
    get_source = Program.source
    monkeypatch.setattr(Program, "source", lambda *args: get_source(*args).replace(old, new))


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("architecture", "d", "k", "dtype", "expected"),
    [
        (80, 3, 64, "f4", "fused"),
        (80, 16, 1024, "f4", "tensor"),
        (75, 64, 8, "f8", "tensor"),
        (90, 128, 1024, "f2", "tensor"),
        (90, 70_000, 8, "f4", "direct"),
    ],
)
def test_strategy_by_shape_and_card(architecture, d, k, dtype, expected):
    x = Buffer(None, 0, (10**6, d), np.dtype(dtype))
    selector = selection.StrategySelector(emulated_backend(architecture))
    assert selector.select_strategy(x, k).name == expected


def test_inseparable_rows_leave_the_filter_once_per_process(fresh_backend, caplog):
    X = make_inseparable_rows(64)
    assert [get_strategy_taken(fresh_backend, X, X[:20]) for _ in range(2)] == ["direct"] * 2
    assert caplog.text.count("Leaving the") == 1
    assert caplog.text.count("with the direct strategy") == 1
    other = clustered(64, 40, 5, "f4")
    assert get_strategy_taken(fresh_backend, other, other[:20]) == "tensor"


@pytest.mark.parametrize(("d", "dtype"), [(3, "f8"), (40, "f4")])
def test_a_center_far_outside_the_rows_adds_no_rechecks(fresh_backend, d, dtype):
    X = clustered(64, d, 5, dtype, spread=30)
    chunk, points = load_chunk(fresh_backend, X, cache_bytes=AMPLE), np.r_[X[:3], 1e12 * X[:1]]
    check_nearest(fresh_backend, chunk, X, points.astype("f8"))
    assert chunk.cache["assigner"].name != "direct"
    assert chunk.cache["assigner"].read_recheck_count() < len(X)


def test_a_filter_rejected_during_lloyd_steps_takes_no_step(fresh_backend, caplog):
    X = make_inseparable_rows(64)
    chunk = load_chunk(fresh_backend, X, cache_bytes=AMPLE)
    separated = X[:20].astype("f8") + 5000 * np.eye(20, 40) * (np.arange(20) > 1)[:, None]
    fresh_backend.nearest(chunk, separated, sums=True)
    assert "Leaving the" not in caplog.text
    steps = fresh_backend.run_lloyd_steps(chunk, X[:20].astype("f8"), 3, 0.0, False)
    assert (steps.step_count, steps.is_blocked) == (0, True)
    assert_array_equal(fresh_backend.download(steps.centers), X[:20])
    assert "Leaving the" in caplog.text
    check_nearest(fresh_backend, chunk, X, X[:20].astype("f8"))


def test_minibatch_continues_after_its_filter_is_rejected(fresh_backend, caplog):
    X = make_inseparable_rows(200)
    options = {"init": X[:20], "batch_size": 50, "max_iter": 1, "random_state": 0}
    actual, expected = (MiniBatchKMeans(20, backend=b, **options).fit(X) for b in ("cuda", "numpy"))
    assert "Leaving the" in caplog.text
    assert_array_equal(actual.labels_, expected.labels_)
    assert_allclose(actual.cluster_centers_, expected.cluster_centers_, rtol=1e-6, atol=1e-6)


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("d", "old", "new", "message"),
    [
        (3, "insert(squared[i], center)", "insert(squared[i], 0)", r"fused\.cu.* differs"),
        (40, "slot_minima[slot] = EMPTY_KEY", "slot_minima[slot] = 0", r"filter\.cu.* failed"),
        (40, "absolute = 1.125f * a", "absolute = 1e9f * a", r"filter\.cu.* rechecked"),
    ],
    ids=["wrong labels", "zeroed keys", "right only by rechecking"],
)
def test_a_faulty_variant_is_reported_once_and_replaced(monkeypatch, caplog, d, old, new, message):
    break_kernels(monkeypatch, old, new)
    backend, X = CudaBackend(emulated_device()), clustered(70, d, 5, "f4")
    with pytest.warns(RuntimeWarning, match=message) as caught:
        taken = [get_strategy_taken(backend, X, X[:5]) for _ in range(2)]
    assert taken == ["tensor" if d == 3 else "direct"] * 2
    assert len(caught) == caplog.text.count("failed their check") == 1


@pytest.mark.parametrize("seed", range(8))
def test_lloyd_on_the_device_matches_the_host_loop(fresh_backend, seed):
    """Random starts among many small clusters leave some empty in later iterations too."""
    rng = np.random.default_rng(seed)
    d, k = [2, 36][seed % 2], int(rng.integers(3, 40))
    X = rng.normal(size=(150, 2)) ** 3 @ rng.normal(size=(2, d)) + 0.01 * rng.normal(size=(150, d))
    options = {
        "init": 3 * X[rng.integers(150, size=k)],
        "tol": [0, 1e-2, 1e-4][seed % 3],
        "max_iter": int(rng.integers(3, 25)),
        "metric": "cosine" if seed % 4 == 3 else "euclidean",
    }
    weights = rng.integers(0, 3, 150) if seed > 3 else None
    actual, expected = (
        KMeans(k, backend=name, **options).fit(X, sample_weight=weights)
        for name in ("cuda", "numpy")
    )
    assert actual.n_iter_ == expected.n_iter_
    assert_array_equal(actual.labels_, expected.labels_)
    assert_allclose(actual.cluster_centers_, expected.cluster_centers_, rtol=1e-9, atol=1e-12)


def test_lloyd_steps_stop_before_an_empty_cluster(fresh_backend):
    X, centers = np.float32([[2.9], [3.9], [6.1], [7.1]]), np.array([[1.0], [5], [9]])
    chunk = load_chunk(fresh_backend, X, cache_bytes=AMPLE)
    fresh_backend.nearest(chunk, centers, sums=True)
    steps = fresh_backend.run_lloyd_steps(chunk, centers, 9, 0.0, False)
    assert (steps.step_count, steps.is_blocked) == (1, True)
    assert_allclose(fresh_backend.download(steps.centers), [[2.9], [5], [7.1]], rtol=1e-6)
    check_nearest(fresh_backend, chunk, X, np.array([[2.9], [6.0], [7.1]]))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["KMeans", "MiniBatchKMeans", "GaussianMixture"])
def test_photograph_patches_match_the_numpy_backend(real_backend, monkeypatch, caplog, name):
    cupy = pytest.importorskip("cupy")
    monkeypatch.setattr(real_backend, "selector", selection.StrategySelector(real_backend))
    X = make_patches(3000, 48)
    options = {"random_state": 0, "max_iter": 3 if name == "MiniBatchKMeans" else 100}
    k = 3 if name == "GaussianMixture" else 24
    actual = getattr(gpukm, name)(k, **options).fit(cupy.asarray(X))
    expected = getattr(gpukm, name)(k, backend="numpy", **options).fit(X)
    assert np.mean(actual.predict(cupy.asarray(X)).get() == expected.predict(X)) > 0.99
    assert actual.score(cupy.asarray(X)) == pytest.approx(expected.score(X), rel=1e-3)
    if name != "GaussianMixture":
        assert "direct" not in caplog.text
        assert "tensor strategy" in caplog.text
