"""Neighbour search and merges."""

import numpy as np

from gpukm.backends.cpu.jit import kernel
from gpukm.backends.cpu.trees import given
from gpukm.backends.cpu.trees.layout import BETWEEN_MEANS
from gpukm.backends.cpu.trees.matrix import MatrixClusters
from gpukm.backends.cpu.trees.pairs import PairClusters
from gpukm.backends.cpu.trees.points import MeanClusters, PointGroups
from gpukm.backends.plain_trees import PlainTrees, unite
from gpukm.protocols.trees import Clusters, Distances, Extremes, Groups, Merges

_unite = kernel(unite)


class CpuTrees:
    def mean_clusters(self, means: np.ndarray, sizes: np.ndarray, *, ward: bool) -> Clusters:
        return MeanClusters(means, sizes, ward, False, BETWEEN_MEANS)

    def closest_merges(self, means: np.ndarray, sizes: np.ndarray) -> Merges:
        return MeanClusters(means, sizes, False, False, BETWEEN_MEANS).merge_all_closest()

    def matrix_clusters(self, distances: np.ndarray, sizes: np.ndarray, method: str) -> Clusters:
        return MatrixClusters(distances, sizes, method)

    def pair_clusters(
        self, points: np.ndarray, sizes: np.ndarray, method: str, metric: str
    ) -> Clusters:
        return PairClusters(points, sizes, method, metric)

    def point_groups(self, points: np.ndarray, *, manhattan: bool) -> Groups:
        return PointGroups(points, np.ones(len(points)), False, manhattan, BETWEEN_MEANS)

    def name_merges(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        sizes = np.ones(2 * len(left) + 1, np.int64)
        nodes = np.array([left, right, left])
        _unite(nodes[0], nodes[1], np.arange(len(sizes)), sizes)
        nodes[2] = sizes[len(left) + 1 :]
        return nodes

    def matrix_extremes(self, matrix: np.ndarray) -> Extremes:
        if len(matrix) < given.SMALLEST_SIDE:
            return PlainTrees().matrix_extremes(matrix)
        return given.matrix_extremes(matrix)

    def full_matrix(self, distances: Distances) -> np.ndarray:
        return given.full_matrix(distances)

    def walk_outward(self, distances: Distances) -> tuple[np.ndarray, np.ndarray]:
        return given.walk_outward(distances)
