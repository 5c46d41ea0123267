"""Every public method, on shapes and kinds of input that nothing was tuned on, beside its peer.

The target is 1x wherever gpukm takes over 10 ms. Methods over all pairs stop at 10,000 rows.
`GPUKM_BACKEND` names a backend other than the automatic one. test_tables.py has the commands.
"""

import subprocess
import sys
import time
from functools import cache, partial
from types import SimpleNamespace

import dask.array as da
import fastcluster
import numpy as np
import pandas as pd
import polars as pl
import pytest
from minisom import MiniSom
from scipy.spatial.distance import pdist, squareform
from sklearn import cluster, metrics, mixture

import gpukm
from gpukm.benchmark.datasets import make_blobs, sample_rows

pytestmark = pytest.mark.filterwarnings("ignore")

SIZES = [100, 10_000, 1_000_000]
PEER = SimpleNamespace(**vars(cluster) | vars(mixture) | vars(metrics))
NOTICEABLE = 0.01  # seconds


@cache
def table(n, d=11):
    return make_blobs(n, d, 7, spread=2).astype(np.float64)


def heavy_tails(n):
    return np.random.default_rng(1).standard_cauchy((n, 6)).astype(np.float32), 20, None


def duplicates(n):
    return np.random.default_rng(1).poisson(0.7, (n, 5)).astype(np.float64), 12, None


def weights(n):
    return table(n), 9, np.random.default_rng(1).exponential(size=n)


SHAPES = {
    "wide": lambda n: (make_blobs(max(n // 50, 100), 3000, 5, spread=0.1), 5, None),
    "one-column": lambda n: (table(n, 1), 6, None),
    "two-clusters": lambda n: (make_blobs(n, 40, 2, spread=0.3), 2, None),
    "many-clusters": lambda n: (make_blobs(max(n // 5, 100), 5, 300), max(n // 400, 40), None),
    "embeddings": lambda n: (make_blobs(max(n // 20, 100), 384, 90, 0.2), 50, None),
    "duplicates": duplicates,
    "heavy-tails": heavy_tails,
    "weights": weights,
}


@pytest.fixture
def compare(race):
    """Race `job(library)`, which gives an array or a loss; `agree` says how they must compare."""

    def run(group, job, agree, peer=None):
        def check(ours, theirs):
            assert agree(ours, theirs["peer"])

        entry = race(
            f"Sweep: {group}", partial(job, gpukm), {"peer": peer or partial(job, PEER)}, check
        )
        entry.target = 1 if entry.measurement.seconds > NOTICEABLE else None

    return run


def nearly_equal(ours, theirs):
    return np.isclose(ours, theirs, rtol=1e-3, atol=1e-3).mean() > 0.99


def about_as_low(ours, theirs):
    """For losses from different random starts."""
    return ours <= theirs + 0.5 * abs(theirs)


def given_start(library, name, X, k):
    """An estimator that does the same work in either library."""
    start = np.unique(sample_rows(X, min(len(X), 20 * k)), axis=0)
    start = sample_rows(start, k)
    if name == "KMeans":
        return library.KMeans(k, init=start, n_init=1, max_iter=10, tol=0)
    precisions = np.ones((k, X.shape[1]), X.dtype) / X[:1000].var(axis=0)
    given = {"means_init": start, "precisions_init": precisions, "weights_init": np.full(k, 1 / k)}
    return library.GaussianMixture(
        k, covariance_type="diag", max_iter=3, tol=0, reg_covar=0.01, **given
    )


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize(
    "name", ["KMeans", "MiniBatchKMeans", "BisectingKMeans", "GaussianMixture"]
)
def test_default_fit(compare, name, n):
    X = table(n)

    def job(library):
        model = getattr(library, name)(7, random_state=0).fit(X)
        return -model.lower_bound_ if name == "GaussianMixture" else model.inertia_

    compare("default fits", job, about_as_low)


@pytest.mark.parametrize("n", SIZES)
def test_default_minibatch_mixture(compare, n):
    X = table(n)

    def job(library):
        make = gpukm.MiniBatchGaussianMixture if library is gpukm else PEER.GaussianMixture
        return -make(7, random_state=0).fit(X).score(X[:2000])

    compare("default fits", job, about_as_low)


@pytest.mark.parametrize("n", SIZES[:2])  # MiniSom needs minutes for a million
@pytest.mark.parametrize("method", ["fit", "quantization_error", "topographic_error"])
def test_map(compare, method, n):
    X = table(n)
    ours, peer = (
        gpukm.SelfOrganizingMap((4, 6), max_iter=5).fit(X),
        MiniSom(4, 6, 11, random_seed=0),
    )
    peer.get_weights()[:] = ours.cluster_centers_.reshape(4, 6, 11)

    def train_peer():
        peer.random_weights_init(X)
        peer.train_batch_offline(X, 5)
        return peer.quantization_error(X)

    if method == "fit":
        compare("maps", lambda _: ours.fit(X).quantization_error(X), about_as_low, train_peer)
    else:
        ask = {id(gpukm): getattr(ours, method), id(PEER): getattr(peer, method)}
        compare("maps", lambda library: ask[id(library)](X), nearly_equal)


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize("shape", ["weights", "embeddings"])
def test_partial_fit(compare, shape, n):
    X, k, _ = SHAPES[shape](n)

    def job(library):
        model = library.MiniBatchKMeans(k, init=X[:k], reassignment_ratio=0)
        for batch in np.array_split(X, min(1 + len(X) // 1000, 50)):
            model.partial_fit(batch)
        return model.cluster_centers_

    compare("streams", job, nearly_equal)


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize(
    ("name", "method"),
    [("KMeans", method) for method in ("predict", "transform", "score")]
    + [
        ("GaussianMixture", method)
        for method in ("predict", "predict_proba", "score_samples", "score", "bic", "aic")
    ],
)
def test_scoring(compare, name, method, n):
    X, train = table(n), table(2000)
    ours, peer = (given_start(library, name, train, 7).fit(train) for library in (gpukm, PEER))
    compare(
        "scoring",
        lambda library: getattr(ours if library is gpukm else peer, method)(X),
        nearly_equal,
    )


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize("method", ["sample", "bisecting-predict"])
def test_random_models(compare, method, n):
    X, name = table(n), "GaussianMixture" if method == "sample" else "BisectingKMeans"
    models = {
        id(lib): getattr(lib, name)(7, random_state=0).fit(table(2000)) for lib in (gpukm, PEER)
    }

    def job(library):
        model = models[id(library)]
        if method == "sample":
            return model.sample(n)[0][:: 1 + n // 1000].var(axis=0).sum()
        return ((X[:1000] - model.cluster_centers_[model.predict(X)[:1000]]) ** 2).sum()

    compare("scoring", job, about_as_low)


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", ["KMeans", "MiniBatchKMeans", "GaussianMixture"])
def test_shapes(compare, name, shape, n):
    X, k, sample_weight = SHAPES[shape](n)
    if name == "GaussianMixture" and (sample_weight is not None or len(X) * k > 1e8):
        pytest.skip("scikit-learn takes no weights, and would hold too many n x k arrays")
    models = {
        id(library): library.MiniBatchKMeans(k, random_state=0, max_iter=2)
        if name == "MiniBatchKMeans"
        else given_start(library, name, X, k)
        for library in (gpukm, PEER)
    }

    def job(library):
        model = models[id(library)]
        if name == "GaussianMixture":
            return -model.fit(X).lower_bound_
        return model.fit(X, sample_weight=sample_weight).inertia_

    # On Cauchy rows, the inertia of a sampling method is a lottery for both libraries.
    lottery = (name, shape) == ("MiniBatchKMeans", "heavy-tails")
    compare("shapes", job, (lambda ours, _: np.isfinite(ours)) if lottery else about_as_low)


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize("kind", ["fortran", "pandas", "polars", "npy", "parquet", "dask"])
@pytest.mark.parametrize("method", ["fit", "predict"])
def test_kinds_of_input(compare, tmp_path, method, kind, n):
    X = table(n)
    frame = pd.DataFrame(X).add_prefix("x")
    np.save(tmp_path / "X.npy", X)
    if kind == "parquet":
        frame.to_parquet(tmp_path / "X.parquet")
    given, read = {
        "fortran": lambda: (np.asfortranarray(X), None),
        "pandas": lambda: (frame, None),
        "polars": lambda: (pl.from_pandas(frame), None),
        "npy": lambda: (tmp_path / "X.npy", np.load),
        "parquet": lambda: (tmp_path / "X.parquet", pd.read_parquet),
        "dask": lambda: (da.from_array(X, chunks=(250_000, -1)), np.asarray),
    }[kind]()
    ours, peer = (given_start(library, "KMeans", X, 7).fit(X[:2000]) for library in (gpukm, PEER))

    def job(library):
        model, data = (ours, given) if library is gpukm else (peer, read(given) if read else given)
        return np.asarray(
            model.fit(data).cluster_centers_ if method == "fit" else model.predict(data)
        )

    compare("kinds of input", job, nearly_equal)


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize(
    "name", ["calinski_harabasz_score", "davies_bouldin_score", "silhouette_score"]
)
def test_scores(compare, name, n):
    X = table(min(n, 10_000) if name == "silhouette_score" else n)
    if len(X) < n:
        pytest.skip("all pairs")
    labels = np.digitize(X[:, 0], [-2, 0, 1, 3])
    compare("functions", lambda library: getattr(library, name)(X, labels), nearly_equal)


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_distances(compare, metric, n):
    X, Y = table(n), table(50)
    compare(
        "functions",
        lambda library: library.pairwise_distances(X, Y, metric=metric)[::97],
        nearly_equal,
    )


@pytest.mark.parametrize("n", SIZES)
def test_seeding(compare, n):
    X = table(n)

    def job(library):
        centers = library.kmeans_plusplus(X, 20, random_state=0)[0]
        return ((X[:100, None] - centers) ** 2).sum(axis=2).min(axis=1).sum()

    compare("functions", job, about_as_low)


@pytest.mark.parametrize("n", [100, 1000, 10_000])
@pytest.mark.parametrize("method", ["ward", "centroid", "single", "average", "complete"])
def test_linkage(compare, method, n):
    X = table(n)
    peer = fastcluster.linkage if method in ("average", "complete") else fastcluster.linkage_vector
    compare(
        "trees",
        lambda _: gpukm.linkage(X, method)[:, 2],
        nearly_equal,
        lambda: peer(X, method)[:, 2],
    )


@pytest.mark.parametrize("n", [100, 1000, 5000])
@pytest.mark.parametrize("job", ["single", "average", "silhouette_samples"])
def test_given_distances(compare, job, n):
    condensed = pdist(table(n))
    if job == "silhouette_samples":
        given = squareform(condensed), np.arange(n) % 6
        compare(
            "given distances",
            lambda lib: lib.silhouette_samples(*given, metric="precomputed"),
            nearly_equal,
        )
    else:
        link = {id(gpukm): gpukm.linkage, id(PEER): fastcluster.linkage}
        compare("given distances", lambda lib: link[id(lib)](condensed, job)[:, 2], nearly_equal)


@pytest.mark.parametrize("n", SIZES[:2])
def test_agglomerative(compare, n):
    X = table(n)
    compare("trees", lambda lib: lib.AgglomerativeClustering(7).fit_predict(X), nearly_equal)


@pytest.mark.parametrize("n", [100, 10_000, 30_000, 100_000, 1_000_000])
def test_auto_picks_what_finishes_first(report, n):
    def seconds(backend):
        data = f"numpy.random.default_rng(0).random(({n}, 5))"
        script = (
            f"import gpukm, numpy; gpukm.KMeans(6, random_state=0, backend='{backend}').fit({data})"
        )
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", script], check=True)
        return time.perf_counter() - start

    best = min(seconds(backend) for backend in ("cpu", "cpu", "numpy"))
    ratio = seconds("auto") / best
    report(
        "Sweep: a whole process with backend='auto' over the best (target 1.5)", f"{n}: {ratio:.2f}"
    )
