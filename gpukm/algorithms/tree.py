"""Flat clusters from a linkage matrix."""

import heapq

import numpy as np


def count_below(tree: np.ndarray, height: float) -> int:
    """How many clusters there are just before the first merge at or above `height`."""
    return 1 + int(np.count_nonzero(np.maximum.accumulate(tree[:, 2]) >= height))


def check_count(n_clusters: int, n_leaves: int) -> None:
    if n_clusters > n_leaves:
        raise ValueError(
            f"Cannot extract more clusters than samples: {n_clusters} clusters were given for a "
            f"tree with {n_leaves} leaves."
        )


def cut(tree: np.ndarray, n_clusters: int) -> np.ndarray:
    """Labels after undoing the last `n_clusters - 1` merges, whatever their heights."""
    n_leaves = len(tree) + 1
    check_count(n_clusters, n_leaves)
    children = tree[:, :2].astype(np.intp)
    n_merges = n_leaves - n_clusters
    # Clusters are numbered by their place in this heap, which is how scikit-learn numbers them.
    tops = [2 - 2 * n_leaves]
    for lower, higher in (-children[n_merges:][::-1]).tolist():
        heapq.heappush(tops, lower)
        heapq.heapreplace(tops, higher)
    ancestors = np.arange(n_leaves + n_merges)
    ancestors[children[:n_merges]] = np.arange(n_leaves, n_leaves + n_merges)[:, None]
    while not np.array_equal(further := ancestors[ancestors], ancestors):
        ancestors = further
    numbers = np.empty(len(ancestors), np.intp)
    numbers[np.negative(tops)] = np.arange(n_clusters)
    return numbers[ancestors[:n_leaves]]
