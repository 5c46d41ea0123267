"""Peers for pairwise distances and for the mean silhouette."""

from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from sklearn import metrics

from gpukm.benchmark.records import Call, Contender

_MINKOWSKI_ORDERS = {"euclidean": 2.0, "cityblock": 1.0}
_TORCH_BLOCK_SIZE = 1 << 28  # Distances in one chunk: 1 GB in float32.


def list_host_distance_peers(X: np.ndarray, Y: np.ndarray, metric: str) -> list[Contender]:
    return [
        Contender("scikit-learn", lambda: partial(metrics.pairwise_distances, X, Y, metric)),
        Contender("SciPy", lambda: partial(cdist, X, Y, metric)),
    ]


def list_gpu_distance_peers(X: Any, Y: Any, metric: str) -> list[Contender]:
    """Return `torch.cdist` if it supports `metric`, and otherwise no peer."""

    def prepare() -> Call:
        torch = import_module("torch")
        tensors = torch.from_dlpack(X), torch.from_dlpack(Y)
        return partial(torch.cdist, *tensors, p=_MINKOWSKI_ORDERS[metric])

    if metric not in _MINKOWSKI_ORDERS:
        return []
    return [Contender("torch.cdist", prepare, ["torch"], needs_warm_up=True)]


def list_host_silhouette_peers(X: np.ndarray, labels: np.ndarray) -> list[Contender]:
    return [Contender("scikit-learn", lambda: partial(metrics.silhouette_score, X, labels))]


def list_gpu_silhouette_peers(X: Any, labels: Any) -> list[Contender]:
    def prepare_torch() -> Call:
        torch = import_module("torch")
        tensors = torch.from_dlpack(X), torch.from_dlpack(labels).long()
        return partial(_compute_torch_silhouette, torch, *tensors)

    def prepare_cuml() -> Call:
        return partial(import_module("cuml.metrics.cluster").silhouette_score, X, labels)

    return [
        Contender("chunked torch.cdist", prepare_torch, ["torch"], needs_warm_up=True),
        Contender("cuML", prepare_cuml, ["cuml"], needs_warm_up=True),
    ]


def _compute_torch_silhouette(torch: Any, X: Any, labels: Any) -> float:
    """Return the mean silhouette. Every label from 0 to `labels.max()` must occur."""
    memberships = torch.nn.functional.one_hot(labels).to(X.dtype)
    cluster_sizes = memberships.sum(dim=0)
    chunks = X.split(max(1, _TORCH_BLOCK_SIZE // len(X)))
    distance_sums = torch.cat([torch.cdist(rows, X) @ memberships for rows in chunks])
    own_sizes = cluster_sizes[labels]
    within = distance_sums.gather(1, labels[:, None])[:, 0] / (own_sizes - 1)
    between = (distance_sums / cluster_sizes).scatter(1, labels[:, None], torch.inf).amin(dim=1)
    silhouettes = (between - within) / torch.maximum(within, between)
    return float(torch.where(own_sizes > 1, silhouettes, 0).mean())
