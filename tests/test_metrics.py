import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.cluster import hierarchy
from scipy.spatial.distance import cdist
from sklearn import metrics as peer
from sklearn.cluster import KMeans
from sklearn.datasets import load_iris

from gpukm import (
    calinski_harabasz_score,
    cubic_clustering_criterion,
    davies_bouldin_score,
    pairwise_distances,
    silhouette_samples,
    silhouette_score,
)
from gpukm.algorithms import criteria
from tests.emulator.device import EmulatedArray
from tests.samples import clustered, three_blobs

IRIS = load_iris().data
SCIPY_NAMES = {
    "euclidean": "euclidean",
    "l2": "euclidean",
    "sqeuclidean": "sqeuclidean",
    "manhattan": "cityblock",
    "cityblock": "cityblock",
    "l1": "cityblock",
    "cosine": "cosine",
}
SCORES = [
    silhouette_score,
    calinski_harabasz_score,
    davies_bouldin_score,
    cubic_clustering_criterion,
]


def iris_kmeans(k):
    return KMeans(k, n_init=20, random_state=0).fit_predict(IRIS)


def direct_silhouettes(X, labels, metric="euclidean"):
    matrix = cdist(X, X, SCIPY_NAMES[metric])
    np.fill_diagonal(matrix, 0)
    return peer.silhouette_samples(matrix, labels, metric="precomputed")


@pytest.mark.parametrize("metric", SCIPY_NAMES)
def test_pairwise_distances_match_scipy(backend_name, metric):
    X, Y = clustered(40, 5, 3), clustered(21, 5, 3, seed=1)
    for given, other in [(None, X), (Y, Y)]:
        result = pairwise_distances(X, given, metric, backend=backend_name)
        assert_allclose(result, cdist(X, other, SCIPY_NAMES[metric]), rtol=1e-12, atol=1e-15)


def test_close_rows_far_from_the_origin(backend_name):
    X = np.float32([[1e5, 1e5], [1e5 + 0.25, 1e5], [-1e5, 0]])
    assert pairwise_distances(X, backend=backend_name)[0, 1] == 0.25
    angle = pairwise_distances([[1, 0]], [[1, 1e-9]], "cosine", backend=backend_name)
    assert angle[0, 0] == pytest.approx(5e-19, rel=1e-12, abs=0)


def test_mixed_precisions_compute_in_float64(backend_name):
    single, double = np.float32([[1]]), np.float64([[1 + 1e-12]])
    for X, Y in [(single, double), (double, single)]:
        assert pairwise_distances(X, Y, backend=backend_name)[0, 0] == double[0, 0] - 1
    assert pairwise_distances(single, backend=backend_name).dtype == np.float32


def test_streamed_pairwise_distances(host_backend_name):
    X = clustered(50, 400, 3)
    result = pairwise_distances(X, backend=host_backend_name, memory_limit="50kB")
    assert_allclose(result, cdist(X, X))


def test_pairwise_distances_refuse_bad_input():
    with pytest.raises(MemoryError, match=r"3,000,000 x 3,000,000 float64 .* 72 TB"):
        pairwise_distances(np.broadcast_to(1.0, (3_000_000, 2)))
    with pytest.raises(MemoryError, match="150 x 150"):
        pairwise_distances(IRIS, memory_limit="100kB")
    with pytest.raises(ValueError, match="Incompatible dimension"):
        pairwise_distances(IRIS, IRIS[:, :2])
    with pytest.raises(ValueError, match=r"Input Y contains NaN .* row 1"):
        pairwise_distances([[1.0]], [[1], [np.nan]])
    with pytest.raises(ValueError, match="all zeros at row 1"):
        pairwise_distances([[1, 2], [0, 0]], metric="cosine")
    with pytest.raises(ValueError, match="metric must be one of"):
        pairwise_distances(IRIS, metric="hamming")


def test_known_silhouettes(backend_name):
    values = silhouette_samples([[0], [1], [10]], [1, 1, 3], backend=backend_name)
    assert_allclose(values, [0.9, 8 / 9, 0])
    score = silhouette_score(IRIS, iris_kmeans(3), backend=backend_name)
    assert score == pytest.approx(0.552819, abs=1e-6)
    assert silhouette_score(np.ones((6, 2)), [0, 1] * 3, backend=backend_name) == 0


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "manhattan", "cosine"])
@pytest.mark.parametrize("memory_limit", [None, "24kB", "8kB"])
def test_silhouettes_whole_sliced_and_streamed(backend_name, metric, memory_limit):
    X, labels = clustered(90, 4, 5), np.random.default_rng(0).geometric(0.2, 90) * 7 - 20
    options = {"backend": backend_name, "memory_limit": memory_limit}
    values = silhouette_samples(X, labels, metric=metric, **options)
    assert_allclose(values, direct_silhouettes(X, labels, metric), atol=1e-12)


@pytest.mark.parametrize("score", SCORES)
def test_scores_ignore_origin_and_unit(host_backend_name, score):
    X, labels = three_blobs()
    expected = score(X, labels, backend=host_backend_name)
    moved = [X + 1.7e9, X * 1e-30, np.float32(X * 1e20), np.float32(X * 1e-25)]
    for other in moved:
        assert score(other, labels, backend=host_backend_name) == pytest.approx(expected, rel=1e-5)
    if score is silhouette_score:
        assert expected == pytest.approx(0.819, abs=1e-3)


@pytest.mark.parametrize("score", SCORES)
def test_any_kind_of_labels(score):
    codes = iris_kmeans(3)
    text = np.array(["setosa", "b", "ç"])[codes]
    kinds = [
        text,
        text.tolist(),
        pd.Series(text, dtype="category"),
        codes[:, None] * 0.5,
        np.int8([-100, 0, 40])[codes],
        np.uint64([2**64 - 1, 2**64 - 3, 2**64 - 9])[codes],
        np.int64([-(2**63), 0, 2**63 - 1])[codes],
    ]
    for labels in kinds:
        assert score(IRIS, labels) == pytest.approx(score(IRIS, codes), rel=1e-12)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 0, 0, 0], "Number of labels is 1"),
        ([0, 1, 2, 3], "Number of labels is 4"),
        ([0, 1, 1], "inconsistent numbers"),
        ([0, 1, np.nan, 1], "missing value at row 2"),
        (np.ma.masked_equal([0, 1, 2, 1], 2), "missing value at row 2"),
        (["a", None, "b", "a"], "none missing"),
        (pd.array(["a", None, "b", "a"], "string"), "missing"),
    ],
)
def test_bad_labels(score, labels, message):
    with pytest.raises(ValueError, match=message):
        score(IRIS[:4], labels)


def test_thousands_of_clusters_need_no_n_by_k_array():
    X = clustered(12_000, 2, 5, np.float32)
    labels = np.random.default_rng(0).integers(6000, size=len(X))
    silhouette_score(X[:9], labels[:9] % 2, backend="cpu")
    tracemalloc.start()
    values = silhouette_samples(X, labels, backend="cpu")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150e6  # all the sums would take 500 MB
    sizes = np.bincount(labels)
    for row in (0, 5000, 11_999):
        sums = np.bincount(labels, cdist(X[row, None], X)[0])
        inside = sums[labels[row]] / max(sizes[labels[row]] - 1, 1)
        others = (sizes > 0) & (np.arange(len(sizes)) != labels[row])
        outside = (sums[others] / sizes[others]).min()
        expected = (outside - inside) / max(inside, outside) if inside else 0
        assert values[row] == pytest.approx(expected, abs=1e-5)


def test_sampled_rows_are_scored_against_all_rows(backend_name):
    X, labels = clustered(60, 3, 2), np.arange(60) < 2
    values = direct_silhouettes(X, labels)
    for seed in range(3):
        options = {"sample_size": 1, "random_state": seed}
        score = silhouette_score(X, labels, backend=backend_name, **options)
        assert np.abs(values - score).min() < 1e-12
        stored = silhouette_score(cdist(X, X), labels, metric="precomputed", **options)
        assert stored == pytest.approx(score)
    everything = silhouette_score(X, labels, sample_size=10**6, backend=backend_name)
    assert everything == pytest.approx(values.mean())
    with pytest.raises(ValueError, match="sample_size"):
        silhouette_score(X, labels, sample_size=0)


def test_precomputed_matrices():
    labels, matrix = iris_kmeans(4), cdist(IRIS, IRIS)
    values = silhouette_samples(matrix, labels, metric="precomputed")
    assert_allclose(values, direct_silhouettes(IRIS, labels))
    assert_array_equal(matrix, cdist(IRIS, IRIS))
    faults = [
        ([(140, 3)], 0.5, "not symmetric, as at row 3, column 140"),
        ([(7, 7)], 0.5, "non-zero elements on the diagonal, as at row 7"),
        ([(1, 2), (2, 1)], -1, "negative"),
        ([(1, 2), (2, 1)], np.nan, "NaN"),
    ]
    for places, value, message in faults:
        for unit in (1, 1e-20):
            broken = matrix.copy()
            broken[tuple(np.transpose(places))] = value
            with pytest.raises(ValueError, match=message):
                silhouette_score(broken * unit, labels, metric="precomputed")
    with pytest.raises(ValueError, match="square"):
        silhouette_score(IRIS, labels, metric="precomputed")


@pytest.mark.parametrize("memory_limit", [None, "8kB"])
def test_moment_scores_match_scikit_learn(backend_name, memory_limit):
    X, labels = clustered(200, 5, 4), np.random.default_rng(0).geometric(0.1, 200)
    options = {"backend": backend_name, "memory_limit": memory_limit}
    for score in (calinski_harabasz_score, davies_bouldin_score):
        expected = getattr(peer, score.__name__)(X, labels)
        assert score(X, labels, **options) == pytest.approx(expected, rel=1e-7)


def test_spread_survives_an_outlying_row(host_backend_name):
    X, labels = clustered(50_000, 2, 1, np.float32), np.arange(50_000) % 2
    X[-2:] = 1e4, -1e4
    expected = peer.calinski_harabasz_score(X.astype(np.float64), labels)
    assert calinski_harabasz_score(X, labels, backend=host_backend_name) == pytest.approx(
        expected, rel=1e-4
    )


def test_clusters_without_spread():
    X, labels = np.repeat([[0.1], [0.7]], 3, axis=0), [0, 0, 0, 1, 1, 1]
    assert calinski_harabasz_score(X, labels) == np.inf
    assert calinski_harabasz_score(X * 0 + 0.1, labels) == 1
    assert davies_bouldin_score(X, labels) == 0
    with pytest.raises(ValueError, match="undefined"):
        cubic_clustering_criterion(X, labels)


@pytest.mark.parametrize(
    ("axes", "k", "pseudo_f", "expected", "ccc"),
    [
        ("columns", 2, 513.92, 0.51539, 14.806),
        ("columns", 3, 561.63, 0.62728, 25.021),
        ("principal", 2, 502.8, 0.6969, 3.833),
        ("principal", 3, 558.1, 0.8267, 4.329),
        ("principal", 4, 515.1, 0.8723, 3.987),
    ],
)
def test_criteria_of_iris(backend_name, axes, k, pseudo_f, expected, ccc):
    if axes == "columns":
        labels, scales = iris_kmeans(k), IRIS.std(axis=0)
    else:
        labels = hierarchy.fcluster(hierarchy.ward(IRIS), k, "maxclust")
        scales = np.sqrt(np.linalg.eigvalsh(np.cov(IRIS.T)))
    assert criteria.expected_r_squared(scales, 150, k)[0] == pytest.approx(expected, abs=6e-5)
    found = calinski_harabasz_score(IRIS, labels, backend=backend_name)
    assert found == pytest.approx(pseudo_f, abs=0.06)
    for X in (IRIS, np.column_stack([IRIS, np.full(150, 0.1)])):
        found = cubic_clustering_criterion(X, labels, axes=axes, backend=backend_name)
        assert found == pytest.approx(ccc, abs=6e-4)


def test_principal_axes_do_not_mistake_correlation_for_clusters():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 1)) + 0.2 * rng.normal(size=(2000, 4))
    labels = KMeans(3, random_state=0).fit_predict(X)
    assert cubic_clustering_criterion(X, labels) < 0
    assert cubic_clustering_criterion(X, labels, axes="columns") > 20
    with pytest.raises(ValueError, match="axes"):
        cubic_clustering_criterion(X, labels, axes="rows")


@pytest.mark.parametrize(
    "backend_name", [pytest.param("emulated", marks=pytest.mark.toolchain)], indirect=True
)
def test_gpu_arrays_in_many_short_launches(backend_name, monkeypatch):
    monkeypatch.setattr("gpukm.backends.cuda.buffers.Limits.get_launch_flops", lambda *_: 200_000)
    labels, on_gpu = iris_kmeans(3), EmulatedArray(IRIS)
    assert_allclose(silhouette_samples(on_gpu, labels).values, direct_silhouettes(IRIS, labels))
    assert_allclose(pairwise_distances(on_gpu, on_gpu[:5]).values, cdist(IRIS, IRIS[:5]))


@pytest.mark.parametrize("score", [silhouette_score, calinski_harabasz_score, davies_bouldin_score])
def test_scores_reject_values_whose_squares_underflow(score):
    X, labels = np.random.default_rng(0).normal(size=(30, 2)), np.arange(30) % 3
    assert score(X * 1e-130, labels) == pytest.approx(score(X, labels))
    with pytest.raises(ValueError, match="too small to square"):
        score(X * 1e-170, labels)
