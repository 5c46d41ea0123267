"""The oracle for trees: replay the merges, and check each against the linkage's definition."""

import numpy as np
from scipy.cluster.hierarchy import is_valid_linkage
from scipy.spatial.distance import cdist


def assert_greedy(tree, X, method, metric="euclidean"):
    """Every merge joins a closest pair of the clusters at that time, at its stated height."""
    X = np.asarray(X, np.float64)
    n = len(X)
    assert tree.shape == (n - 1, 4)
    assert is_valid_linkage(tree)
    base = X if metric == "precomputed" else cdist(X, X, metric.replace("manhattan", "cityblock"))
    rounding = 1e-14 * base.max()
    between = np.full((2 * n - 1, 2 * n - 1), np.inf)
    between[:n, :n] = np.where(np.eye(n, dtype=bool), np.inf, base)
    owner = np.arange(n)
    for node, (left, right, height, size) in enumerate(tree, n):
        left, right = int(left), int(right)
        assert left < right
        assert abs(between[left, right] - height) <= 1e-10 * height + rounding
        assert height <= between.min() * (1 + 1e-10) + rounding
        inside = (owner == left) | (owner == right)
        assert size == inside.sum()
        owner[inside] = node
        between[[left, right]] = between[:, [left, right]] = np.inf
        order = np.flatnonzero(~inside)[np.argsort(owner[~inside])]
        others, starts, sizes = np.unique(owner[order], return_index=True, return_counts=True)
        if not len(others):
            return
        block = base[inside][:, order]
        if method == "single":
            row = np.minimum.reduceat(block.min(axis=0), starts)
        elif method == "complete":
            row = np.maximum.reduceat(block.max(axis=0), starts)
        elif method == "average":
            row = np.add.reduceat(block.mean(axis=0), starts) / sizes
        else:
            moved = X - X[inside][0]
            means = np.add.reduceat(moved[order], starts) / sizes[:, None]
            row = np.linalg.norm(means - moved[inside].mean(axis=0), axis=1)
            if method == "ward":
                row *= np.sqrt(2 * size * sizes / (size + sizes))
        between[node, others] = between[others, node] = row
