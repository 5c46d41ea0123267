"""Gaussian mixtures fitted by EM on batches."""

from typing import Any, Self

import numpy as np

from gpukm.algorithms import mixture_start
from gpukm.algorithms.covariance import fixed_floor
from gpukm.algorithms.em import Run, default_tolerance, em
from gpukm.algorithms.mixture import validate_mixture
from gpukm.algorithms.online_em import default_batch_size, online_em, remembered, update
from gpukm.algorithms.sampling import make_generator
from gpukm.data.sources import Source
from gpukm.estimators.base import is_empty_batch, progress
from gpukm.estimators.mixture_base import MixtureModel
from gpukm.inputs import as_source
from gpukm.protocols import Backend, Rows
from gpukm.protocols.mixture import Floor

_USUAL_STEPS = 100
_FEWEST_BATCHES = 4  # with fewer in the data, whole passes are as quick and have no noise


class MiniBatchGaussianMixture(MixtureModel):
    """A Gaussian mixture from random batches, or from a stream: stepwise online EM.

    Parameters and attributes are those of `GaussianMixture`, with these differences.

    Parameters
    ----------
    batch_size : int or "auto"
        "auto" is 4096 rows, or more where the components need them.
    tol : float
        The log-likelihood per row that the noise of the batches may cost.
    max_iter : int
        The most passes' worth of batches.

    Attributes
    ----------
    n_steps_ : int
        The number of batches.
    lower_bound_, lower_bounds_ : float, list of float
        After `fit`, scores of one fixed batch along the way; after `partial_fit`, the score of
        that batch before the step.
    """

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        batch_size: int | str = "auto",
        tol: float = 3e-3,
        reg_covar: float | str = "auto",
        max_iter: int = 100,
        init_params: str = "kmeans",
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        outlier_component: bool = False,
        random_state: Any = None,
        verbose: int = 0,
        backend: str = "auto",
        memory_limit: int | str | None = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.batch_size = batch_size
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.init_params = init_params
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.outlier_component = outlier_component
        self.random_state = random_state
        self.verbose = verbose
        self.backend = backend
        self.memory_limit = memory_limit

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Take one step, with all of X as the batch. The first batch also provides the start."""
        self._check_parameters()
        fitted = hasattr(self, "n_steps_")
        if fitted and is_empty_batch(X, sample_weight):
            return self
        source = as_source(X)
        points = self._work_per_row(self.n_components, source)
        options = {"sample_weight": sample_weight, "continued": fitted}
        # A stream of batches is a long job, whatever the size of one.
        with self._fitting(source, points, _USUAL_STEPS, **options) as rows:
            if fitted:
                model, n_steps = self._resumed(), self.n_steps_
                if np.array_equal(self._means.astype(self.means_.dtype), self.means_):
                    model = model._replace(means=self._means)
                past = remembered(self._seen, n_steps)
                floor = Floor(self.reg_covar_, self._relative)
                if not isinstance(self.reg_covar, str):  # it may have been changed
                    floor = fixed_floor(rows.n_columns, self.reg_covar)
                box, dtype = None, np.result_type(self.means_, rows.dtype)
                if self.outlier_component:
                    corners = np.vstack([self.outlier_bounds_, mixture_start.bounding_box(rows)])
                    box = np.array([corners.min(axis=0), corners.max(axis=0)])
                    model = model._replace(log_volume=mixture_start.log_volume(box, floor))
            else:
                problem, box = self._pose(rows)
                given, rng = self._given(rows), make_generator(self.random_state)
                model = mixture_start.first_mixture(rows, problem, self.init_params, given, rng)
                floor, dtype, past, n_steps = problem.floor, rows.dtype, rows.total_weight, 0
            model, score = update(rows, model, self._structure, floor, past)
            validate_mixture(rows.backend, model)
            run = Run(model, [score], converged=False)
            self._keep(rows.backend, run, dtype, floor, box, past + rows.total_weight, n_steps + 1)
            self.n_iter_ = getattr(self, "n_iter_", 0)
        return self

    def _check_parameters(self) -> None:
        super()._check_parameters()
        self._require_int("batch_size", 1, also=["auto"])
        self._require_real("tol")

    def _batch_size(self, d: int) -> int:
        if isinstance(self.batch_size, str):
            return default_batch_size(self._structure, self.n_components, d)
        return int(self.batch_size)

    def _usual_passes(self, source: Source) -> float:
        return 2 + _USUAL_STEPS * min(self._batch_size(source.n_columns) / source.n_rows, 1)

    def _run(self, rows: Rows) -> None:
        problem, box = self._pose(rows)
        k, structure, floor, _ = problem
        given, rng = self._given(rows), make_generator(self.random_state)
        size = self._batch_size(rows.n_columns)
        whole = rows.n_weighted <= size * (_FEWEST_BATCHES if self.batch_size == "auto" else 1)
        model = mixture_start.first_mixture(
            rows, problem, self.init_params, given, rng, thorough=whole
        )
        with progress(self.verbose, "mini-batch EM") as on_step:
            if whole:
                tol = min(self.tol, 100 * default_tolerance(rows, structure, k))
                run = em(
                    rows, model, structure, floor, max_iter=self.max_iter, tol=tol, on_step=on_step
                )
                seen, n_steps, size = rows.total_weight, len(run.log_likelihoods), rows.n_weighted
            else:
                max_steps = self.max_iter * rows.n_weighted // size
                run, seen, n_steps = online_em(
                    rows, model, structure, floor, rng,
                    batch_size=size, max_steps=max_steps, tol=self.tol, on_step=on_step,
                )  # fmt: skip
        self._keep(rows.backend, run, rows.dtype, floor, box, seen, n_steps)
        self.n_iter_ = int(-(-n_steps * size // rows.n_weighted))

    def _keep(
        self,
        backend: Backend,
        run: Run,
        dtype: np.dtype,
        floor: Floor,
        box: np.ndarray | None,
        seen: float,
        n_steps: int,
    ) -> None:
        self._record(backend, run, dtype, floor, box)
        # In float64, because late steps are shorter than float32 resolves.
        self._means: np.ndarray = backend.download(run.model.means)
        self._relative: float = floor.relative
        self._seen: float = seen
        self.n_steps_: int = n_steps
