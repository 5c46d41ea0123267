"""Criteria for choosing k, as plain functions of the clusters' moments."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from gpukm.algorithms.sampling import check_scale, take_cluster_members
from gpukm.algorithms.silhouette import group_by_label
from gpukm.protocols import Array, Backend, Chunk, Rows
from gpukm.protocols.mixture import Moments

_WORST_CANCELLATION = 0.95
_CLUSTERS_AT_ONCE = 16  # one vector of centres
_PAIRS_AT_ONCE = 1 << 18


class Spread(NamedTuple):
    """Weighted float64 moments of k clusters, on the host."""

    weights: np.ndarray  # (k,)
    means: np.ndarray  # (k, d)
    scatter: np.ndarray  # (k, d) squares or (k, d, d) outer products, about the means

    @property
    def within(self) -> float:
        return float(_squares(self.scatter).sum())

    @property
    def between(self) -> float:
        gaps = self.means - self.means[self.weights.argmax()]
        gaps -= np.average(gaps, axis=0, weights=self.weights)
        return float(np.einsum("i,ij,ij", self.weights, gaps, gaps))


def measure_spread(
    rows: Rows, labels: np.ndarray | None = None, k: int = 1, *, full: bool = False
) -> Spread:
    """The moments for int32 `labels` on the host; None puts all rows in one cluster.

    They are taken about a row of each cluster, and again about the means if that row was far out.
    """
    means = take_cluster_members(rows, labels, k)
    for _ in range(2):
        step = partial(_chunk_moments, labels, means, full)
        weights, offsets, raw = map(rows.backend.download, rows.reduce(step))
        shifts = offsets / np.where(weights > 0, weights, 1)[:, None]
        excess = shifts[:, :, None] * offsets[:, None] if full else shifts * offsets
        means = means + shifts
        if (_squares(excess).sum(axis=1) <= _WORST_CANCELLATION * _squares(raw).sum(axis=1)).all():
            break
    if labels is not None:
        check_scale(means)
    return Spread(weights, means, raw - excess)


def axis_scales(rows: Rows, axes: str = "principal") -> np.ndarray:
    """The rows' standard deviations along their "principal" axes or their "columns"."""
    weights, _, scatter = measure_spread(rows, full=axes == "principal")
    variances = np.linalg.eigvalsh(scatter[0]) if axes == "principal" else scatter[0]
    return np.sqrt(np.maximum(variances, 0) / weights[0])


def r_squared(between: float, within: float) -> float:
    return between / (between + within) if between > 0 else 0.0


def pseudo_f(between: float, within: float, n: float, k: int) -> float:
    """Calinski and Harabasz's ratio: NaN unless 1 < k < n, and 1 where all rows are equal."""
    if not 1 < k < n:
        return math.nan
    if within <= 0:
        return math.inf if between > 0 else 1.0
    return between / within * (n - k) / (k - 1)


def expected_r_squared(scales: np.ndarray, n: float, k: int) -> tuple[float, int]:
    """Sarle's R² for k clusters of a uniform box with these edges, and the dimensions they span."""
    logs = np.log(np.sort(scales[scales > 0])[::-1])
    trials = np.arange(1, min(len(logs), k - 1) + 1)
    log_edges = (np.cumsum(logs[: len(trials)]) - math.log(k)) / trials
    spanned = int(trials[logs[: len(trials)] >= log_edges][-1])
    cubes = np.exp(logs - log_edges[spanned - 1])
    left = np.where(np.arange(len(cubes)) < spanned, 1, cubes**2) / (n + cubes)
    return float(1 - left.sum() / (cubes**2).sum() * (n - k) ** 2 / n * (1 + 4 / n)), spanned


def cubic_clustering(between: float, within: float, scales: np.ndarray, n: float, k: int) -> float:
    """Sarle's criterion: NaN unless 1 < k < n and R² < 1."""
    if not (1 < k < n and within > 0):
        return math.nan
    expected, spanned = expected_r_squared(scales, n, k)
    gain = math.log((1 - expected) * (1 + between / within))
    return gain * math.sqrt(n * spanned / 2) / (0.001 + expected) ** 1.2


def mean_radii(rows: Rows, labels: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Each cluster's mean distance from its rows to its mean. No cluster may be empty."""
    sums = rows.backend.download(rows.reduce(partial(_chunk_radii, labels, means)))
    return sums / np.bincount(labels)


def davies_bouldin(means: np.ndarray, radii: np.ndarray) -> float:
    """As in scikit-learn, clusters with the same mean are not compared."""
    step = max(1, _PAIRS_AT_ONCE // len(means))
    worst = []
    for start in range(0, len(means), step):
        apart = cdist(means[start : start + step], means)
        apart[apart == 0] = np.inf
        worst.append(((radii[start : start + step, None] + radii) / apart).max(axis=1))
    return float(np.concatenate(worst).mean())


def _squares(scatter: np.ndarray) -> np.ndarray:
    return scatter if scatter.ndim == 2 else scatter.diagonal(axis1=1, axis2=2)


def _chunk_moments(
    labels: np.ndarray | None, means: np.ndarray, full: bool, backend: Backend, chunk: Chunk
) -> Moments:
    own = None if labels is None else labels[chunk.start : chunk.start + chunk.n_rows]
    return backend.moments(chunk, own, means, full=full)


def _chunk_radii(labels: np.ndarray, means: np.ndarray, backend: Backend, chunk: Chunk) -> Array:
    order, sizes = group_by_label(labels[chunk.start : chunk.start + chunk.n_rows], len(means))
    sums, done = np.zeros(len(means)), 0
    for first in range(0, len(means), _CLUSTERS_AT_ONCE):
        some = slice(first, first + _CLUSTERS_AT_ONCE)
        if count := sizes[some].sum():
            members = backend.take(chunk, order[done : done + count])
            to_means = backend.distance_sums(members, sizes[some], means[some])
            sums[some] = backend.download(to_means).diagonal()
            done += count
    return backend.upload(sums)
