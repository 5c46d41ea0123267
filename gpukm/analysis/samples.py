"""Samples that stand for all rows, and silhouettes within one."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpukm.algorithms.silhouette import from_sums, group_by_label
from gpukm.analysis.cases import Cases
from gpukm.protocols import Backend

_SILHOUETTE_ROWS = (2_000, 10_000)  # for the widest tables and the narrowest
_SILHOUETTE_WORK = 2e9
_MOST_SUMS = 1 << 22
_FEWEST_OF_A_CLUSTER = 20


class Labelled(NamedTuple):
    k: int
    labels: np.ndarray  # of the sample
    others: np.ndarray  # rows of the clusters that it slights: measured against, but not scored
    other_labels: np.ndarray


class Sample:
    """One set of rows, whose silhouettes are found under many partitions at once."""

    def __init__(self, cases: Cases, most_clusters: int, rng: np.random.Generator) -> None:
        affordable = math.sqrt(_SILHOUETTE_WORK / (cases.n_columns + 12))
        size = int(np.clip(min(affordable, _MOST_SUMS / most_clusters), *_SILHOUETTE_ROWS))
        self.rows, self.is_drawn = sample_rows(cases, size, rng)
        self.partitions: list[Labelled] = []
        self._cases, self._rng = cases, rng

    def add(self, labels: np.ndarray, k: int) -> None:
        others = with_every_cluster(self.rows, labels, k, self._rng)[len(self.rows) :]
        self.partitions.append(Labelled(k, labels[self.rows], others, labels[others]))

    def silhouettes(self, backend: Backend) -> list[np.ndarray]:
        """For each partition added; empty where they are undefined."""
        points, found = self._cases.encode(self.rows), []
        copies = 1 if self._cases.are_counts else np.bincount(self.rows)[self.rows]
        all_sums = _distance_sums(backend, points, self.partitions)
        for (k, labels, others, other_labels), sums in zip(self.partitions, all_sums, strict=True):
            sizes = np.bincount(labels, minlength=k)
            if len(others):
                order, more = group_by_label(other_labels, k)
                chunk = backend.load(self._cases.encode(others[order]), points.dtype)
                sums += backend.download(backend.distance_sums(chunk, more, points))
                sizes += more
            is_defined = 1 < np.count_nonzero(sizes) < sizes.sum()
            found.append(from_sums(sums, labels, sizes, copies) if is_defined else np.empty(0))
        return found


def _distance_sums(
    backend: Backend, points: np.ndarray, partitions: list[Labelled]
) -> Iterator[np.ndarray]:
    """Each partition's (k, points) sums of distances.

    Rows that are together in every partition form a cell. Distances are summed by cell, once, and
    a cluster's sums are those of its cells.
    """
    cells = np.zeros(len(points), np.intp)
    for part in partitions:
        _, members, cells = np.unique(cells * part.k + part.labels, True, True)
    if len(members) * len(points) > _MOST_SUMS and (half := len(partitions) // 2):
        yield from _distance_sums(backend, points, partitions[:half])
        yield from _distance_sums(backend, points, partitions[half:])
        return
    order, sizes = group_by_label(cells, len(members))
    chunk = backend.load(points[order], points.dtype)
    by_cell, restored = backend.download(backend.distance_sums(chunk, sizes, None)), order.argsort()
    for part in partitions:
        sums = np.zeros((part.k, len(points)))
        for cluster, cell_sums in zip(part.labels[members], by_cell, strict=True):
            sums[cluster] += cell_sums
        yield sums[:, restored]


def sample_rows(cases: Cases, size: int, rng: np.random.Generator) -> tuple[np.ndarray, bool]:
    """At most `size` rows that stand for all, and whether they had to be drawn."""
    weights = cases.weights
    if weights is None:
        if cases.n_rows <= size:
            return np.arange(cases.n_rows), False
        return np.sort(rng.choice(cases.n_rows, size, replace=False)), True
    repeats = weights.round()
    if repeats.sum() <= size and np.allclose(weights, repeats if cases.are_counts else 1):
        return np.repeat(np.arange(cases.n_rows), repeats.astype(np.intp)), False
    # One draw from each of `size` equal parts of the weight, so copies follow the weights closely.
    size, running = min(size, 10 * cases.n_rows), weights.cumsum()
    targets = (np.arange(size) + rng.random(size)) * (running[-1] / size)
    return running[:-1].searchsorted(targets, "right"), True


def with_every_cluster(
    sample: np.ndarray, labels: np.ndarray, k: int, rng: np.random.Generator
) -> np.ndarray:
    """`sample`, followed by some rows of each cluster that it holds too few of."""
    scarce = np.bincount(labels[sample], minlength=k) < _FEWEST_OF_A_CLUSTER
    if not scarce.any():
        return sample
    is_wanted = scarce[labels]
    is_wanted[sample] = False
    wanted = rng.permutation(np.flatnonzero(is_wanted))
    wanted = wanted[labels[wanted].argsort(kind="stable")]
    ranks = np.arange(len(wanted)) - labels[wanted].searchsorted(labels[wanted])
    return np.concatenate([sample, wanted[ranks < _FEWEST_OF_A_CLUSTER]])
