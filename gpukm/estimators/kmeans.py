"""k-means and its seeding."""

from contextlib import closing
from typing import Any, Self

import numpy as np
from sklearn.utils import check_scalar

from gpukm.algorithms import seeding
from gpukm.algorithms.lloyd import label_rows
from gpukm.algorithms.restarts import best_run, cheap_starts
from gpukm.algorithms.sampling import make_generator, points_at
from gpukm.estimators.base import progress, require_rows
from gpukm.estimators.centers import SeededModel, check_distinct
from gpukm.inputs import as_source, open_rows

_USUAL_PASSES = 40


class KMeans(SeededModel):
    """k-means clustering with exact labels.

    Parameters
    ----------
    n_clusters : int
    init : {"k-means++", "k-means||", "random", "farthest"}, array or callable
        A callable is called as `init(X, n_clusters, random_state=...)`.
    n_init : int or "auto"
        The number of starts. "auto" is 1 on large data (10 for a random or callable start), and
        up to 16 on small data.
    max_iter : int
    tol : float
        Stop once moving the centres gains at most `tol / 4` of the inertia.
    verbose : int
        Show a progress bar.
    random_state : int, RandomState, Generator or None
    copy_x, algorithm
        Accepted as in scikit-learn. X is never modified, and both algorithms give one result.
    metric : {"euclidean", "cosine"}
        "cosine" is spherical k-means: rows and centres are scaled to unit length.
    backend : {"auto", "cuda", "cpu", "numpy"}
    memory_limit : int, str or None
        Bytes, or text such as "2GB". Larger data streams through in chunks.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, n_features)
    labels_ : ndarray of shape (n_samples,)
    inertia_ : float
        The weighted sum of squared distances, or of cosine distances, to the nearest centres.
    n_iter_ : int
    backend_ : str
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        verbose: int = 0,
        random_state: Any = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
        metric: str = "euclidean",
        backend: str = "auto",
        memory_limit: int | str | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.verbose = verbose
        self.random_state = random_state
        self.copy_x = copy_x
        self.algorithm = algorithm
        self.metric = metric
        self.backend = backend
        self.memory_limit = memory_limit

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Cluster the rows of X. A weight of 0 drops a row; a weight of 2 counts it twice."""
        self._check_shared_parameters()
        self._require_choice("algorithm", ["lloyd", "elkan"])
        self._require_choice("copy_x", [True, False])
        source, k, spherical = as_source(X), int(self.n_clusters), self._is_spherical
        n_starts = self._count_starts(cheap_starts(source.n_rows, source.n_columns, k), 10)
        passes = n_starts * min(self.max_iter + 1, _USUAL_PASSES)
        with (
            self._fitting(
                source,
                k,
                passes,
                sample_weight=sample_weight,
                unit_rows=spherical,
                assigns_only=True,
            ) as rows,
            progress(self.verbose, "k-means") as on_step,
        ):
            require_rows(rows, "n_clusters", k)
            best = best_run(
                rows,
                self._starts(X, rows, k, make_generator(self.random_state)),
                n_starts,
                max_iter=self.max_iter,
                tol=self.tol,
                unit_length=spherical,
                with_labels=True,
                on_step=on_step,
            )
            check_distinct(best.centers, best.weights)
            labels = best.labels
            self.labels_ = label_rows(rows, best.backend_centers)[0] if labels is None else labels
            self.cluster_centers_ = best.centers.astype(rows.dtype)
            self.inertia_, self.n_iter_ = self._inertia(best.cost), best.n_iter
        return self


def kmeans_plusplus(
    X: Any,
    n_clusters: int,
    *,
    sample_weight: Any = None,
    x_squared_norms: Any = None,
    random_state: Any = None,
    n_local_trials: int | None = None,
    backend: str = "auto",
) -> tuple[np.ndarray, np.ndarray]:
    """Choose `n_clusters` rows by greedy k-means++, and give them and their indices.

    `x_squared_norms` is accepted as in scikit-learn and not needed: distances are direct.
    """
    check_scalar(n_clusters, "n_clusters", (int, np.integer), min_val=1)
    if n_local_trials is not None:
        check_scalar(n_local_trials, "n_local_trials", (int, np.integer), min_val=1)
    rng = make_generator(random_state)
    with closing(open_rows(X, n_clusters, 4, backend=backend, sample_weight=sample_weight)) as rows:
        require_rows(rows, "n_clusters", n_clusters)
        if x_squared_norms is not None and len(x_squared_norms) != rows.n_rows:
            raise ValueError(
                f"The length of x_squared_norms {len(x_squared_norms)} should be equal to the "
                f"length of n_samples {rows.n_rows}."
            )
        sample = seeding.summarize(rows, n_clusters, rng)
        chunk = seeding.seed_chunk(rows, sample)
        indices = sample.rows[
            seeding.plusplus(rows.backend, chunk, n_clusters, rng, n_local_trials)
        ]
        return points_at(rows, indices).astype(rows.dtype), indices
