"""Files larger than `memory_limit`, Dask and data frames. Add `-m ""` for the 10 GB files."""

import statistics
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from distributed import Client, LocalCluster, wait
from sklearn.utils import check_array

import gpukm
from bench.conftest import time_host_call
from gpukm.inputs import open_rows, parse_bytes

LIMIT = "256MB"
N_COLUMNS, K, N_ITER = 16, 32, 3
PIECE_ROWS = 625_000  # 40 MB
PIECES_PER_GB = 25


def blobs(n, d, k, seed=0):
    centers = 2 * np.random.default_rng(0).normal(size=(k, d)).astype(np.float32)
    rng = np.random.default_rng([1, seed])
    return centers[rng.integers(k, size=n)] + rng.standard_normal((n, d), np.float32)


@cache
def piece():
    return blobs(PIECE_ROWS, N_COLUMNS, K)


def write(path, n_pieces):
    """One piece repeated, which is quick to write, and whose clustering is known."""
    if path.suffix == ".npy":
        header = {"descr": "<f4", "fortran_order": False}
        with open(path, "wb") as file:
            shape = n_pieces * PIECE_ROWS, N_COLUMNS
            np.lib.format.write_array_header_1_0(file, header | {"shape": shape})
            for _ in range(n_pieces):
                piece().tofile(file)
        return path
    path.mkdir()
    pq.write_table(pa.table(pd.DataFrame(piece())), path / "0.parquet")
    content = (path / "0.parquet").read_bytes()
    for index in range(1, n_pieces):
        (path / f"{index}.parquet").write_bytes(content)
    return path


@pytest.fixture
def folder() -> Iterator[Path]:
    """Deleted at once, unlike `tmp_path`."""
    with TemporaryDirectory() as name:
        yield Path(name)


@pytest.fixture(scope="module")
def gigabyte() -> Iterator[Path]:
    with TemporaryDirectory() as name:
        for suffix in ("npy", "parquet"):
            write(Path(name, f"x.{suffix}"), PIECES_PER_GB)
        yield Path(name)


def measure_fit(path, small, backend):
    """In a new process: a fit's seconds per row, inertia per row, and memory beyond its labels."""

    def watch():
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    model = gpukm.KMeans(K, init=piece()[:K], max_iter=N_ITER, tol=0, backend=backend)
    model.set_params(memory_limit="8MB").fit(small)
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]
    threading.Thread(target=watch).start()
    try:
        seconds = time_host_call(lambda: model.set_params(memory_limit=LIMIT).fit(path))
    finally:
        done.set()
    n_rows = len(model.labels_)
    return seconds / n_rows, model.inertia_ / n_rows, max(sizes) - sizes[0] - model.labels_.nbytes


@pytest.mark.parametrize("sizes", [(1,), pytest.param((1, 10), marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("suffix", ["npy", "parquet"])
def test_memory_and_time_per_row(folder, suffix, sizes, backend, capsys):
    expected = gpukm.KMeans(K, init=piece()[:K], max_iter=N_ITER, tol=0).fit(piece()).inertia_
    small, times = write(folder / f"small.{suffix}", 1), []
    for size in sizes:
        path = write(folder / f"{size}.{suffix}", size * PIECES_PER_GB)
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            seconds, inertia, memory = fresh.submit(measure_fit, path, small, backend).result()
        assert inertia == pytest.approx(expected / PIECE_ROWS, rel=1e-6)
        times.append(seconds)
        with capsys.disabled():
            print(
                f"\n{size} GB of {suffix} on {backend}: {memory / 1e6:.0f} MB (limit {LIMIT}), "
                f"{seconds * 1e9:.1f} ns a row, {seconds / times[0]:.2f} of 1 GB's (limit 1.3)"
            )
        assert memory <= parse_bytes(LIMIT)


@pytest.mark.parametrize("k", [32, 256])
@pytest.mark.parametrize("kind", ["npy", "map", "parquet"])
def test_streamed_pass(gigabyte, kind, k, backend, race):
    """Against the longer of reading and computing. Neither pass keeps chunks or bounds."""

    def one_pass(rows):
        sums = rows.reduce(lambda backend, chunk: backend.nearest(chunk, centers, sums=True))
        return rows.backend.download(sums.weights)

    def read():
        if kind != "parquet":
            with open(path, "rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass
        else:
            for part in path.iterdir():
                pq.read_table(part)

    def check(ours, peers):
        np.testing.assert_array_equal(ours, one_pass(resident))
        return ", ".join(f"{name} {seconds:.3f} s" for name, seconds in medians.items())

    path = gigabyte / ("x.parquet" if kind == "parquet" else "x.npy")
    given = np.load(path, mmap_mode="r") if kind == "map" else path
    centers, buffer = piece()[:k].astype(np.float64), np.empty(1 << 24, np.uint8)
    with (
        closing(open_rows(given, k, backend=backend, memory_limit=LIMIT)) as streamed,
        closing(open_rows(path, k, backend=backend, memory_limit="4GB")) as resident,
    ):
        one_pass(resident)
        parts = {"reading": read, "resident pass": lambda: one_pass(resident)}
        medians = {
            name: statistics.median(time_host_call(part) for _ in range(3))
            for name, part in parts.items()
        }
        longer = max(medians, key=medians.__getitem__)
        heading = "A streamed pass over 1 GB, against the longer of reading and a resident pass"
        race(heading, lambda: one_pass(streamed), {longer: parts[longer]}, check, round(1 / 1.3, 2))


@pytest.fixture(scope="module")
def client():
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        yield client


@pytest.mark.parametrize(
    ("n", "d", "k", "n_blocks"),
    [(4_000_000, 16, 32, 8), (2_000_000, 3, 8, 20), (400_000, 128, 256, 4)],
)
def test_dask(client, n, d, k, n_blocks, race):
    def check(ours, peers):
        assert ours.n_iter_ == peers["dask-ml"].n_iter_ == 10
        theirs = peers["dask-ml"].cluster_centers_  # its sums are float32, so a few rows differ
        assert np.median(np.abs(ours.cluster_centers_ - theirs)) < 1e-2

    def fit(estimator, **options):
        model = estimator(k, init=start, max_iter=10, tol=0, **options).fit(X)
        wait(model.labels_.persist())
        return model

    peer = pytest.importorskip("dask_ml.cluster").KMeans
    X = da.zeros((n, d), dtype=np.float32, chunks=(n // n_blocks, d))
    X = X.map_blocks(lambda x, block_id: blobs(*x.shape, k, block_id[0]), meta=X._meta).persist()
    start = X[:k].compute()
    peer(k, init=start, max_iter=1).fit(X)  # compiles on the workers
    heading = "k-means on a LocalCluster, 10 iterations and labels"
    race(heading, lambda: fit(gpukm.KMeans), {"dask-ml": lambda: fit(peer)}, check, 3)


@pytest.mark.parametrize("shape", [(4_000_000, 3), (1_000_000, 16), (20_000, 784), (1000, 10_000)])
@pytest.mark.parametrize("library", ["pandas", "polars", "arrow"])
def test_frames(library, shape, race):
    def ours():
        with closing(open_rows(frame, 1, backend="cpu")) as rows:
            return rows.resident().data

    def check(ours, peers):
        np.testing.assert_array_equal(ours, X)

    X = blobs(*shape, 1)
    columns = {str(index): column.copy() for index, column in enumerate(X.T)}
    frame = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.table}[library](columns)
    peers = {"scikit-learn": lambda: check_array(frame, dtype=[np.float64, np.float32], order="C")}
    race("A data frame as checked rows", ours, peers, check)
