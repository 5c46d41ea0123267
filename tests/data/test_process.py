"""Fits beside threads, forks and Ctrl-C."""

import multiprocessing
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pandas as pd
import pytest

import gpukm
from gpukm.backends.reference import open_backend
from gpukm.data.local import LocalRows
from gpukm.data.sources import ArraySource
from tests.data.reading import all_rows

X = np.random.default_rng(0).normal(size=(60_000, 8)).astype(np.float32)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    np.save(folder / "x.npy", X)
    pd.DataFrame(X).to_parquet(folder / "x.parquet")
    return {"array": X, "npy": folder / "x.npy", "parquet": folder / "x.parquet"}


def centers(given):
    limit = None if isinstance(given, np.ndarray) else "4MB"
    model = gpukm.KMeans(8, init=X[:8], max_iter=3, backend="cpu", memory_limit=limit)
    return model.fit(given).cluster_centers_


def in_threads(inputs):
    with ThreadPoolExecutor(len(inputs)) as pool:
        return list(pool.map(centers, inputs))


def in_forks(inputs):
    if "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("This system cannot fork.")
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.map_async(centers, inputs).get(timeout=60)


def in_joblib(inputs):
    with joblib.parallel_config("loky", idle_worker_timeout=1):
        return joblib.Parallel(2)(joblib.delayed(centers)(given) for given in inputs)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("run", [in_threads, in_forks, in_joblib])
def test_concurrent_fits_give_the_same_bits(files, run):
    inputs = list(files.values())
    expected = [centers(given) for given in inputs]
    np.testing.assert_array_equal(run(2 * inputs), 2 * expected)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="Needs POSIX signals.")
@pytest.mark.parametrize("kind", ["array", "npy", "parquet", "threads", "cluster"])
def test_ctrl_c_stops_a_fit_and_leaves_the_process_usable(files, kind, request):
    def interrupt():
        sent.append(time.monotonic())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    if kind == "cluster":
        request.getfixturevalue("client")
    given = (
        files[kind]
        if kind in files
        else pytest.importorskip("dask.array").from_array(X, (30_000, 8))
    )
    backend = "numpy" if kind == "cluster" else "cpu"
    limit = None if kind == "array" else "4MB"
    model = gpukm.KMeans(8, init=X[:8], max_iter=2, backend=backend, memory_limit=limit)
    expected = model.fit(given).cluster_centers_
    endless = gpukm.KMeans(8, init="random", n_init=300, tol=0, backend=backend, memory_limit=limit)
    endless.set_params(init=lambda _, k, random_state: random_state.normal(size=(k, 8)))
    sent, timer = [], threading.Timer(0.3, interrupt)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            endless.fit(given)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)
    assert time.monotonic() - sent[0] < 1
    assert not hasattr(endless, "cluster_centers_")
    # A loader may still be starting, or finishing a block that one of Dask's threads has begun.
    deadline = time.monotonic() + 1
    while any("gpukm-load" in thread.name for thread in threading.enumerate()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    np.testing.assert_array_equal(model.fit(given).cluster_centers_, expected)


def test_reading_overlaps_computing():
    class Watched(ArraySource):
        def blocks(self, start, max_rows):
            for block in super().blocks(start, max_rows):
                read.release()
                yield block

    def step(backend, chunk):
        if chunk.start == 0:
            assert read.acquire(timeout=10) and read.acquire(timeout=10)

    read = threading.Semaphore(0)
    LocalRows(Watched(X), open_backend(), X.nbytes).reduce(step)


@pytest.mark.parametrize("order", "CF")
def test_the_first_chunks_stay_and_views_of_the_input_cost_only_their_caches(order):
    def visit(backend, chunk):
        chunk.cache["visits"] = chunk.cache.get("visits", 0) + 1
        owned = 0 if np.shares_memory(chunk.data, wide) else chunk.data.nbytes
        return [(chunk.n_rows, owned + chunk.cache_bytes)] if chunk.cache["visits"] > 1 else []

    wide = X.reshape(-1, 240).copy(order)
    rows = LocalRows(ArraySource(wide), open_backend(), wide.nbytes // 2)
    kept = [rows.reduce(visit, lambda _, left, right: left + right) for _ in range(2)][1]
    n_rows, n_bytes = np.sum(kept, axis=0)
    assert n_rows == len(wide) if order == "C" else len(wide) / 6 < n_rows < len(wide) / 4
    assert n_bytes <= rows.memory_limit / 2


def test_running_out_of_memory_continues_in_smaller_chunks(monkeypatch):
    def load(block, *arguments, **options):
        if len(block) > 2000:
            raise MemoryError
        return original(block, *arguments, **options)

    backend = open_backend()
    original = backend.load
    monkeypatch.setattr(backend, "load", load)
    np.testing.assert_array_equal(all_rows(LocalRows(ArraySource(X), backend, 1 << 30)), X)
