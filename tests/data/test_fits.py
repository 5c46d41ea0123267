"""Whole fits on streamed and distributed data, against fits on the same rows in memory."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import gpukm
from gpukm.data.npy import NpySource
from tests.samples import clustered, same_partition

X = clustered(6000, 4, 5, spread=2.0)
WEIGHTS = np.random.default_rng(1).integers(3, size=len(X)).astype(float)
FRAME = pd.DataFrame(X, columns=list("abcd"))
LIMIT = X.nbytes // 2
ESTIMATORS = ["KMeans", "MiniBatchKMeans", "GaussianMixture", "MiniBatchGaussianMixture"]


@pytest.fixture(params=["array", "npy", "parquet", "threads", "cluster", "cluster frame"])
def big(request, tmp_path):
    """Turns an array into one kind of input that is not resident under `LIMIT`."""
    if "cluster" in request.param:
        request.getfixturevalue("client")

    def make(X):
        frame = pd.DataFrame(X).add_prefix("c")
        if request.param == "npy":
            np.save(tmp_path / "x.npy", X)
        if request.param == "parquet":
            frame.to_parquet(tmp_path / "x.parquet", row_group_size=1000)
        if request.param in ("threads", "cluster"):
            return pytest.importorskip("dask.array").from_array(
                X, ((1000, 0, len(X) - 3000, 2000), 3)
            )
        if request.param == "cluster frame":
            return pytest.importorskip("dask.dataframe").from_pandas(frame, 2)
        return X if request.param == "array" else tmp_path / f"x.{request.param}"

    return make


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_kmeans_gives_the_resident_result(big, weights):
    start = np.vstack([X[:4], [1e3] * 4])  # the last cluster starts empty
    options = {"init": start, "max_iter": 6, "backend": "numpy"}
    expected = gpukm.KMeans(5, **options).fit(X, sample_weight=weights)
    given = big(X)
    model = gpukm.KMeans(5, memory_limit=LIMIT, **options).fit(given, sample_weight=weights)
    assert model.n_iter_ == expected.n_iter_
    assert model.inertia_ == pytest.approx(expected.inertia_, rel=1e-12)
    np.testing.assert_allclose(model.cluster_centers_, expected.cluster_centers_, rtol=1e-11)
    np.testing.assert_array_equal(model.labels_, expected.labels_)
    np.testing.assert_array_equal(model.predict(given), expected.labels_)
    np.testing.assert_allclose(model.transform(given), expected.transform(X), rtol=1e-9)


@pytest.mark.parametrize("input_type", ["streamed array", "dask array"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_each_backend_gives_its_resident_result(backend_name, metric, input_type):
    few = X[:900]
    options = {"init": few[:5], "max_iter": 4, "backend": backend_name, "metric": metric}
    expected = gpukm.KMeans(5, **options).fit(few)
    if input_type == "dask array":
        rows, memory_limit = pytest.importorskip("dask.array").from_array(few, 400), None
    else:
        rows, memory_limit = few, 100_000
    model = gpukm.KMeans(5, memory_limit=memory_limit, **options).fit(rows)
    assert model.backend_ == backend_name
    np.testing.assert_allclose(model.cluster_centers_, expected.cluster_centers_, rtol=1e-11)
    np.testing.assert_array_equal(model.labels_, expected.labels_)


def test_mixture_gives_the_resident_result(big):
    options = {"means_init": X[:3], "weights_init": np.full(3, 1 / 3), "backend": "numpy"}
    options |= {"precisions_init": np.tile(np.eye(4), (3, 1, 1)), "tol": 0.03}
    expected = gpukm.GaussianMixture(3, **options).fit(X, sample_weight=WEIGHTS)
    given = big(X)
    model = gpukm.GaussianMixture(3, memory_limit=LIMIT, **options)
    model.fit(given, sample_weight=WEIGHTS)
    assert model.n_iter_ == expected.n_iter_
    np.testing.assert_allclose(model.covariances_, expected.covariances_, rtol=1e-8)
    np.testing.assert_allclose(model.predict_proba(given), expected.predict_proba(X), atol=1e-8)
    assert model.bic(given) == pytest.approx(expected.bic(X))


@pytest.mark.parametrize("name", ESTIMATORS)
def test_default_fits_find_clusters_in_sorted_rows(big, name):
    truth = np.repeat(np.arange(3), [4000, 1500, 500])
    rows = np.random.default_rng(0).normal(size=(6000, 4)) + 20 * np.eye(4)[truth]
    given = big(rows)
    model = getattr(gpukm, name)(3, random_state=0, memory_limit=4 * LIMIT, backend="numpy")
    labels = model.fit_predict(given)
    assert isinstance(
        labels, pytest.importorskip("dask.array").Array if hasattr(given, "dask") else np.ndarray
    )
    assert same_partition(labels, truth)
    centers = model.means_ if "Mixture" in name else model.cluster_centers_
    np.testing.assert_allclose(centers[np.asarray(labels)], 20 * np.eye(4)[truth], atol=0.3)


@pytest.mark.parametrize("init", ["k-means++", "k-means||", "random", "farthest"])
def test_seeding_takes_a_few_passes(tmp_path, init):
    class Counted(NpySource):
        n_passes = 0

        def blocks(self, start, max_rows):
            self.n_passes += 1
            return super().blocks(start, max_rows)

    np.save(tmp_path / "x.npy", clustered(20_000, 4, 40))
    source = Counted(tmp_path / "x.npy")
    model = gpukm.KMeans(40, init=init, n_init=1, max_iter=1, memory_limit="1MB", backend="numpy")
    model.set_params(random_state=0).fit(source)
    assert source.n_passes <= 14


def test_labels_outlive_the_fit_and_join_their_frame(scheduler, tmp_path):
    dd = pytest.importorskip("dask.dataframe")
    dd.from_pandas(FRAME.assign(**dict.fromkeys("efghijkl", 0.0)), 4).to_parquet(tmp_path)
    whole = dd.read_parquet(tmp_path)
    whole = whole[whole.a > 0]
    frame = whole[list("abcd")]
    model = gpukm.KMeans(5, init=X[:5], max_iter=2, backend="numpy").fit(frame)
    labels, expected = model.labels_, model.predict(FRAME[FRAME.a > 0])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).labels_, expected)
    model.set_params(init=X[5:10]).fit(X)
    np.testing.assert_array_equal(whole.assign(label=labels).compute().label, expected)


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "x.npy"
    np.save(path, clustered(250_000, 32, 4, np.float32, spread=10))
    return path


@pytest.mark.parametrize(
    ("name", "kind", "backend"),
    [
        *((name, "map", "cpu") for name in ESTIMATORS),
        ("MiniBatchKMeans", "path", "cpu"),
        ("GaussianMixture", "path", "cpu"),
        ("KMeans", "big-endian map", "cpu"),
        ("KMeans", "map", "numpy"),
    ],
)
def test_a_file_four_times_the_limit_stays_within_it(large_file, name, kind, backend):
    mapped = np.load(large_file, mmap_mode="r")
    given = large_file if kind == "path" else mapped
    if kind == "big-endian map":  # each chunk is then a copy
        np.save(large_file.with_name("swapped.npy"), mapped.astype(">f4"))
        given = np.load(large_file.with_name("swapped.npy"), mmap_mode="r")
    limit = mapped.nbytes // 4
    model = getattr(gpukm, name)(4, random_state=0, memory_limit=limit, backend=backend)
    expected = model.fit(mapped[:40_000]).predict(mapped)  # compiles, too
    tracemalloc.start()
    try:
        labels = model.fit_predict(given)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert same_partition(labels, expected)
    assert peak <= limit + labels.nbytes


@pytest.mark.parametrize("is_gathered", [False, True])
@pytest.mark.parametrize("method", ["set_index", "shuffle"])
def test_dask_weights_stay_with_their_rows_after_a_shuffle(monkeypatch, method, is_gathered):
    dd = pytest.importorskip("dask.dataframe")
    monkeypatch.setattr("gpukm.data.dask_gathered._MOST_WORK", 10**9 if is_gathered else 0)
    weights, keys = np.arange(600.0) % 2, np.random.default_rng(0).integers(50, size=600)
    table = pd.DataFrame({"x": 10 * weights, "weight": weights, "key": keys})
    frame = getattr(dd.from_pandas(table, npartitions=4), method)("key")
    model = gpukm.KMeans(1, init=[[1.0]], max_iter=1).fit(frame[["x"]], sample_weight=frame.weight)
    assert model.cluster_centers_.tolist() == [[10]]


@pytest.mark.parametrize("name", ["silhouette_score", "calinski_harabasz_score"])
@pytest.mark.parametrize("method", ["set_index", "shuffle"])
def test_dask_labels_stay_with_their_rows_after_a_shuffle(monkeypatch, method, name):
    dd, rng = pytest.importorskip("dask.dataframe"), np.random.default_rng(0)
    monkeypatch.setattr("gpukm.data.dask_gathered._MOST_WORK", 0)
    labels, keys = rng.integers(3, size=600), rng.integers(50, size=600)
    table = pd.DataFrame({"x": rng.normal(5 * labels), "label": labels, "key": keys})
    frame = getattr(dd.from_pandas(table, npartitions=4), method)("key")
    score = getattr(gpukm, name)
    assert score(frame[["x"]], frame.label) == pytest.approx(score(table[["x"]], labels))


def test_a_seed_gives_the_resident_fit_on_any_scheduler(scheduler):
    da, rows = pytest.importorskip("dask.array"), clustered(20_000, 2, 30)
    model = gpukm.KMeans(6, n_init=1, max_iter=1, random_state=0, backend="numpy")
    expected = model.fit(rows).cluster_centers_
    np.testing.assert_allclose(model.fit(da.from_array(rows, (7001, 2))).cluster_centers_, expected)


def test_a_pickled_dask_model_holds_labels_but_no_rows():
    da = pytest.importorskip("dask.array")
    model = gpukm.KMeans(5, init=X[:5], max_iter=1).fit(da.from_array(X, (2000, 4)))
    pickled = pickle.dumps(model)
    assert X[1234].tobytes() not in pickled
    np.testing.assert_array_equal(pickle.loads(pickled).labels_, model.predict(X))


def test_a_list_of_parquet_files_is_read_in_its_order(tmp_path):
    paths = [tmp_path / "b.parquet", tmp_path / "a.parquet"]
    FRAME[:1000].to_parquet(paths[0])
    FRAME[1000:].to_parquet(paths[1])
    model = gpukm.KMeans(5, init=X[:5], max_iter=1).fit(paths)
    np.testing.assert_array_equal(model.labels_, model.predict(FRAME))


def test_arrow_input_from_a_buffer_leaves_out_the_stored_index():
    pa, ds = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.dataset")
    buffer = pa.py_buffer(FRAME.sample(50, random_state=0).to_parquet())
    fragment = ds.ParquetFileFormat().make_fragment(buffer)
    dataset = ds.FileSystemDataset([fragment], fragment.physical_schema, fragment.format)
    for table in (dataset, dataset.to_table()):
        assert list(gpukm.KMeans(2).fit(table).feature_names_in_) == list("abcd")
