"""Exact silhouettes, from the summed distances of rows to clusters."""

from collections.abc import Callable
from functools import partial

import numpy as np

from gpukm.algorithms.sampling import check_scale, take_cluster_members
from gpukm.protocols import Array, Backend, Chunk, Rows

_SUMS_BYTES = 64 << 20
_SUMS_BYTES_PER_ROW = 256
_MATRIX_BLOCK = 1 << 18


def group_by_label(labels: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The order that groups rows by cluster, and the clusters' sizes."""
    narrow = labels.astype(np.min_scalar_type(k))  # NumPy has a radix sort for up to 16 bits
    return narrow.argsort(kind="stable"), np.bincount(labels, minlength=k)


def silhouettes(
    rows: Rows, labels: np.ndarray, k: int, metric: str, sample: np.ndarray | None = None
) -> np.ndarray:
    """The float64 silhouette of each row, or of each in `sample`, measured against all rows.

    `labels` are in 0 to k - 1, on the host, and at least two clusters have rows.
    """
    if metric in ("euclidean", "sqeuclidean"):
        check_scale(take_cluster_members(rows, labels, k))
    backend = rows.backend
    budget = min(rows.memory_limit // 4, max(_SUMS_BYTES, _SUMS_BYTES_PER_ROW * rows.n_rows))
    sums_to: Callable[[np.ndarray], Array]
    if (whole := rows.resident()) is None:
        sizes = np.bincount(labels, minlength=k)

        def sums_to(points: np.ndarray) -> Array:
            return rows.reduce(partial(_chunk_sums, labels, k, points, metric))
    else:
        order, sizes = group_by_label(labels, k)
        sums_to = partial(backend.distance_sums, backend.take(whole, order), sizes, metric=metric)
        if sample is None and 8 * k * rows.n_rows <= budget:  # each pair is then measured once
            values = np.empty(rows.n_rows)
            values[order] = from_sums(backend.download(sums_to(None)), labels[order], sizes)
            return values

    chosen = np.arange(rows.n_rows) if sample is None else sample
    step = max(1, budget // (16 * (k + rows.n_columns)))
    parts = []
    for start in range(0, len(chosen), step):
        part = chosen[start : start + step]
        sums = backend.download(sums_to(backend.download_rows(rows.take(part))))
        parts.append(from_sums(sums, labels[part], sizes))
    return np.concatenate(parts)


def matrix_silhouettes(
    matrix: np.ndarray, labels: np.ndarray, k: int, sample: np.ndarray | None = None
) -> np.ndarray:
    """The same from a square matrix of distances. Reading it is all the work, so the host does."""
    order, sizes = group_by_label(labels, k)
    starts = np.cumsum(sizes) - sizes
    step = max(1, _MATRIX_BLOCK // len(matrix))
    parts = []
    for start in range(0, len(matrix if sample is None else sample), step):
        part = slice(start, start + step) if sample is None else sample[start : start + step]
        grouped = matrix[part].take(order, axis=1, mode="wrap")  # which skips a check of each index
        sums = np.add.reduceat(grouped, starts, axis=1, dtype=np.float64)
        parts.append(from_sums(sums.T, labels[part], sizes))
    return np.concatenate(parts)


def _chunk_sums(
    labels: np.ndarray, k: int, points: np.ndarray, metric: str, backend: Backend, chunk: Chunk
) -> Array:
    order, sizes = group_by_label(labels[chunk.start : chunk.start + chunk.n_rows], k)
    return backend.distance_sums(backend.take(chunk, order), sizes, points, metric)


def from_sums(
    sums: np.ndarray, labels: np.ndarray, sizes: np.ndarray, copies: np.ndarray | int = 1
) -> np.ndarray:
    """Silhouettes from (k, m) sums, which are overwritten. A row's `copies` are not its company."""
    own, companions = (labels, np.arange(len(labels))), sizes[labels] - copies
    inside = sums[own] / np.maximum(companions, 1)
    sums[own] = sums[sizes == 0] = np.inf
    sums /= np.maximum(sizes, 1)[:, None]
    outside = sums.min(axis=0)
    larger = np.maximum(inside, outside)
    defined = (companions > 0) & (larger > 0)
    return np.divide(outside - inside, larger, out=np.zeros(len(labels)), where=defined)
