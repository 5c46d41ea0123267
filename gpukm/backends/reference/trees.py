"""Neighbour search and merges."""

from collections.abc import Callable

import numpy as np
from scipy.spatial.distance import cdist

from gpukm.backends.host import row_blocks
from gpukm.backends.plain_trees import PlainTrees
from gpukm.protocols.trees import Clusters, Groups, Neighbors


def _search(
    queries: np.ndarray, targets: np.ndarray, costs_of: Callable[[np.ndarray], np.ndarray]
) -> Neighbors:
    found = Neighbors(np.empty_like(queries), np.empty(len(queries)))
    for block in row_blocks(len(queries), len(targets)):
        asking = queries[block, None]
        costs = costs_of(queries[block])
        costs[asking == targets] = np.inf
        found.costs[block] = costs.min(axis=1)
        ties = np.where(costs == found.costs[block, None], asking ^ targets, np.iinfo(np.int64).max)
        found.slots[block] = targets[ties.argmin(axis=1)]
    return found


class MeanClusters(Clusters):
    def __init__(self, means: np.ndarray, sizes: np.ndarray, ward: bool) -> None:
        self.means, self.sizes, self.ward = means, sizes, ward

    def nearest(self, slots: np.ndarray) -> Neighbors:
        alive = np.flatnonzero(self.sizes)
        means, shares = self.means[alive], 0.5 / self.sizes[alive]

        def costs_of(queries: np.ndarray) -> np.ndarray:
            squares = cdist(self.means[queries], means, "sqeuclidean")
            return squares / (0.5 / self.sizes[queries, None] + shares) if self.ward else squares

        return _search(slots, alive, costs_of)

    def merge(self, kept: np.ndarray, absorbed: np.ndarray) -> None:
        self.sizes[kept] += self.sizes[absorbed]
        pull = self.sizes[absorbed] / self.sizes[kept]
        self.means[kept] += (self.means[absorbed] - self.means[kept]) * pull[:, None]
        self.sizes[absorbed] = 0


class MatrixClusters(Clusters):
    def __init__(self, distances: np.ndarray, sizes: np.ndarray, method: str) -> None:
        self.costs, self.sizes, self.method = distances, sizes, method

    def nearest(self, slots: np.ndarray) -> Neighbors:
        alive = np.flatnonzero(self.sizes)
        return _search(slots, alive, lambda queries: self.costs[queries].take(alive, axis=1))

    def merge(self, kept: np.ndarray, absorbed: np.ndarray) -> None:
        for costs in (self.costs, self.costs.T):
            for block in row_blocks(len(kept), len(costs)):
                left, right = kept[block], absorbed[block]
                if self.method == "average":
                    first, second = self.sizes[left, None], self.sizes[right, None]
                    costs[left] = (first * costs[left] + second * costs[right]) / (first + second)
                else:
                    costs[left] = np.maximum(costs[left], costs[right])
        self.sizes[kept] += self.sizes[absorbed]
        self.sizes[absorbed] = 0


class PointGroups:
    def __init__(self, points: np.ndarray, manhattan: bool) -> None:
        self.points, self.metric = points, "cityblock" if manhattan else "sqeuclidean"

    def regroup(self, labels: np.ndarray) -> None:
        self.labels = labels.copy()

    def nearest_outside(self, slots: np.ndarray, limits: np.ndarray) -> Neighbors:
        def costs_of(queries: np.ndarray) -> np.ndarray:
            costs = cdist(self.points[queries], self.points, self.metric)
            costs[self.labels[queries, None] == self.labels] = np.inf
            return costs

        return _search(slots, np.arange(len(self.points)), costs_of)


class ReferenceTrees(PlainTrees):
    def mean_clusters(self, means: np.ndarray, sizes: np.ndarray, *, ward: bool) -> Clusters:
        return MeanClusters(means, sizes, ward)

    def matrix_clusters(self, distances: np.ndarray, sizes: np.ndarray, method: str) -> Clusters:
        return MatrixClusters(distances, sizes, method)

    def point_groups(self, points: np.ndarray, *, manhattan: bool) -> Groups:
        return PointGroups(points, manhattan)
