"""What the mixture estimators share: checking a start, the fitted attributes, and scoring."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from sklearn.base import DensityMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array

from gpukm.algorithms import mixture_start
from gpukm.algorithms.covariance import STRUCTURES, Structure, choose_floor
from gpukm.algorithms.em import Run
from gpukm.algorithms.mixture import log_likelihood, per_row
from gpukm.algorithms.mixture_start import Given, Problem
from gpukm.algorithms.sampling import make_generator
from gpukm.data.sources import Source
from gpukm.estimators.base import Estimator
from gpukm.inputs import as_source, to_host
from gpukm.linalg import diagonals, whiteners_of
from gpukm.protocols import Backend, Rows
from gpukm.protocols.mixture import Floor, Mixture, RowOutput
from gpukm.room import require_output_room, require_room

_COVARIANCE_COPIES = 8  # at the least: factors, precisions, sums and the last iterate


class MixtureModel(DensityMixin, Estimator):
    n_components: int
    covariance_type: str
    reg_covar: float | str
    max_iter: int
    init_params: str
    weights_init: Any
    means_init: Any
    precisions_init: Any
    outlier_component: bool
    random_state: Any

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the mixture. A weight of 0 drops a row; a weight of 2 counts it twice."""
        with self._fit(as_source(X), sample_weight):
            return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit, and give what `predict(X)` would."""
        with self._fit(as_source(X), sample_weight) as rows:
            return per_row(rows, self._model(), "labels")

    def predict(self, X: Any) -> Any:
        """Each row's most probable component; -1 for the outlier component."""
        return self._per_row(X, "labels")

    def predict_proba(self, X: Any) -> Any:
        """Each component's probability for each row; the outlier component's comes last."""
        self._check_fitted()
        source = as_source(X)
        require_output_room(source, len(self.means_), "probabilities")
        return self._per_row(source, "probabilities")

    def score_samples(self, X: Any) -> Any:
        """The log density at each row."""
        return self._per_row(X, "log_densities")

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log density of the rows."""
        total, n = self._log_likelihood(X, sample_weight)
        return total / n

    def bic(self, X: Any, sample_weight: Any = None) -> float:
        """The Bayesian information criterion. Smaller is better."""
        total, n = self._log_likelihood(X, sample_weight)
        return -2 * total + self._n_parameters() * math.log(n)

    def aic(self, X: Any, sample_weight: Any = None) -> float:
        """Akaike's information criterion. Smaller is better."""
        return -2 * self._log_likelihood(X, sample_weight)[0] + 2 * self._n_parameters()

    def aicc(self, X: Any, sample_weight: Any = None) -> float:
        """AIC corrected for small samples; NaN unless rows outnumber parameters by over one."""
        total, n = self._log_likelihood(X, sample_weight)
        m = self._n_parameters()
        return -2 * total + 2 * m + 2 * m * (m + 1) / (n - m - 1) if n > m + 1 else math.nan

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Random rows from the mixture and their labels, grouped by component."""
        self._check_fitted()
        if n_samples < 1:
            raise ValueError(f"Invalid value for 'n_samples': {n_samples}. It must be at least 1.")
        model, rng = self._model(prefers_covariances=True), make_generator(self.random_state)
        k, d = model.means.shape
        weights = np.append(model.weights, [model.background] if model.background else [])
        counts = rng.multinomial(n_samples, weights / weights.sum())
        parts = []
        for component, count in enumerate(counts[:k]):
            whitener = model.whiteners[component % len(model.whiteners)]
            noise = rng.standard_normal((count, d))
            gaps = noise @ np.linalg.inv(whitener.T) if whitener.ndim == 2 else noise / whitener
            parts.append(model.means[component] + gaps)
        if model.background:
            low, high = self.outlier_bounds_
            parts.append(rng.uniform(low, high, (counts[k], d)))
        return np.concatenate(parts), np.repeat([*range(k), -1][: len(counts)], counts)

    def _run(self, rows: Rows) -> None:
        """Fit, and set the fitted attributes."""
        raise NotImplementedError

    def _check_parameters(self) -> None:
        self._require_int("n_components", 1)
        self._require_choice("covariance_type", STRUCTURES)
        self._require_real("reg_covar", also=["auto", "rounding"])
        self._require_int("max_iter", 0)
        self._require_choice("init_params", mixture_start.METHODS)
        self._require_choice("outlier_component", [True, False])
        self._require_int("verbose", 0)

    @contextmanager
    def _fit(self, source: Source, sample_weight: Any) -> Iterator[Rows]:
        self._check_parameters()
        shape = self._structure.shape(self.n_components, source.n_columns)
        require_room(
            _COVARIANCE_COPIES * 8 * math.prod(shape),
            f"Covariances of shape {shape}, with their working copies,",
            "Use covariance_type='diag', or fewer columns or components.",
        )
        options = {"sample_weight": sample_weight, "continued": self._is_continued}
        points, passes = self._work_per_row(self.n_components, source), self._usual_passes(source)
        with self._fitting(source, points, passes, **options) as rows:
            self._run(rows)
            yield rows
        self._warn_of_poor_fit()

    @property
    def _is_continued(self) -> bool:
        return False

    def _usual_passes(self, source: Source) -> float:
        return min(self.max_iter + 2, 100)

    @property
    def _structure(self) -> Structure:
        return STRUCTURES[self.covariance_type]

    def _work_per_row(self, k: int, source: Source) -> int:
        """As a number of points to compare a row with."""
        return math.ceil(self._structure.work(k, source.n_columns) / (source.n_columns + 16))

    def _n_parameters(self) -> int:
        has_background = hasattr(self, "outlier_weight_")
        return self._structure.n_parameters(*np.shape(self.means_)) + has_background

    def _pose(self, rows: Rows) -> tuple[Problem, np.ndarray | None]:
        """The problem, and the outlier component's box."""
        if rows.n_weighted < max(self.n_components, 2):
            dropped = " (rows of weight 0 do not count)" * (rows.n_weighted < rows.n_rows)
            raise ValueError(
                "Expected n_samples >= n_components but got "
                f"n_components = {self.n_components}, n_samples = {rows.n_weighted}{dropped}"
                if rows.n_weighted < self.n_components
                else f"Found array with 1 sample(s){dropped} while a minimum of 2 is required."
            )
        sample, row_count = mixture_start.survey(rows)
        floor = choose_floor(sample, self.reg_covar, self._structure, row_count)
        problem = Problem(int(self.n_components), self._structure, floor)
        if not self.outlier_component:
            return problem, None
        box = mixture_start.bounding_box(rows)
        return problem._replace(log_volume=mixture_start.log_volume(box, floor)), box

    def _given(self, rows: Rows) -> Given:
        k, d, name = self.n_components, rows.n_columns, f"{self.covariance_type} precision"
        weights = _checked(self.weights_init, "weights", (k,))
        if weights is not None and (weights.min() < 0 or weights.max() > 1):
            raise ValueError(
                "The parameter 'weights' should be in the range [0, 1], but got "
                f"max value {weights.max():.5f}, min value {weights.min():.5f}"
            )
        if weights is not None and abs(weights.sum() - 1) > 1e-6:
            raise ValueError(
                "The parameter 'weights' should be normalized, but got "
                f"sum(weights) = {weights.sum():.5f}"
            )
        means = _checked(self.means_init, "means", (k, d))
        precisions = _checked(self.precisions_init, name, self._structure.public_shape(k, d))
        if precisions is None:
            return Given(weights, means)
        precisions = precisions.reshape(self._structure.shape(k, d))
        try:
            shapes = rows.backend.invert_precisions(precisions, rows.memory_limit // 8)
        except np.linalg.LinAlgError:
            wanted = "symmetric, positive-definite" if self._structure.full else "positive"
            raise ValueError(f"'{name}' should be {wanted}") from None
        return Given(weights, means, shapes)

    def _record(
        self, backend: Backend, run: Run, dtype: np.dtype, floor: Floor, box: np.ndarray | None
    ) -> None:
        model = run.model
        arrays = backend.export_covariances(model, dtype)
        if np.isinf(diagonals(arrays[0])).any():
            raise ValueError(f"X is too widely spread for a covariance in {dtype}. Rescale it.")
        self.weights_ = model.weights.astype(dtype)
        self.means_ = backend.download(model.means).astype(dtype)
        shape = self._structure.public_shape(*model.means.shape)
        self.covariances_, self.precisions_cholesky_, self.precisions_ = (
            array.reshape(shape) for array in arrays
        )
        self.reg_covar_ = floor.absolute
        self.converged_, self.lower_bounds_ = run.converged, run.log_likelihoods
        self.lower_bound_ = run.log_likelihoods[-1] if run.log_likelihoods else -np.inf
        if box is None:
            self.__dict__.pop("outlier_weight_", None)
            self.__dict__.pop("outlier_bounds_", None)
        else:
            self.outlier_weight_, self.outlier_bounds_ = float(model.background), box

    def _warn_of_poor_fit(self) -> None:
        if not self.converged_ and self.max_iter > 0:
            message = (
                "Best performing initialization did not converge. Try different init parameters, "
                "or increase max_iter, tol, or check for degenerate data."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=5)
        in_use = len({mean.tobytes() for mean in self.means_[self.weights_ > 1e-15] + 0.0})
        if in_use < self.n_components and self.max_iter > 0:
            message = (
                f"Only {in_use} of n_components={self.n_components} components have rows and a "
                "mean of their own. X may have too few distinct rows."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=5)

    def validate_fitted_state(self) -> None:
        if not (hasattr(self, "means_") or hasattr(self, "n_features_in_")):
            return
        self._require_choice("covariance_type", STRUCTURES)
        k, d = self._validate_array("means_", (None, getattr(self, "n_features_in_", None))).shape
        names = [name for name in ("covariances_", "precisions_cholesky_") if hasattr(self, name)]
        try:
            self._validate_array("weights_", (k,))
            for name in names or ["covariances_"]:
                self._validate_array(name, self._structure.public_shape(k, d))
        except ValueError as error:
            raise ValueError(
                f"The fitted attributes are not those of a {self.covariance_type!r} mixture of "
                f"{k} components. Fit it afresh. {error}"
            ) from None
        if hasattr(self, "outlier_weight_"):
            self._validate_array("outlier_weight_", ())
            self._validate_array("outlier_bounds_", (2, d))
            self._validate_array("reg_covar_", (d,))

    def _model(self, *, prefers_covariances: bool = False) -> Mixture:
        """Read from the public attributes, which a user may have set.

        Of `precisions_cholesky_` and `covariances_`, one is enough. As in scikit-learn, scoring
        prefers the first and sampling the second.
        """
        self.validate_fitted_state()
        weights, means = np.asarray(self.weights_, float), np.asarray(self.means_, float)
        shape, covariances = (
            self._structure.shape(*means.shape),
            getattr(self, "covariances_", None),
        )
        if covariances is not None:
            covariances = np.array(covariances, float).reshape(shape)
        has_factors = hasattr(self, "precisions_cholesky_")
        if covariances is not None and (prefers_covariances or not has_factors):
            whiteners = whiteners_of(covariances, repair=True)
        else:
            whiteners = np.asarray(self.precisions_cholesky_, float).reshape(shape)
            if self._structure.full:
                whiteners = whiteners.mT
            if self._structure.full and np.triu(whiteners, 1).any():
                # Any root of the precision defines the same density.
                triangles = np.linalg.qr(whiteners[:, ::-1, ::-1]).R[:, ::-1, ::-1]
                whiteners = triangles * np.sign(diagonals(triangles))[:, :, None]
        whiteners = np.ascontiguousarray(whiteners)
        model = Mixture(
            weights, means, whiteners if covariances is None else covariances, whiteners
        )
        if not hasattr(self, "outlier_weight_"):
            return model
        volume = mixture_start.log_volume(self.outlier_bounds_, Floor(self.reg_covar_, 0))
        return model._replace(background=self.outlier_weight_, log_volume=volume)

    def _resumed(self) -> Mixture:
        """The fitted model, to go on from."""
        model = self._model()
        if (
            len(model.means) != self.n_components
            or bool(model.background) != self.outlier_component
        ):
            raise ValueError(
                "n_components and outlier_component cannot change while a fit is continued."
            )
        return model

    @contextmanager
    def _opened(self, X: Any, sample_weight: Any = None) -> Iterator[tuple[Rows, Mixture]]:
        self._check_fitted()
        source, model = as_source(X), self._model()
        points = self._work_per_row(len(model.means), source)
        with self._scoring(source, points, sample_weight=sample_weight) as rows:
            if rows.n_columns != model.means.shape[1]:
                raise ValueError(
                    f"X has {rows.n_columns} features, but means_ is {model.means.shape}."
                )
            yield rows, model

    def _per_row(self, X: Any, kind: RowOutput) -> Any:
        with self._opened(X) as (rows, model):
            return per_row(rows, model, kind)

    def _log_likelihood(self, X: Any, sample_weight: Any) -> tuple[float, float]:
        """The total, and the rows' weight."""
        with self._opened(X, sample_weight) as (rows, model):
            return log_likelihood(rows, model) * rows.total_weight, rows.total_weight


def _checked(value: Any, name: str, shape: tuple[int, ...]) -> np.ndarray | None:
    if value is None:
        return None
    array = check_array(
        to_host(value), dtype=np.float64, ensure_2d=False, allow_nd=True, copy=True, input_name=name
    )
    if array.shape != shape:
        raise ValueError(
            f"The parameter '{name}' should have the shape of {shape}, but got {array.shape}"
        )
    return array
