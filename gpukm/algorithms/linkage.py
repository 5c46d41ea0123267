"""The exact agglomerative tree of points or of distances, as SciPy's linkage matrix."""

import numpy as np

from gpukm.algorithms.distances import checked_distances
from gpukm.algorithms.merging import (
    join,
    merge_outward,
    merge_reciprocal,
    merge_spanning,
)
from gpukm.protocols import Backend
from gpukm.protocols.trees import Merges

MEAN_METHODS = ("ward", "centroid")
STORED_METHODS = ("average", "complete")
METHODS = (*MEAN_METHODS, "single", *STORED_METHODS)

_ROWS_IN_CACHE = 1 << 13
_ROW_BITS = 39
_NARROW = 8  # NumPy reduces fewer columns than this more quickly from a transposed copy


def link_distances(backend: Backend, distances: np.ndarray, method: str) -> np.ndarray:
    """The tree of a square or condensed C-ordered matrix of floats, which is checked here."""
    given = checked_distances(backend, distances)
    if method == "single":
        return _linkage_matrix(backend, merge_outward(backend, given))
    n, matrix = len(given.origins), backend.upload(backend.full_matrix(given))
    clusters = backend.matrix_clusters(matrix, np.ones(n), method)
    return _linkage_matrix(backend, merge_reciprocal(clusters, n))


def link_points(backend: Backend, X: np.ndarray, method: str, metric: str) -> np.ndarray:
    """The tree of finite rows, under a metric of the backends. Cosine takes no row of zeros."""
    points = np.array(X, np.float64, order="C")
    if metric == "cosine":
        points /= np.maximum(points.max(axis=1), -points.min(axis=1))[:, None]
        points /= np.sqrt(np.einsum("ij,ij->i", points, points))[:, None]
    exponent = _standardize(points)
    originals = _first_copies(points)
    is_first = originals == np.arange(len(points))
    distinct, copies = np.flatnonzero(is_first), np.flatnonzero(~is_first)
    parts = [Merges(originals[copies], copies, np.zeros(len(copies)))]
    if len(distinct) > 1:
        distinct = _in_spatial_order(points, distinct)
        points, sizes = points.take(distinct, axis=0), np.bincount(originals)[distinct] * 1.0
        left, right, costs = _merge_points(backend, points, sizes, method, metric)
        if metric in ("sqeuclidean", "cosine"):  # between unit rows, one is twice the other
            heights = np.ldexp(costs, 2 * exponent - (metric == "cosine"))
        else:
            squared = metric == "euclidean" and method not in STORED_METHODS
            heights = np.ldexp(np.sqrt(costs) if squared else costs, exponent)
        parts.append(Merges(distinct[left], distinct[right], heights))
    return _linkage_matrix(backend, join(parts))


def _merge_points(
    backend: Backend, points: np.ndarray, sizes: np.ndarray, method: str, metric: str
) -> Merges:
    n = len(points)
    if method == "single":
        return merge_spanning(backend.point_groups(points, manhattan=metric == "manhattan"), n)
    if method == "centroid":
        return backend.closest_merges(points, sizes)
    if method == "ward":
        return merge_reciprocal(backend.mean_clusters(points, sizes, ward=True), n)
    metric = "sqeuclidean" if metric == "cosine" else metric
    return merge_reciprocal(backend.pair_clusters(points, sizes, method, metric), n)


def _standardize(points: np.ndarray) -> int:
    """Shift and scale into [-1, 1] without rounding. Returns the power of two that undoes it."""
    columns = points.T.copy() if points.shape[1] < _NARROW else points.T
    low, high = columns.min(axis=1), columns.max(axis=1)
    # Subtraction is exact between numbers within a factor of two of each other.
    shift = np.where((high <= 2 * low) | (low >= 2 * high), low, 0)
    points -= shift
    exponent = int(np.frexp(max((high - shift).max(), (shift - low).max()))[1])
    np.ldexp(points, -exponent, out=points)
    points += 0.0  # turns -0 into 0, so that equal rows have equal bits
    return exponent


def _first_copies(points: np.ndarray) -> np.ndarray:
    """For each row, the first row equal to it; or itself, if hashes collide, which does no harm."""
    words = points.view(np.uint32)
    factors = np.random.default_rng(0).integers(2**64, size=words.shape[1], dtype=np.uint64)
    hashes = np.einsum("ij,j->i", words, factors)
    rows = np.arange(len(points))
    if np.diff(np.sort(hashes)).all():
        return rows
    _, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    copies = np.flatnonzero(first[inverse] != rows)
    originals = first[inverse[copies]]
    equal = (points[copies] == points[originals]).all(axis=1)
    rows[copies[equal]] = originals[equal]
    return rows


def _in_spatial_order(points: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The rows along a Z-curve through three wide columns, so that neighbours share the cache."""
    if len(rows) < _ROWS_IN_CACHE:
        return rows
    low, high = np.quantile(points[rows[:: len(rows) // 256]], [0.01, 0.99], axis=0)
    cells = np.arange(256)
    spaced = sum((cells >> bit & 1) << 3 * bit for bit in range(8))
    keys = rows.copy()
    for place, column in enumerate(np.argsort(low - high, kind="stable")[:3]):
        fraction = np.interp(points[rows, column], [low[column], high[column]], [0, 255])
        keys |= np.take(spaced, fraction.astype(np.uint8)) << _ROW_BITS + place
    return np.sort(keys) & (1 << _ROW_BITS) - 1


def _linkage_matrix(backend: Backend, merges: Merges) -> np.ndarray:
    lower, higher, sizes = backend.name_merges(merges.left, merges.right)
    return np.column_stack([lower, higher, merges.costs, sizes])
