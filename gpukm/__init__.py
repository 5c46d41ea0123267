"""Fast, exact clustering on CUDA GPUs and CPUs, with scikit-learn's interface."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use: scikit-learn alone takes a second to load.
_HOMES = {
    "AgglomerativeClustering": "estimators.hierarchical",
    "BisectingKMeans": "estimators.bisecting",
    "GaussianMixture": "estimators.mixture",
    "KMeans": "estimators.kmeans",
    "MiniBatchGaussianMixture": "estimators.minibatch_mixture",
    "MiniBatchKMeans": "estimators.minibatch",
    "SelfOrganizingMap": "estimators.som",
    "calinski_harabasz_score": "metrics",
    "cluster": "analysis",
    "cubic_clustering_criterion": "metrics",
    "davies_bouldin_score": "metrics",
    "kmeans_plusplus": "estimators.kmeans",
    "linkage": "estimators.hierarchical",
    "load": "analysis.saving",
    "pairwise_distances": "metrics",
    "save": "analysis.saving",
    "silhouette_samples": "metrics",
    "silhouette_score": "metrics",
}
__all__ = list(_HOMES)
_HOMES["BackendUnavailableError"] = "protocols"


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gpukm' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"gpukm.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]
