"""Distance and silhouette workloads. X and Y are NumPy arrays or arrays of `runtime.xp`."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.metrics import pairwise_distances_argmin

from gpukm import metrics
from gpukm.benchmark.datasets import sample_rows
from gpukm.benchmark.oracles import compute_silhouettes
from gpukm.benchmark.peers import distances as peers
from gpukm.benchmark.records import GPUKM, Verdict, Work, Workload
from gpukm.benchmark.runtime import Runtime
from gpukm.inputs import to_host

_CHECKED_DISTANCE_SHAPE = (80, 4096)
_CHECKED_SILHOUETTE_COUNT = 16
_RELATIVE_TOLERANCE = 1e-5
_ABSOLUTE_TOLERANCE = 1e-7
_GPU_PEER_TOLERANCE = 1e-3  # GPU peers expand the squared distance in float32.


def make_distance_workload(
    runtime: Runtime, X: Any, Y: Any = None, metric: str = "euclidean"
) -> Workload:
    """Return the distances between the rows of X and of Y, or among those of X."""
    rows = runtime.to_device(X)
    other_rows = rows if Y is None else runtime.to_device(Y)
    row_slice = slice(None, None, math.ceil(len(rows) / _CHECKED_DISTANCE_SHAPE[0]))
    column_slice = slice(None, None, math.ceil(len(other_rows) / _CHECKED_DISTANCE_SHAPE[1]))

    def get_sample(array: Any, *slices: slice) -> np.ndarray:
        return to_host(runtime.to_xp(array)[slices])

    def check(distances: Any, peer_distances: Mapping[str, Any]) -> Verdict:
        expected = cdist(get_sample(rows, row_slice), get_sample(other_rows, column_slice), metric)
        samples = {
            name: get_sample(matrix, row_slice, column_slice)
            for name, matrix in {GPUKM: distances, **peer_distances}.items()
        }
        errors = {name: float(np.abs(sample - expected).max()) for name, sample in samples.items()}
        verdict = Verdict({"max_error": errors})
        verdict.require(
            np.allclose(samples[GPUKM], expected, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE),
            f"distances differ from float64 by up to {errors[GPUKM]:.3g}",
        )
        return verdict

    pair_count = len(rows) * len(other_rows)
    byte_count = rows.nbytes + other_rows.nbytes + pair_count * X.dtype.itemsize
    list_peers = peers.list_gpu_distance_peers if runtime.is_gpu else peers.list_host_distance_peers
    return Workload(
        f"Pairwise distances, {metric}",
        partial(metrics.pairwise_distances, rows, other_rows, metric, backend=runtime.backend),
        list_peers(rows, other_rows, metric),
        check,
        lambda _: Work(byte_count, 2 * pair_count * X.shape[1]),
    )


def label_by_random_rows(X: np.ndarray, k: int) -> np.ndarray:
    """Return consecutive labels from 0 that group X by the nearest of `k` random rows."""
    return np.unique(pairwise_distances_argmin(X, sample_rows(X, k)), return_inverse=True)[1]


def make_silhouette_workload(runtime: Runtime, X: Any, k: int) -> Workload:
    """Return the exact mean silhouette of `k` clusters."""
    rows = runtime.to_device(X)
    host_labels = label_by_random_rows(to_host(X), k)
    labels = runtime.to_device(host_labels)

    def check(score: float, peer_scores: Mapping[str, Any]) -> Verdict:
        scores = {name: float(value) for name, value in {GPUKM: score, **peer_scores}.items()}
        verdict = Verdict({"silhouette": scores})
        actual = to_host(metrics.silhouette_samples(rows, labels, backend=runtime.backend))
        indices = sample_rows(np.arange(len(X)), min(len(X), _CHECKED_SILHOUETTE_COUNT), seed=1)
        expected = compute_silhouettes(
            runtime.xp, runtime.to_xp(X), runtime.to_xp(host_labels), indices
        )
        error = max(np.abs(actual[indices] - expected).max(), abs(actual.mean(dtype=float) - score))
        problem = f"silhouettes differ from float64 by up to {error:.3g}"
        verdict.require(error <= _RELATIVE_TOLERANCE, problem)
        tolerance = _GPU_PEER_TOLERANCE if runtime.is_gpu else _RELATIVE_TOLERANCE
        for name, value in scores.items():
            problem = f"the silhouette is {score:.8g}, but {name} gives {value:.8g}"
            verdict.require(math.isclose(score, value, rel_tol=tolerance), problem)
        return verdict

    list_peers = (
        peers.list_gpu_silhouette_peers if runtime.is_gpu else peers.list_host_silhouette_peers
    )
    return Workload(
        "Silhouette",
        partial(metrics.silhouette_score, rows, labels, backend=runtime.backend),
        list_peers(rows, labels),
        check,
        lambda _: Work(X.nbytes, 2 * len(X) * X.size),
    )
