"""The tree primitives that run on the host, plainly. numba compiles the first two functions too."""

import heapq
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from gpukm.protocols.trees import Clusters, Distances, Extremes, Merges

_TILE = 128


def unite(left: Any, right: Any, parents: Any, sizes: Any) -> None:
    """Replace each merge's two points by its two nodes."""
    n_points = len(left) + 1
    for merge in range(n_points - 1):
        first, second = left[merge], right[merge]
        while parents[first] != first:
            parents[first] = parents[parents[first]]
            first = parents[first]
        while parents[second] != second:
            parents[second] = parents[parents[second]]
            second = parents[second]
        parents[first] = parents[second] = n_points + merge
        sizes[n_points + merge] = sizes[first] + sizes[second]
        left[merge], right[merge] = min(first, second), max(first, second)


def merge_closest(
    clusters: Any, nearest: Any, times: np.ndarray, merges: Merges, done: int, stop: int
) -> None:
    """Go on from `done` merges to `stop`.

    By slot, `nearest` holds the last search's answer, and `times` the number of merges before that
    search and before the cluster's last change. Of any two clusters, the one that searched last has
    seen the other. So the least cost is a lower bound on all pairs, and is the true least if
    neither side has changed.
    """
    searched_at, changed_at = times[0], times[1]
    queue = [
        (nearest.costs[slot], slot) for slot in range(len(changed_at)) if searched_at[slot] >= 0
    ]
    heapq.heapify(queue)
    while done < stop:
        cost, slot = queue[0]
        if searched_at[slot] < 0:
            heapq.heappop(queue)
            continue
        neighbor = nearest.slots[slot]
        if changed_at[neighbor] <= searched_at[slot]:
            merges.left[done], merges.right[done], merges.costs[done] = slot, neighbor, cost
            done += 1
            if done == len(merges.costs):
                return
            clusters.merge_one(slot, neighbor)
            changed_at[slot] = changed_at[neighbor] = done
            searched_at[neighbor] = -1
        nearest.slots[slot], nearest.costs[slot] = clusters.nearest_one(slot)
        searched_at[slot] = done
        heapq.heapreplace(queue, (nearest.costs[slot], slot))


def start_closest(clusters: Clusters, n: int) -> tuple[Any, np.ndarray, Merges]:
    """The arrays that `merge_closest` works on."""
    merges = Merges(np.empty(n - 1, np.int64), np.empty(n - 1, np.int64), np.empty(n - 1))
    return clusters.nearest(np.arange(n)), np.zeros((2, n), np.int64), merges


class PlainTrees:
    def closest_merges(self: Any, means: np.ndarray, sizes: np.ndarray) -> Merges:
        clusters = self.mean_clusters(means, sizes, ward=False)
        nearest, times, merges = start_closest(clusters, len(means))
        merge_closest(clusters, nearest, times, merges, 0, len(means) - 1)
        return merges

    def pair_clusters(
        self: Any, points: np.ndarray, sizes: np.ndarray, method: str, metric: str
    ) -> Clusters:
        chunk = self.load(points, points.dtype, check=False)
        return self.matrix_clusters(self.distances(chunk, None, metric), sizes, method)

    def name_merges(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        n_nodes = 2 * len(left) + 1
        lower, higher, sizes = left.tolist(), right.tolist(), [1] * n_nodes
        unite(lower, higher, list(range(n_nodes)), sizes)
        return np.array([lower, higher, sizes[len(left) + 1 :]], np.int64)

    def matrix_extremes(self, matrix: np.ndarray) -> Extremes:
        gaps = (np.abs(matrix[a, b] - matrix[b, a].T).max() for a, b in _upper_tiles(len(matrix)))
        return Extremes(float(matrix.min()), float(matrix.max()), float(max(gaps)))

    def full_matrix(self, distances: Distances) -> np.ndarray:
        n = len(distances.origins)
        matrix = np.zeros((n, n))
        for row, origin in enumerate(distances.origins.tolist()):
            np.maximum(
                distances.values[origin + row + 1 : origin + n], 0, out=matrix[row, row + 1 :]
            )
        for rows, columns in _upper_tiles(n):
            tile = matrix[rows, columns].copy()  # transposing is quicker from the cache
            matrix[columns, rows] = tile + tile.T if rows == columns else tile.T
        return matrix

    def walk_outward(self, distances: Distances) -> tuple[np.ndarray, np.ndarray]:
        values, origins, is_square = distances
        n = len(origins)
        outside, nearest = np.arange(1, n), np.full(n - 1, np.inf)
        reached, costs = np.zeros(n, np.int64), np.empty(n - 1)
        for step in range(n - 1):
            point = reached[step]
            places, before = (
                outside + origins[point],
                0 if is_square else outside.searchsorted(point),
            )
            places[:before] = origins[outside[:before]] + point
            at = np.minimum(nearest, values[places], out=nearest).argmin()
            reached[step + 1], costs[step] = outside[at], nearest[at]
            outside[at:-1], nearest[at:-1] = outside[at + 1 :], nearest[at + 1 :]
            outside, nearest = outside[:-1], nearest[:-1]
        return reached, costs


def _upper_tiles(n: int) -> Any:
    return combinations_with_replacement([slice(at, at + _TILE) for at in range(0, n, _TILE)], 2)
