"""Mini-batch k-means."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from gpukm.algorithms import seeding
from gpukm.algorithms.lloyd import label_rows, refill_empty
from gpukm.algorithms.minibatch import RunningMeans, minibatch, reassignment_due
from gpukm.algorithms.one_chunk import OneChunk
from gpukm.algorithms.restarts import best_run
from gpukm.algorithms.sampling import gather, make_generator, uniform_sample
from gpukm.data.sources import Source
from gpukm.estimators.base import is_empty_batch, progress, require_rows
from gpukm.estimators.centers import SeededModel, check_distinct
from gpukm.inputs import as_source, to_host
from gpukm.protocols import Rows

_USUAL_STEPS = 100
_TRIAL_ITERATIONS = 3  # on a sample; a start's own cost says little about where it leads
# Beyond this ratio of the exact cost to a typical batch's, the fit is tried again from the start of
# `KMeans`, which looks at every row.
_MAX_UNSEEN_COST_RATIO = 1.15


class _Run(NamedTuple):
    state: RunningMeans
    cost: float  # exact where there are labels
    typical_cost: float
    labels: Any = None
    weights: np.ndarray | None = None


class MiniBatchKMeans(SeededModel):
    """k-means from small random batches: quicker than `KMeans`, at a slightly higher inertia.

    Parameters and attributes are those of `KMeans`, with these differences.

    Parameters
    ----------
    max_iter : int
        The most passes' worth of batches.
    batch_size : int
    compute_labels : bool
        Whether to end with a pass that gives `labels_` and the exact `inertia_`.
    tol : float
        Stop once a step gains less than this share of its batch's inertia.
    max_no_improvement : int or None
        Stop once the smoothed inertia has not fallen for this many steps.
    init_size : int or None
        The rows sampled for the start; by default three batches, or three per cluster.
    n_init : int or "auto"
        The starts to compare on such a sample. "auto" is 1, or 3 for a random or callable start.
    reassignment_ratio : float
        A centre with less than this share of the heaviest centre's weight moves elsewhere,
        provided that its rows have another centre close by.

    Attributes
    ----------
    n_steps_ : int
        The number of batches.
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        max_iter: int = 100,
        batch_size: int = 1024,
        verbose: int = 0,
        compute_labels: bool = True,
        random_state: Any = None,
        tol: float = 0.0,
        max_no_improvement: int | None = 10,
        init_size: int | None = None,
        n_init: int | str = "auto",
        reassignment_ratio: float = 0.01,
        metric: str = "euclidean",
        backend: str = "auto",
        memory_limit: int | str | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.verbose = verbose
        self.compute_labels = compute_labels
        self.random_state = random_state
        self.tol = tol
        self.max_no_improvement = max_no_improvement
        self.init_size = init_size
        self.n_init = n_init
        self.reassignment_ratio = reassignment_ratio
        self.metric = metric
        self.backend = backend
        self.memory_limit = memory_limit

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Cluster the rows of X, starting afresh."""
        self._check_parameters()
        source, spherical = as_source(X), self._is_spherical
        batch_size = min(self.batch_size, source.n_rows)
        max_steps = self.max_iter * source.n_rows // batch_size
        passes = 2 + min(max_steps, _USUAL_STEPS) * batch_size / source.n_rows
        options = {"sample_weight": sample_weight, "unit_rows": spherical, "assigns_only": True}
        rng = make_generator(self.random_state)
        with (
            self._fitting(source, self.n_clusters, passes, **options) as rows,
            progress(self.verbose, "mini-batch k-means") as on_step,
        ):
            run_from = partial(self._run, rows, rng, batch_size, max_steps, on_step)
            run = run_from(self._best_start(X, rows, rng))
            # Batches rarely hold a small, distant cluster, but the last pass shows its cost.
            if run.cost > _MAX_UNSEEN_COST_RATIO * run.typical_cost and self._draws_own_start:
                start = next(seeding.starts(rows, self.n_clusters, "k-means++", rng))
                run = min(run, run_from(start), key=lambda run: run.cost)
            if run.weights is not None:
                check_distinct(rows.backend.download(run.state.centers), run.weights)
            self._record(rows, run.state, rows.dtype, run.labels, run.cost)
            self.n_iter_ = int(-(-run.state.n_steps * batch_size // rows.n_rows))
        return self

    def _run(
        self,
        rows: Rows,
        rng: np.random.Generator,
        batch_size: int,
        max_steps: int,
        on_step: Callable[[], Any],
        start: np.ndarray,
    ) -> _Run:
        state, smoothed_cost, typical_cost = minibatch(
            rows,
            start,
            rng,
            batch_size=batch_size,
            max_steps=max_steps,
            tol=self.tol,
            patience=self.max_no_improvement,
            reassignment_ratio=self.reassignment_ratio,
            unit_length=self._is_spherical,
            on_step=on_step,
        )
        if not self.compute_labels:
            return _Run(state, smoothed_cost, typical_cost)
        while True:
            labels, sums = label_rows(rows, state.centers, sums=True)
            refilled = refill_empty(rows, state.centers, sums, self._is_spherical)
            if refilled is None:
                cost, weights = map(rows.backend.download, (sums.cost, sums.weights))
                return _Run(state, float(cost[0]), typical_cost, labels, weights)
            state.centers = refilled

    @property
    def _draws_own_start(self) -> bool:
        return isinstance(self.init, str) and self.init != "random"

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Take one step, with all of X as the batch."""
        self._check_parameters()
        fitted = hasattr(self, "cluster_centers_")
        if fitted and is_empty_batch(X, sample_weight):
            return self
        source, spherical = as_source(X), self._is_spherical
        options = {"sample_weight": sample_weight, "unit_rows": spherical, "continued": fitted}
        # A stream of batches is a long job, whatever the size of one.
        with self._fitting(source, self.n_clusters, _USUAL_STEPS, **options) as rows:
            if fitted:
                state = self._get_running_means(source)
                dtype = np.result_type(np.asarray(to_host(self.cluster_centers_)), rows.dtype)
            else:
                start = self._best_start(X, rows, make_generator(self.random_state))
                state = RunningMeans(start, np.zeros(self.n_clusters))
                dtype = rows.dtype
            centers = state.centers
            sums = rows.reduce(lambda backend, c: backend.nearest(c, centers, sums=True, cost=True))
            cost = state.update(rows.backend, sums, dtype, spherical)
            if reassignment_due(state.n_steps, len(centers), rows.n_rows):
                seed = int(make_generator(self.random_state).integers(2**63))
                rng = np.random.default_rng([seed, state.n_steps])
                batch = gather(rows, uniform_sample(rows, self.batch_size, rng))
                state.reassign(rows.backend, batch, self.reassignment_ratio, rng)
            labels = None
            if self.compute_labels:
                labels, sums = label_rows(rows, state.centers, sums=True)
                cost = rows.backend.download(sums.cost)[0]
            self._record(rows, state, dtype, labels, cost)
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit, and give each row's cluster."""
        self.fit(X, sample_weight=sample_weight)
        return self.labels_ if self.compute_labels else self.predict(X)

    def validate_fitted_state(self) -> None:
        super().validate_fitted_state()
        if hasattr(self, "_seen"):
            self._validate_array("_seen", (len(self.cluster_centers_),))

    def _get_running_means(self, source: Source) -> RunningMeans:
        """Return the state to continue from. Assigned centers have no weight behind them yet."""
        centers = self._centers()
        self._validate_column_count(source)
        if len(centers) != self.n_clusters:
            raise ValueError(
                f"n_clusters={self.n_clusters}, but the fit that partial_fit would continue has "
                f"{len(centers)} centers. Call fit to start afresh."
            )
        if not hasattr(self, "_seen"):
            return RunningMeans(centers, np.zeros(len(centers)))
        return RunningMeans(centers, self._seen.astype(np.float64), self._seen_cost, self.n_steps_)

    def _check_parameters(self) -> None:
        self._check_shared_parameters()
        self._require_int("batch_size", 1)
        self._require_int("max_no_improvement", 0, also=[None])
        self._require_int("init_size", 1, also=[None])
        self._require_real("reassignment_ratio")
        self._require_choice("compute_labels", [True, False])

    def _best_start(self, X: Any, rows: Rows, rng: np.random.Generator) -> np.ndarray:
        k = self.n_clusters
        require_rows(rows, "n_clusters", k)
        size = self.init_size or 3 * max(self.batch_size, k)
        if size < k:
            message = f"init_size={size} should be larger than n_clusters={k}. Using {3 * k}."
            warnings.warn(message, RuntimeWarning, stacklevel=3)
            size = 3 * k
        starts, n_starts = self._starts(X, rows, k, rng, size), self._count_starts(1, 3)
        if n_starts == 1:
            return next(starts)
        chunk = gather(rows, uniform_sample(rows, size, rng))
        sample = OneChunk(rows.backend, chunk, rows.memory_limit)
        options = {"max_iter": _TRIAL_ITERATIONS, "unit_length": self._is_spherical}
        return best_run(sample, starts, n_starts, **options).centers

    def _record(
        self, rows: Rows, state: RunningMeans, dtype: np.dtype, labels: Any, cost: float
    ) -> None:
        self.cluster_centers_ = rows.backend.download(state.centers).astype(dtype)
        self._seen: np.ndarray = state.seen.copy()
        self._seen_cost: float = state.cost
        self.n_steps_: int = state.n_steps
        self.inertia_ = self._inertia(cost)
        if labels is None:
            self.__dict__.pop("labels_", None)
        else:
            self.labels_ = labels
