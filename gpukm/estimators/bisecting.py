"""Divisive k-means."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import numpy as np

from gpukm.algorithms import seeding
from gpukm.algorithms.bisecting import bisect, descend
from gpukm.algorithms.halving import TwoMeans
from gpukm.algorithms.restarts import cheap_starts
from gpukm.algorithms.sampling import make_generator
from gpukm.estimators.base import progress, require_rows
from gpukm.estimators.centers import SeededModel, check_distinct
from gpukm.inputs import as_source
from gpukm.protocols import Rows

_USUAL_PASSES = 20  # per level of the tree


class BisectingKMeans(SeededModel):
    """Split one cluster in two by k-means, until there are `n_clusters`.

    Parameters
    ----------
    n_clusters : int
    init : {"random", "k-means++", "k-means||", "farthest"} or callable
        How each split starts. A callable is called as `init(rows, 2, random_state=...)` with the
        cluster's rows, or a sample of them if they do not fit in memory.
    n_init : int or "auto"
        The number of starts for each split. "auto" is 1, but on small data the splits share up to
        16.
    random_state, max_iter, verbose, tol, copy_x, algorithm, backend, memory_limit
        As in `KMeans`, for each split.
    bisecting_strategy : {"biggest_inertia", "largest_cluster"}
        Which cluster is split next. Sizes count weights.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, n_features)
    labels_ : ndarray of shape (n_samples,)
    inertia_ : float
        The weighted sum of squared distances to the centres that `labels_` names.
    linkage_matrix_ : ndarray of shape (n_clusters - 1, 4)
        The splits, last first, as SciPy's merges of the clusters. A height is the inertia just
        before that split.
    backend_ : str
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "random",
        n_init: int | str = "auto",
        random_state: Any = None,
        max_iter: int = 300,
        verbose: int = 0,
        tol: float = 1e-4,
        copy_x: bool = True,
        algorithm: str = "lloyd",
        bisecting_strategy: str = "biggest_inertia",
        backend: str = "auto",
        memory_limit: int | str | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.random_state = random_state
        self.max_iter = max_iter
        self.verbose = verbose
        self.tol = tol
        self.copy_x = copy_x
        self.algorithm = algorithm
        self.bisecting_strategy = bisecting_strategy
        self.backend = backend
        self.memory_limit = memory_limit

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Cluster the rows of X. A weight of 0 drops a row; a weight of 2 counts it twice."""
        self._check_parameters()
        source, k, rng = as_source(X), int(self.n_clusters), make_generator(self.random_state)
        cheap = max(cheap_starts(source.n_rows, source.n_columns, k) // max(k - 1, 1), 1)
        n_starts = cheap if self.n_init == "auto" else int(self.n_init)
        passes = n_starts * _USUAL_PASSES * k.bit_length()
        with (
            self._fitting(source, 2, passes, sample_weight=sample_weight) as rows,
            progress(self.verbose, "bisecting k-means") as on_step,
        ):
            require_rows(rows, "n_clusters", k)
            two_means = TwoMeans(
                partial(self._pairs, rng),
                n_starts,
                self.max_iter,
                self.tol,
                rng,
                on_step,
                sampled=not callable(self.init),
            )
            tree = bisect(
                rows, k, two_means, by_weight=self.bisecting_strategy == "largest_cluster"
            )
            check_distinct(tree.centers, tree.weights)
            self.cluster_centers_, self.labels_ = tree.centers.astype(rows.dtype), tree.labels
            self.linkage_matrix_, self._split_centers = tree.linkage_matrix, tree.split_centers
            self.inertia_ = tree.cost
        return self

    def predict(self, X: Any) -> Any:
        """The cluster that each row reaches by taking the nearer side of every split."""
        self._check_fitted()
        self.validate_fitted_state()
        with self._rows_to_score(X) as rows:
            return rows.map(partial(descend, self.linkage_matrix_, self._split_centers))

    def validate_fitted_state(self) -> None:
        super().validate_fitted_state()
        if hasattr(self, "cluster_centers_"):
            k, d = np.shape(self.cluster_centers_)
            self._validate_linkage_matrix(k)
            self._validate_array("_split_centers", (k - 1, 2, d))

    def _check_parameters(self) -> None:
        if not callable(self.init):
            self._require_choice("init", seeding.METHODS, "a callable")
        self._check_shared_parameters()
        self._require_choice("copy_x", [True, False])
        self._require_choice("algorithm", ["lloyd", "elkan"])
        self._require_choice("bisecting_strategy", ["biggest_inertia", "largest_cluster"])

    def _pairs(self, rng: np.random.Generator, sample: Rows) -> Iterator[np.ndarray]:
        shown = None
        if callable(self.init):
            shown = sample.reduce(lambda backend, chunk: backend.download_rows(chunk))
        return self._starts(shown, sample, 2, rng)
