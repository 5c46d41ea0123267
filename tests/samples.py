"""Data and oracles that many tests share."""

import numpy as np


def three_blobs(n=3000):
    """Unit blobs ten apart, and their labels."""
    labels = np.arange(n) % 3
    corners = 10 * np.array([[0, 0], [1, 0], [0, 1]])
    return np.random.default_rng(0).normal(size=(n, 2)) + corners[labels], labels


def clustered(n, d, k, dtype=np.float64, seed=0, spread=3.0):
    rng = np.random.default_rng(seed)
    centers = spread * rng.normal(size=(k, d))
    return (centers[rng.integers(k, size=n)] + rng.normal(size=(n, d))).astype(dtype)


def same_partition(left, right):
    pairs = set(zip(np.asarray(left).tolist(), np.asarray(right).tolist(), strict=True))
    return len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})


def squared_distances(X, points):
    """Direct float64 differences, added in column order."""
    X, points = np.asarray(X, np.float64), np.asarray(points, np.float64)
    total = np.zeros((len(X), len(points)))
    for column in range(X.shape[1]):
        total += (X[:, column, None] - points[:, column]) ** 2
    return total


def load_chunk(backend, X, weights=None, cache_bytes=0):
    chunk = backend.load(X, np.dtype(np.float64 if X.dtype == np.float64 else np.float32))
    chunk.cache_bytes = cache_bytes
    if weights is not None:
        chunk.weights = backend.upload(np.asarray(weights, np.float64))
    return chunk


def unit_precisions(kind, k, d):
    return {
        "full": np.tile(np.eye(d), (k, 1, 1)),
        "tied": np.eye(d),
        "diag": np.ones((k, d)),
        "spherical": np.ones(k),
    }[kind]
