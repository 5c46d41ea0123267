"""Divisive clustering: split one cluster in two by k-means, until there are k."""

import heapq
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from gpukm.algorithms import halving
from gpukm.algorithms.criteria import measure_spread
from gpukm.algorithms.sampling import rows_in_budget
from gpukm.protocols import Array, Backend, Chunk, Rows
from gpukm.protocols.metrics import COST, COUNT, WEIGHT


class Division(NamedTuple):
    """A tree over k leaves, whose last merge is the first split."""

    linkage_matrix: np.ndarray  # (k - 1, 4); a height is the inertia before that split
    split_centers: np.ndarray  # (k - 1, 2, d), of each merge's two sides
    centers: np.ndarray  # (k, d)
    weights: np.ndarray  # (k,)
    cost: float
    labels: Any


@dataclass(eq=False)
class _Cluster:
    center: np.ndarray
    weight: float
    count: int  # of rows with weight
    cost: float
    path: halving.Path = ()
    members: np.ndarray | None = None  # known where the rows are resident
    halves: list["_Cluster"] = field(default_factory=list)


def bisect(rows: Rows, k: int, two_means: halving.TwoMeans, *, by_weight: bool = False) -> Division:
    """Always split the cluster of most inertia or, `by_weight`, the heaviest that can be split."""
    root = _Cluster(np.empty(0), rows.total_weight, rows.n_weighted, 0.0)
    if (whole := rows.resident()) is not None:
        root.members = halving.weighted_members(rows.backend, whole)
    waiting, uniform = [(0.0, 0, root)], []
    split: list[_Cluster] = []
    while waiting and len(split) < k - 1:
        cluster = heapq.heappop(waiting)[2]
        if cluster.count < 2 or not _split(rows, whole, cluster, two_means):
            uniform.append(cluster)
            continue
        split.append(cluster)
        for side, half in enumerate(cluster.halves):
            score = half.weight if by_weight else half.cost
            heapq.heappush(waiting, (-score, 2 * len(split) + side, half))
    if not split:
        spread = measure_spread(rows)
        root.center = spread.means[0].astype(rows.dtype).astype(np.float64)
        root.cost = spread.within + root.weight * ((root.center - spread.means) ** 2).sum()
    while len(split) < k - 1:  # too few distinct rows: ties leave each second half empty
        cluster = uniform.pop(0)
        first = replace(cluster, path=((np.array([cluster.center] * 2), 0),), halves=[])
        cluster.halves = [first, _Cluster(cluster.center, 0.0, 0, 0.0, members=np.arange(0))]
        split.append(cluster)
        uniform += cluster.halves

    leaves, merges = _leaves(root), split[::-1]
    matrix = _linkage_matrix(leaves, merges)
    pairs = np.reshape([c.halves[0].path[-1][0] for c in merges], (k - 1, 2, rows.n_columns))
    if whole is not None and rows.n_weighted == rows.n_rows:
        known = np.empty(rows.n_rows, np.int32)
        for label, leaf in enumerate(leaves):
            known[leaf.members] = label
        labels, _ = rows.map_reduce(lambda _, part: (known[part.start :][: part.n_rows], None))
    else:
        labels, _ = rows.map_reduce(lambda *given: (descend(matrix, pairs, *given), None))
    centers, weights, costs = zip(*((c.center, c.weight, c.cost) for c in leaves), strict=True)
    return Division(matrix, pairs, np.array(centers), np.array(weights), float(sum(costs)), labels)


def descend(matrix: np.ndarray, split_centers: np.ndarray, backend: Backend, chunk: Chunk) -> Array:
    """The leaf that each row reaches by taking the nearer side of every split."""
    k = len(matrix) + 1
    labels = np.empty(chunk.n_rows, np.int32)
    pending = [(2 * k - 2, np.arange(chunk.n_rows))]
    while pending:
        node, members = pending.pop()
        if node < k:
            labels[members] = node
        elif len(members):
            halves = halving.divide(backend, chunk, members, split_centers[node - k])
            pending += zip(map(int, matrix[node - k, :2]), halves, strict=True)
    return backend.upload(labels)


def _split(rows: Rows, whole: Chunk | None, cluster: _Cluster, two_means: halving.TwoMeans) -> bool:
    """Give the cluster its halves, unless all its rows are equal."""
    part: halving.Part
    if whole is not None and cluster.members is not None:
        part = halving.ResidentPart(rows.backend, whole, cluster.members)
    else:
        part = halving.StreamedPart(rows, cluster.path, cluster.count)
        if cluster.count <= rows_in_budget(rows):
            gathered = part.sample(cluster.count, two_means.rng)
            part = halving.ResidentPart(rows.backend, gathered, np.arange(cluster.count))
    if (split := two_means.split(rows, part, cluster.count)) is None:
        return False
    members: Any = None, None
    if cluster.members is not None:
        members = halving.by_side(cluster.members, rows.backend.download(split.sides))
    for side, (mean, sums) in enumerate(
        zip(halving.means_of(split, rows.dtype), split.table, strict=True)
    ):
        step = mean - split.centers[side]
        cost = max(sums[COST] + (step * (sums[WEIGHT] * step - 2 * sums[:COST])).sum(), 0)
        path = (*cluster.path, (split.centers, side))
        half = _Cluster(mean, sums[WEIGHT], int(sums[COUNT]), cost, path, members[side])
        cluster.halves.append(half)
    cluster.members = None
    return True


def _leaves(root: _Cluster) -> list[_Cluster]:
    leaves, pending = [], [root]
    while pending:
        cluster = pending.pop()
        pending += cluster.halves[::-1]
        if not cluster.halves:
            leaves.append(cluster)
    return leaves


def _linkage_matrix(leaves: list[_Cluster], merges: list[_Cluster]) -> np.ndarray:
    numbers = {cluster: number for number, cluster in enumerate(leaves + merges)}
    sizes, inertia = [1] * len(leaves), sum(leaf.cost for leaf in leaves)
    matrix = np.empty((len(merges), 4))
    for row, cluster in zip(matrix, merges, strict=True):
        left, right = cluster.halves
        sizes.append(sizes[numbers[left]] + sizes[numbers[right]])
        if right.weight:
            share = left.weight / (left.weight + right.weight)
            inertia += share * right.weight * ((left.center - right.center) ** 2).sum()
        row[:] = numbers[left], numbers[right], inertia, sizes[-1]
    return matrix
