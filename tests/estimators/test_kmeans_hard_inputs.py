"""Inputs that clustering libraries are known to get wrong."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning

from gpukm import KMeans, MiniBatchKMeans
from tests.samples import clustered, same_partition, squared_distances, three_blobs

BOTH = pytest.mark.parametrize("Model", [KMeans, MiniBatchKMeans])
BLOBS, TRUTH = three_blobs()


@BOTH
@pytest.mark.parametrize(
    "X",
    [
        (BLOBS + 1e5).astype("f4"),
        BLOBS + 1.7e9,
        (BLOBS * 1e20).astype("f4"),
        (BLOBS * 1e-25).astype("f4"),
    ],
    ids=["offset", "timestamps", "huge", "tiny"],
)
def test_origin_and_unit_do_not_matter(Model, X, backend_name):
    model = Model(3, max_iter=5, random_state=0, backend=backend_name).fit(X)
    assert same_partition(model.labels_, TRUTH)
    assert_array_equal(model.predict(X), model.labels_)
    assert model.inertia_ == pytest.approx(
        squared_distances(X, model.cluster_centers_).min(1).sum()
    )


@BOTH
@pytest.mark.parametrize(("scale", "cause"), [(1e200, "beyond the limit"), (1e-200, "too small")])
def test_values_whose_squares_leave_float64_are_refused(Model, scale, cause):
    with pytest.raises(ValueError, match=cause):
        Model(3).fit(BLOBS * scale)


def test_close_pairs_far_apart(backend_name):
    truth = np.arange(800) % 4
    places = np.array([[1e5, 0], [-1e5, 0], [1e5, 10], [-1e5, 10]])
    X = (places[truth] + np.random.default_rng(0).normal(size=(800, 2))).astype("f4")
    assert_array_equal(KMeans(4, init=X[:4], backend=backend_name).fit_predict(X), truth)


def test_a_label_does_not_depend_on_the_batch(backend_name):
    X = (np.random.default_rng(0).normal(size=(300, 64)) + 3000).astype("f4")
    model = KMeans(10, init=X[:10], max_iter=2, backend=backend_name).fit(X)
    assert_array_equal([model.predict(row[None])[0] for row in X[:40]], model.predict(X)[:40])


@pytest.mark.slow
def test_twenty_million_float32_rows_add_up(host_backend_name):
    X = 1 + np.random.default_rng(0).random((20_000_000, 1), np.float32)
    model = KMeans(1, backend=host_backend_name).fit(X)
    assert model.cluster_centers_[0, 0] == pytest.approx(1.5, abs=3e-4)
    assert model.inertia_ == pytest.approx(len(X) / 12, rel=1e-3)


@pytest.mark.slow
def test_more_elements_than_a_32_bit_index_reaches():
    X = np.zeros((2**23 + 1, 256), np.float32)
    X[-1] = 1
    model = KMeans(2, init=X[-2:] + 0.1, max_iter=1, memory_limit="100GB").fit(X)
    assert_array_equal(np.flatnonzero(model.labels_), [len(X) - 1])
    assert_allclose(model.cluster_centers_, X[-2:], atol=1e-7)


@BOTH
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_fewer_distinct_rows_than_clusters(Model, metric, backend_name):
    X = np.tile(BLOBS[:3], (50, 1))
    model = Model(5, n_init=2, metric=metric, random_state=0, backend=backend_name)
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(3\)") as caught:
        model.fit(X)
    assert len(caught) == 1
    assert model.inertia_ <= (1e-28 if metric == "cosine" else 0)
    assert model.n_iter_ < 30


def test_an_empty_cluster_never_goes_to_a_row_without_weight(backend_name):
    model = KMeans(3, init=[[0], [10], [5000]], backend=backend_name)
    model.fit([[0], [1], [10], [11], [500], [1000]], sample_weight=[1, 1, 1, 1, 0, 0])
    assert model.inertia_ == 0.5


@BOTH
def test_bad_values_are_named(Model, backend_name):
    model, X = Model(3, backend=backend_name), BLOBS[:50].copy()
    for weight in (-1, np.nan, np.inf):
        with pytest.raises(ValueError, match=r"sample_weight.*row 7"):
            model.fit(X, sample_weight=np.where(np.arange(50) == 7, weight, 1))
    with pytest.raises(ValueError, match="n_samples=2 should be >= n_clusters=3"):
        model.fit(X[:2])
    with pytest.raises(ValueError, match="masked value at row 4, column 1"):
        model.fit(np.ma.masked_equal(X, X[4, 1]))
    for value, name in ((np.nan, "NaN"), (-np.inf, "infinity")):
        X[31, 1] = value
        with pytest.raises(ValueError, match=f"{name}.*row 31, column 1"):
            model.fit(X)


def test_one_far_row_does_not_end_the_iterations(host_backend_name):
    X = np.vstack([np.random.default_rng(0).random((2000, 2)), [1e4, 1e4]])
    options = {"init": X[-11:], "backend": host_backend_name}
    converged = KMeans(11, tol=0, **options).fit(X)
    assert KMeans(11, **options).fit(X).inertia_ == pytest.approx(converged.inertia_, rel=1e-3)


@BOTH
@pytest.mark.parametrize(("n", "d", "k"), [(20_000, 8, 30), (150_000, 2, 5), (6000, 200, 100)])
def test_thread_count_does_not_change_a_bit(Model, n, d, k, monkeypatch):
    X, weights = clustered(n, d, k, spread=0.5), np.random.default_rng(0).random(n)
    results = set()
    for threads in "123":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        model = Model(k, max_iter=8, random_state=0, backend="cpu").fit(X, sample_weight=weights)
        results.add((model.cluster_centers_.tobytes(), model.labels_.tobytes(), model.inertia_))
    assert len(results) == 1


def test_predict_takes_another_precision(backend_name):
    model = KMeans(3, random_state=0, backend=backend_name).fit(BLOBS.astype("f4"))
    assert_array_equal(model.predict(BLOBS), model.labels_)
    assert_array_equal(model.predict(BLOBS[:9].tolist()), model.labels_[:9])


@pytest.mark.parametrize("seed", range(3))
def test_minibatch_keeps_a_small_far_cluster(seed, host_backend_name):
    X = np.random.default_rng(0).normal(size=(20_040, 2))
    X[-40:] += 100
    model = MiniBatchKMeans(
        2, init=[[0, 0], [100, 100]], random_state=seed, backend=host_backend_name
    )
    assert_array_equal(np.flatnonzero(model.fit_predict(X)), np.arange(20_000, 20_040))


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        lambda X: X.repeat(2, axis=1)[:, ::2],
        lambda X: np.broadcast_to(X, X.shape),
        lambda X: X.astype(">f8"),
        lambda X: X.astype("f2"),
        lambda X: X.astype("u1"),
        lambda X: X.astype(bool),
    ],
    ids=["fortran", "strided", "read-only", "big-endian", "float16", "uint8", "bool"],
)
def test_any_layout_gives_the_clean_result(convert, backend_name):
    clean = (clustered(200, 12, 3) > 0).astype("f8")
    given = convert(clean.copy())
    options = {"init": clustered(3, 12, 3, seed=1) / 9 + 0.5, "backend": backend_name}
    expected, model = KMeans(3, **options).fit(clean), KMeans(3, **options).fit(given)
    assert_array_equal(model.labels_, expected.labels_)
    assert_allclose(model.cluster_centers_, expected.cluster_centers_, atol=1e-6)
    assert_array_equal(given, clean)


@pytest.mark.parametrize("names", [["a", "b"], [0, 1]])
def test_reordered_columns_are_refused(names):
    frame = pd.DataFrame(BLOBS, columns=names)
    with pytest.raises(ValueError, match="same order"):
        KMeans(3).fit(frame).predict(frame[names[::-1]])


@pytest.mark.parametrize(("n", "d", "k"), [(40, 1, 3), (12, 20_000, 2), (33, 3, 1), (17, 2, 17)])
def test_extreme_shapes(n, d, k, backend_name):
    X = clustered(n, d, 2, "f4") + 50  # far from any padding of zeros
    model = KMeans(k, n_init=1, random_state=0, backend=backend_name).fit(X)
    squared = squared_distances(X, model.cluster_centers_)
    assert_array_equal(model.labels_, squared.argmin(axis=1))
    assert len(set(model.labels_)) == k
    assert model.inertia_ == pytest.approx(squared.min(axis=1).sum(), rel=1e-5)
