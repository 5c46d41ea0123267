"""Pairwise distances and their sums."""

import numpy as np
from scipy.spatial.distance import cdist

from gpukm.backends.halves import HalvesByNearest
from gpukm.backends.host import row_blocks
from gpukm.protocols import Chunk


def _between(rows: np.ndarray, points: np.ndarray, metric: str) -> np.ndarray:
    if metric == "cosine":
        return cdist(rows, points, "sqeuclidean") / 2
    return cdist(rows, points, "cityblock" if metric == "manhattan" else metric)


class ReferenceMetrics(HalvesByNearest):
    def distances(
        self, chunk: Chunk, points: np.ndarray | None, metric: str = "euclidean"
    ) -> np.ndarray:
        points = np.asarray(chunk.data if points is None else points, np.float64)
        result = np.empty((chunk.n_rows, len(points)), chunk.dtype)
        for block in row_blocks(chunk.n_rows, len(points) + chunk.n_columns):
            result[block] = _between(chunk.data[block], points, metric)
        return result

    def distance_sums(
        self, chunk: Chunk, sizes: np.ndarray, points: np.ndarray | None, metric: str = "euclidean"
    ) -> np.ndarray:
        points = np.asarray(chunk.data if points is None else points, np.float64)
        labels = np.repeat(np.arange(len(sizes)), sizes)
        sums = np.zeros((len(sizes), len(points)))
        for block in row_blocks(chunk.n_rows, len(points) + chunk.n_columns):
            clusters, starts = np.unique(labels[block], return_index=True)
            sums[clusters] += np.add.reduceat(_between(chunk.data[block], points, metric), starts)
        return sums
