"""What makes k-means cheap, counted on the emulator."""

import numpy as np
import pytest

from gpukm import KMeans, MiniBatchKMeans
from gpukm.algorithms.lloyd import refill_empty
from gpukm.algorithms.one_chunk import OneChunk
from gpukm.algorithms.seeding import farthest_first, plusplus
from gpukm.backends.cuda.kmeans import selection
from tests.emulator import EmulatedArray, emulated_backend
from tests.samples import clustered, load_chunk

pytestmark = pytest.mark.toolchain


@pytest.fixture
def backend(monkeypatch):
    backend = emulated_backend()
    monkeypatch.setattr("gpukm.backends.cuda.open_backend", lambda: backend)
    return backend


@pytest.fixture(params=[("fused", 3), ("direct", 40), ("tensor", 40)], ids=lambda param: param[0])
def strategy_and_width(request, monkeypatch):
    """The name of a strategy, and a row width at which small jobs select it."""
    if request.param[0] == "tensor":
        monkeypatch.setattr(selection, "MIN_ROWS_FOR_TENSOR", 0)
    return request.param


def count_work(backend, function, requests=False):
    """Count a second call, since the first may include first-use checks."""
    function()
    with backend.device.counting(requests) as counters:
        function()
    return counters


def count_iterations(backend, X, k, strategy, iteration_count):
    """Return the counters of each Lloyd iteration on resident rows, and the chunk."""
    chunk = load_chunk(backend, X, cache_bytes=1 << 30)
    centers = backend.upload(X[:k].astype("f8"))
    sums = backend.nearest(load_chunk(backend, X[:1]), centers, sums=True, strategy=strategy)
    backend.move_centers(centers, sums, chunk.dtype)  # First-use checks are not to be counted.
    counted = []
    for _ in range(iteration_count):
        with backend.device.counting() as counters:
            sums = backend.nearest(chunk, centers, sums=True, strategy=strategy)
            centers = backend.move_centers(centers, sums, chunk.dtype).centers
        counted.append(counters)
    return counted, chunk


def test_further_lloyd_iterations_add_only_launches(backend, strategy_and_width):
    strategy, d = strategy_and_width
    X = np.random.default_rng(0).normal(size=(600, 2)) @ np.eye(2, d)
    X = EmulatedArray(X.astype("f4"))

    def count_fit(max_iter):
        model = KMeans(5, init=X.values[:5], max_iter=max_iter, tol=0)
        counters = count_work(backend, lambda: model.fit(X))
        assert model.n_iter_ == max_iter
        return counters

    short, long = count_fit(4), count_fit(12)
    assert len(long.launches) - len(short.launches) == 8 * (2 if strategy == "fused" else 4)
    for counter in ("waits", "allocations", "bytes_to_host", "bytes_to_device", "fills_and_copies"):
        assert getattr(long, counter) == getattr(short, counter), counter


@pytest.mark.parametrize("choose", [plusplus, farthest_first])
def test_seeding_waits_once_and_launches_once_per_seed(backend, choose):
    chunk, k = load_chunk(backend, clustered(200, 4, 5, "f4")), 40
    counters = count_work(backend, lambda: choose(backend, chunk, k, np.random.default_rng(0)))
    assert (counters.waits, counters.bytes_to_host) == (1, 8 * k)
    assert len(counters.launches) == k + 2


def test_relocating_an_empty_cluster_downloads_no_value_per_row(backend):
    d, k = 6, 4
    X = clustered(2000, d, 3, "f4")
    rows = OneChunk(backend, load_chunk(backend, X, cache_bytes=1 << 30), 1 << 30)
    centers = backend.upload(X[[0, 1, 2, 2]].astype("f8"))
    sums = backend.nearest(rows.chunk, centers, sums=True)
    counters = count_work(backend, lambda: refill_empty(rows, centers, sums, False))
    assert counters.bytes_to_host <= 8 * k + 4 * d + 16


def test_minibatch_steps_share_waits_and_allocations(backend, strategy_and_width):
    X = EmulatedArray(clustered(320, strategy_and_width[1], 4, "f4"))

    def count_fit(max_iter):
        options = {"batch_size": 10, "max_no_improvement": None, "compute_labels": False}
        model = MiniBatchKMeans(2, init=X.values[:2], max_iter=max_iter, random_state=0, **options)
        counters = count_work(backend, lambda: model.fit(X))
        assert model.n_steps_ == 32 * max_iter
        return counters

    short, long = count_fit(1), count_fit(2)
    assert len(long.launches) - len(short.launches) == 32 * 4 + 1
    assert (long.waits - short.waits) / 32 <= 0.1
    assert (long.allocations - short.allocations) / 32 <= 0.25


def test_predict_reads_rows_twice_and_prepares_centers_once(backend, strategy_and_width):
    X = clustered(400, strategy_and_width[1], 5, "f4", spread=30)
    model = KMeans(5, random_state=0, backend="numpy").fit(X).set_params(backend="cuda")
    counters = count_work(backend, lambda: model.predict(EmulatedArray(X)))
    bytes_read = sum(launch.bytes_read.get(X.ctypes.data, 0) for launch in counters.launches)
    assert bytes_read <= 2 * X.nbytes * (1 + 64 / len(X))  # The last tile repeats a row.
    assert counters.bytes_to_device == 0
    assert "update_centers" not in [launch.name for launch in counters.launches]

    model.cluster_centers_[:] = model.cluster_centers_[::-1].copy()
    assert np.array_equal(model.predict(EmulatedArray(X)).values, 4 - model.labels_)


def test_streamed_rows_cross_once_per_iteration_and_once_more(backend):
    X, iteration_count = clustered(3000, 30, 9, "f4", spread=1), 3
    options = {"max_iter": iteration_count, "tol": 0, "memory_limit": X.nbytes // 8}
    model = KMeans(4, init=X[:4], backend="cuda", **options)
    counters = count_work(backend, lambda: model.fit(X))
    assert model.n_iter_ == iteration_count
    assert counters.bytes_to_device <= (iteration_count + 1) * X.nbytes
    assert np.array_equal(model.labels_, model.predict(X))


@pytest.mark.parametrize("d", [3, 16])
def test_the_fused_pass_reads_each_byte_once_and_later_fewer(backend, d):
    X = clustered(2048, d, 8, "f4", spread=6)
    counted, chunk = count_iterations(backend, X, 8, "fused", 10)
    reads = [counters.bytes_read(chunk.data) for counters in counted]
    assert reads[0] == X.nbytes == max(reads)
    assert reads[-1] < X.nbytes / 2


@pytest.mark.parametrize(
    ("strategy", "kernel", "d", "dtype"),
    [
        *(("fused", "assign_fused", d, "f4") for d in (3, 8, 15, 32)),
        *(("fused", "assign_fused", d, "f8") for d in (4, 7, 16)),
        ("direct", "filter_directly", 40, "f4"),
        ("direct", "filter_directly", 40, "f8"),
        ("tensor", "filter_candidates", 128, "f4"),
        ("tensor", "filter_candidates", 130, "f4"),
    ],
)
def test_main_loops_have_no_bank_conflicts(backend, strategy, kernel, d, dtype):
    X = clustered(128, d, 16, dtype)
    chunk, centers = load_chunk(backend, X), X[:16].astype("f8")
    counters = count_work(backend, lambda: backend.nearest(chunk, centers, strategy=strategy), True)
    assert counters.total("shared_requests", kernel) > 0
    assert counters.total("bank_conflicts", kernel) == 0


def test_the_fused_pass_reads_whole_sectors(backend):
    X = clustered(1024, 16, 4, "f4")
    chunk, centers = load_chunk(backend, X), X[:4].astype("f8")
    counters = count_work(backend, lambda: backend.nearest(chunk, centers, strategy="fused"), True)
    assert X.nbytes <= 32 * counters.total("sectors_read", "assign_fused") <= 1.05 * X.nbytes


def test_the_last_ten_of_twenty_iterations_compute_under_a_third_of_the_tiles(backend):
    counted, _ = count_iterations(backend, clustered(3000, 32, 256, "f4"), 256, "tensor", 20)
    multiplies = np.array([counters.total("multiplies") for counters in counted])
    assert np.all(multiplies[10:] < multiplies[0] / 3), multiplies / multiplies[0]
