"""Gaussian mixtures fitted by EM on all rows."""

from functools import partial
from typing import Any

from gpukm.algorithms.em import default_tolerance, em, merit
from gpukm.algorithms.mixture_start import first_mixture
from gpukm.algorithms.sampling import make_generator
from gpukm.estimators.base import progress
from gpukm.estimators.mixture_base import MixtureModel
from gpukm.protocols import Rows

_REMEMBERED_BOUNDS = 4  # what the stopping rule needs of an earlier fit


class GaussianMixture(MixtureModel):
    """A mixture of Gaussians, fitted by expectation maximisation.

    Parameters
    ----------
    n_components : int
    covariance_type : {"full", "tied", "diag", "spherical"}
    tol : float or "auto"
        Stop once an iteration gains less log-likelihood per row than this. "auto" estimates all
        that is left to gain, and stops below 1e-6 on small data to 1e-4 on large. With 0, all
        `max_iter` iterations are plain EM's.
    reg_covar : float, "auto" or "rounding"
        Added to each variance. "auto" follows each column's unit. "rounding" also keeps components
        from shrinking onto one value of a column that has few, such as a rating.
    max_iter : int
    n_init : int
        The number of whole runs. Each begins by trying several starts briefly.
    init_params : {"kmeans", "k-means++", "random", "random_from_data"}
        How rows are first divided among the components.
    weights_init, means_init, precisions_init : array or None
        Parts of the start, in the shapes of the fitted attributes.
    outlier_component : bool
        Add a component that is uniform over the data's bounding box. Its label is -1.
    random_state : int, RandomState, Generator or None
    warm_start : bool
        Let `fit` go on from the fitted model.
    verbose : int
        Show a progress bar.
    verbose_interval : int
        Accepted as in scikit-learn. The bar paces itself.
    backend : {"auto", "cuda", "cpu", "numpy"}
    memory_limit : int, str or None
        Bytes, or text such as "2GB". Larger data streams through in chunks.

    Attributes
    ----------
    weights_ : ndarray of shape (n_components,)
    means_ : ndarray of shape (n_components, n_features)
    covariances_, precisions_, precisions_cholesky_ : ndarray
        (n_components, n_features, n_features) if full, (n_features, n_features) if tied,
        (n_components, n_features) if diagonal, (n_components,) if spherical.
    reg_covar_ : ndarray of shape (n_features,)
        What was added to each column's variances.
    outlier_weight_ : float
        With `outlier_component`; it and `weights_` add to 1.
    outlier_bounds_ : ndarray of shape (2, n_features)
        With `outlier_component`: the box's corners.
    converged_ : bool
    n_iter_ : int
    lower_bound_, lower_bounds_ : float, list of float
        The mean log-likelihood before the last M step, and before each.
    backend_ : str
    """

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float | str = "auto",
        reg_covar: float | str = "auto",
        max_iter: int = 1000,
        n_init: int = 1,
        init_params: str = "kmeans",
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        outlier_component: bool = False,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        backend: str = "auto",
        memory_limit: int | str | None = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.outlier_component = outlier_component
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval
        self.backend = backend
        self.memory_limit = memory_limit

    def _check_parameters(self) -> None:
        super()._check_parameters()
        self._require_real("tol", also=["auto"])
        self._require_int("n_init", 1)
        self._require_int("verbose_interval", 1)
        self._require_choice("warm_start", [True, False])

    @property
    def _is_continued(self) -> bool:
        return bool(self.warm_start) and hasattr(self, "converged_")

    def _run(self, rows: Rows) -> None:
        problem, box = self._pose(rows)
        k, structure, floor, log_volume = problem
        given, rng = self._given(rows), make_generator(self.random_state)
        tol = default_tolerance(rows, structure, k) if isinstance(self.tol, str) else self.tol
        earlier: list[float] = []
        if self._is_continued:
            starts = iter([self._resumed()._replace(log_volume=log_volume or 0.0)])
            earlier = getattr(self, "_last_bounds", earlier)
        else:
            count = self.n_init if self.max_iter and given.means is None else 1
            starts = (
                first_mixture(rows, problem, self.init_params, given, rng) for _ in range(count)
            )
        with progress(self.verbose, "EM") as on_step:
            options: Any = {"max_iter": self.max_iter, "tol": tol, "earlier": earlier}
            options |= {"look_ahead": self.tol == "auto", "on_step": on_step}
            runs = (em(rows, s, structure, floor, **options) for s in starts)
            scoring: Any = {"backend": rows.backend, "n_rows": rows.n_weighted}
            score_run = partial(merit, structure=structure, floor=floor, **scoring)
            best = next(runs)
            for run in runs:
                best = max(best, run, key=score_run)
        self._record(rows.backend, best, rows.dtype, floor, box)
        self.n_iter_ = len(best.log_likelihoods)
        self._last_bounds = (earlier + best.log_likelihoods)[-_REMEMBERED_BOUNDS:]
