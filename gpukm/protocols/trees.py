"""Primitives behind hierarchical clustering.

A backend holds the clusters, each in the slot of one of its points. Arguments and answers are host
arrays (slots int64, the rest float64): they are linear in n, and a search is not.

The cost between two means is their squared distance, from direct float64 differences, divided by
the sum of their shares. A share is 1/2, or 1/(2 size) under Ward linkage, so that the root of a
cost is a height. Of equal costs, the slot with the least `slot ^ query` wins: both ends of a tie
then agree, and equidistant clusters pair off instead of all choosing one.
"""

from typing import NamedTuple, Protocol

import numpy as np

from gpukm.protocols.memory import Array


class Neighbors(NamedTuple):
    slots: np.ndarray
    costs: np.ndarray


class Merges(NamedTuple):
    """Each merge by one point on either side."""

    left: np.ndarray
    right: np.ndarray
    costs: np.ndarray


class Distances(NamedTuple):
    """A user's matrix, on the host. The entry (i, j > i) is `values[origins[i] + j]`."""

    values: np.ndarray  # flat and read-only, float32 or float64
    origins: np.ndarray
    is_square: bool  # then so is the entry (i, j < i)


class Extremes(NamedTuple):
    least: float
    greatest: float
    asymmetry: float  # the largest gap between an entry and its mirror image


class Clusters(Protocol):
    def nearest(self, slots: np.ndarray) -> Neighbors:
        """The nearest other cluster to each of these distinct ones. At least two must be left."""

    def merge(self, kept: np.ndarray, absorbed: np.ndarray) -> None:
        """Merge disjoint pairs. The absorbed slots are never used again."""

    def nearest_one(self, slot: int) -> tuple[int, float]:
        found = self.nearest(np.array([slot], np.int64))
        return int(found.slots[0]), float(found.costs[0])

    def merge_one(self, kept: int, absorbed: int) -> None:
        self.merge(np.array([kept], np.int64), np.array([absorbed], np.int64))


class Groups(Protocol):
    def regroup(self, labels: np.ndarray) -> None:
        """Give each point its group, from 0 up. There must be at least two."""

    def nearest_outside(self, slots: np.ndarray, limits: np.ndarray) -> Neighbors:
        """The nearest point in another group.

        Where its cost is not below the limit, the answer may be slot -1 and the limit instead.
        """


class TreePrimitives(Protocol):
    """Points are (n, d) float64 of magnitude at most 1. Backends may overwrite what they get."""

    def mean_clusters(self, means: np.ndarray, sizes: np.ndarray, *, ward: bool) -> Clusters:
        """Clusters that are known by their means, in memory linear in n."""

    def closest_merges(self, means: np.ndarray, sizes: np.ndarray) -> Merges:
        """All merges of the closest two means, one at a time, as centroid linkage requires."""

    def matrix_clusters(self, distances: Array, sizes: np.ndarray, method: str) -> Clusters:
        """Clusters whose costs are kept in an (n, n) float64 matrix.

        A union's cost is the greater of its parts' ("complete") or their mean by size ("average").
        The diagonal is ignored.
        """

    def pair_clusters(
        self, points: np.ndarray, sizes: np.ndarray, method: str, metric: str
    ) -> Clusters:
        """As `matrix_clusters` on the points' distances, which it may or may not store.

        The metric is not "cosine".
        """

    def point_groups(self, points: np.ndarray, *, manhattan: bool) -> Groups:
        """Points whose costs are squared Euclidean distances, or plain Manhattan ones."""

    def name_merges(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """For merges in order, each given by a point on either side: the (3, n - 1) int64 lower
        node, higher node and size. Merge i makes node n + i.
        """

    def matrix_extremes(self, matrix: np.ndarray) -> Extremes:
        """Of a finite, square, C-ordered matrix on the host."""

    def full_matrix(self, distances: Distances) -> np.ndarray:
        """The upper triangle, at least 0, and its mirror image, in float64 on the host."""

    def walk_outward(self, distances: Distances) -> tuple[np.ndarray, np.ndarray]:
        """Prim's walk from point 0: the n points as they are reached, and the n - 1 edges' lengths.

        Of equally near points, the lowest is next.
        """
