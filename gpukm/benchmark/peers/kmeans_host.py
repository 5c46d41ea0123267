"""k-means peers on the CPU. Fits return their centers, and predictions return labels."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module

import numpy as np
from sklearn import cluster

from gpukm.benchmark.records import Call, Contender

_MAX_ELKAN_BOUND_COUNT = 1e8  # Elkan's algorithm stores n x k bounds.


def list_lloyd_peers(X: np.ndarray, start: np.ndarray, iterations: int) -> list[Contender]:
    """Return peers that run `iterations` iterations from `start`, with row sampling disabled."""
    k, d = start.shape

    def prepare_estimator(module: str, algorithm: str = "lloyd") -> Call:
        model = import_module(module).KMeans(
            k, init=start, n_init=1, tol=0, max_iter=iterations, algorithm=algorithm
        )
        return lambda: model.fit(X).cluster_centers_

    def prepare_faiss() -> Call:
        faiss = import_module("faiss")
        rows = X.astype(np.float32, copy=False)

        def fit() -> np.ndarray:
            model = faiss.Kmeans(d, k, niter=iterations, max_points_per_centroid=len(X))
            model.train(rows, init_centroids=start.astype(np.float32))
            model.assign(rows)
            return model.centroids

        return fit

    def prepare_superkmeans() -> Call:  # It accepts no start, and draws random rows itself.
        make_model = partial(
            import_module("superkmeans").SuperKMeans,
            iters=iterations,
            early_termination=False,
            sampling_fraction=1.0,
            max_points_per_cluster=len(X),
            hierarchical=False,
        )
        rows = X.astype(np.float32, copy=False)
        return lambda: make_model(k, d).train(rows)

    peers = [Contender("scikit-learn", partial(prepare_estimator, "sklearn.cluster"))]
    if len(X) * k <= _MAX_ELKAN_BOUND_COUNT:
        prepare_elkan = partial(prepare_estimator, "sklearn.cluster", "elkan")
        peers.append(Contender("scikit-learn (Elkan)", prepare_elkan))
    return [
        *peers,
        Contender("intelex", partial(prepare_estimator, "sklearnex.cluster"), ["sklearnex"]),
        Contender("faiss", prepare_faiss, ["faiss"]),
        Contender("superkmeans", prepare_superkmeans, ["superkmeans"]),
    ]


def list_default_fit_peers(
    X: np.ndarray, k: int, estimator_name: str, seeds: Sequence[int]
) -> list[Contender]:
    """Return scikit-learn's `estimator_name`, whose answer is a list of centers for each seed."""
    estimator = getattr(cluster, estimator_name)

    def fit() -> list[np.ndarray]:
        return [estimator(k, random_state=seed).fit(X).cluster_centers_ for seed in seeds]

    return [Contender("scikit-learn", lambda: fit)]


def list_predict_peers(X: np.ndarray, centers: np.ndarray) -> list[Contender]:
    """Return peers that label each row of X with its nearest row of `centers`."""

    def prepare_scikit_learn() -> Call:
        model = cluster.KMeans(len(centers), init=centers, n_init=1, max_iter=1).fit(centers)
        model.cluster_centers_ = centers
        return partial(model.predict, X)

    def prepare_faiss() -> Call:
        index = import_module("faiss").IndexFlatL2(X.shape[1])
        index.add(centers.astype(np.float32))
        rows = X.astype(np.float32, copy=False)
        return lambda: index.search(rows, 1)[1][:, 0]

    return [
        Contender("scikit-learn", prepare_scikit_learn),
        Contender("faiss", prepare_faiss, ["faiss"]),
    ]
