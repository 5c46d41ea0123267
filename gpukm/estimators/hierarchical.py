"""Exact agglomerative clustering, with scikit-learn's interface and with SciPy's."""

import numbers
from typing import Any, Self

import numpy as np
from sklearn.base import ClusterMixin

from gpukm.algorithms import tree
from gpukm.algorithms.linkage import MEAN_METHODS, METHODS
from gpukm.estimators.base import Estimator
from gpukm.estimators.columns import record_columns
from gpukm.estimators.tree_builder import (
    Metric,
    build_tree,
    describe,
    is_condensed,
    link_euclidean_distances,
)


def linkage(
    X: Any,
    method: str = "single",
    metric: Metric = "euclidean",
    *,
    backend: str = "auto",
    memory_limit: int | str | None = None,
) -> np.ndarray:
    """The tree of (n, d) rows, or of condensed distances, as SciPy's (n - 1, 4) linkage matrix.

    Row i holds the two nodes that merge into node n + i, their distance and the new size. With
    `metric="precomputed"`, X may also be a square matrix. See `AgglomerativeClustering` for the
    methods and metrics. Ward and centroid linkage take condensed distances to be Euclidean.
    """
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}. Got {method!r}.")
    if is_condensed(X):
        metric = "precomputed"
        if method in MEAN_METHODS:
            return link_euclidean_distances(X, method)
    return build_tree(X, describe(X, metric), method, metric, backend, memory_limit)[0]


class AgglomerativeClustering(ClusterMixin, Estimator):
    """Merge the two closest clusters until one is left, then cut the tree.

    Parameters
    ----------
    n_clusters : int or None, default=2
        Where to cut. It must be None if `distance_threshold` is given.
    metric : str or callable, default="euclidean"
        "euclidean" ("l2"), "manhattan" ("l1", "cityblock"), "sqeuclidean", "cosine", or
        "precomputed" for a square or condensed matrix. Any other goes to SciPy's `pdist`, and its
        distances are stored.
    memory : str or joblib.Memory, default=None
        A folder in which to cache trees.
    connectivity : None
        Connectivity constraints are not supported.
    compute_full_tree : "auto" or bool, default="auto"
        The full tree is always computed.
    linkage : {"ward", "centroid", "single", "average", "complete"}, default="ward"
        Ward and centroid linkage are Euclidean only. Average and complete linkage store 8 n² bytes.
    distance_threshold : float, default=None
        Cut before the first merge at or above this height.
    compute_distances : bool, default=False
        Whether to set `distances_` without a `distance_threshold`.
    backend : {"auto", "cuda", "cpu", "numpy"}, default="auto"
    memory_limit : int or str, default=None
        Bytes, or text such as "2GB". A job that needs more is refused at once.

    Attributes
    ----------
    labels_ : ndarray of shape (n,)
    linkage_matrix_ : ndarray of shape (n - 1, 4)
        The tree in SciPy's format, for `dendrogram`, `fcluster` and the like.
    children_ : ndarray of shape (n - 1, 2)
    distances_ : ndarray of shape (n - 1,)
    n_clusters_, n_leaves_, n_connected_components_ : int
    backend_ : str
    """

    def __init__(
        self,
        n_clusters: int | None = 2,
        *,
        metric: Metric = "euclidean",
        memory: Any = None,
        connectivity: Any = None,
        compute_full_tree: str | bool = "auto",
        linkage: str = "ward",
        distance_threshold: float | None = None,
        compute_distances: bool = False,
        backend: str = "auto",
        memory_limit: int | str | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.metric = metric
        self.memory = memory
        self.connectivity = connectivity
        self.compute_full_tree = compute_full_tree
        self.linkage = linkage
        self.distance_threshold = distance_threshold
        self.compute_distances = compute_distances
        self.backend = backend
        self.memory_limit = memory_limit

    def fit(self, X: Any, y: Any = None) -> Self:
        self._check_parameters()
        source = describe(X, self.metric)
        tree.check_count(self.n_clusters or 1, source.n_rows)
        matrix, backend = build_tree(
            X, source, self.linkage, self.metric, self.backend, self.memory_limit, self.memory
        )
        labels = _cut(matrix, self.n_clusters, self.distance_threshold)

        self.linkage_matrix_, self.labels_, self.backend_ = matrix, labels, backend
        self.children_ = matrix[:, :2].astype(np.intp)
        self.n_clusters_, self.n_leaves_ = int(labels.max()) + 1, len(labels)
        self.n_connected_components_ = 1
        self.__dict__.pop("distances_", None)
        if self.compute_distances or self.distance_threshold is not None:
            self.distances_ = matrix[:, 2].copy()
        record_columns(self, source)
        return self

    def cut(self, n_clusters: int | None = None, *, height: float | None = None) -> np.ndarray:
        """Labels for another `n_clusters`, or for `distance_threshold=height`, without a refit."""
        self._check_fitted()
        self.validate_fitted_state()
        if (n_clusters is None) == (height is None):
            raise ValueError("Exactly one of n_clusters and height has to be set.")
        if height is None and not (isinstance(n_clusters, numbers.Integral) and n_clusters >= 1):
            raise ValueError(f"n_clusters must be an int of at least 1. Got {n_clusters!r}.")
        if height is not None and not (isinstance(height, numbers.Real) and height >= 0):
            raise ValueError(f"height must be a number of at least 0. Got {height!r}.")
        return _cut(self.linkage_matrix_, n_clusters, height)

    def validate_fitted_state(self) -> None:
        if hasattr(self, "linkage_matrix_") or hasattr(self, "n_features_in_"):
            self._validate_linkage_matrix(
                len(self._validate_array("linkage_matrix_", (None, 4))) + 1
            )

    def _check_parameters(self) -> None:
        self._require_int("n_clusters", 1, also=[None])
        self._require_real("distance_threshold", also=[None])
        self._require_choice("linkage", METHODS)
        self._require_choice("compute_full_tree", ["auto", True, False])
        self._require_choice("compute_distances", [True, False])
        if not (isinstance(self.metric, str) or callable(self.metric)):
            self._require_choice("metric", [], "a name or a function")
        if (self.n_clusters is None) == (self.distance_threshold is None):
            raise ValueError(
                "Exactly one of n_clusters and distance_threshold has to be set, and the other "
                "needs to be None."
            )
        if self.distance_threshold is not None and not self.compute_full_tree:
            raise ValueError("compute_full_tree must be True if distance_threshold is set.")
        if self.connectivity is not None:
            raise ValueError(
                "connectivity is not supported: gpukm builds unconstrained trees only. Pass "
                "connectivity=None, or use scikit-learn's AgglomerativeClustering."
            )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.metric == "precomputed"
        return tags


def _cut(matrix: np.ndarray, n_clusters: int | None, height: float | None) -> np.ndarray:
    return tree.cut(matrix, int(n_clusters or tree.count_below(matrix, height or 0)))
