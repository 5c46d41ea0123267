"""The four covariance structures and their floor.

Covariances are held in the shapes that `Gaussians` gives whiteners: (k, d, d), (1, d, d), (k, d)
or (k, 1). Only `Structure` knows scikit-learn's.
"""

from typing import NamedTuple

import numpy as np

from gpukm.linalg import limit_blas_threads
from gpukm.protocols.mixture import Floor

_SHARE_OF_RESOLUTION = 1e-6
_ROWS_PER_LEVEL = 8  # from this many rows per distinct value, a column is coarsely rounded
_LOW_CARDINALITY, _ROWS_PER_LOW_CARDINALITY_LEVEL = 15, 5
_SHARE_OF_ROUNDING = 0.25  # at a deviation of half a step, components on adjacent values merge
_RELATIVE_FLOOR = {4: 4e-6, 8: 1e-10}  # by bytes: above what rounding leaves in a scatter matrix
_DEPENDENT_FLOOR = {4: 2e-5, 8: 2e-8}  # by bytes: of a dependent column's squared length
_ROUNDING_MARGIN = 1e-4  # an exact dependency lies this far below the relative floor
_MIN_DEPENDENCY_LOADING = 1e-6
_MAX_DEPENDENCY_COLUMNS = 256
_SAFE_SPREADS = {4: (1e-15, 1e17), 8: (1e-140, np.inf)}  # variances and precisions stay in range


class Structure(NamedTuple):
    full: bool = False  # has correlations
    tied: bool = False  # one for all components
    spherical: bool = False  # one variance for all columns

    def shape(self, k: int, d: int) -> tuple[int, ...]:
        return (1 if self.tied else k, 1 if self.spherical else d) + (d,) * self.full

    def public_shape(self, k: int, d: int) -> tuple[int, ...]:
        return self.shape(k, d)[self.tied : 1 if self.spherical else None]

    def n_parameters(self, k: int, d: int) -> int:
        """Of a mixture: weights, means and covariances."""
        count, width = self.shape(k, d)[:2]
        return k - 1 + k * d + count * (d * (d + 1) // 2 if self.full else width)

    def work(self, k: int, d: int) -> float:
        """Roughly the multiply-adds of an EM iteration, per row."""
        triangles = (2 if self.tied else k + 2) if self.full else 0
        return k * (2 * d + 32) + triangles * d * d / 2

    def fewest_rows(self, d: int) -> int:
        """Below this many rows, a component's covariance is mostly noise."""
        return 50 + (d if self.full and not self.tied else 0)


STRUCTURES = {
    "full": Structure(full=True),
    "tied": Structure(full=True, tied=True),
    "diag": Structure(),
    "spherical": Structure(spherical=True),
}


def fixed_floor(d: int, reg_covar: float) -> Floor:
    return Floor(np.full(d, float(reg_covar)), 2 * np.finfo(np.float64).eps)


def choose_floor(
    sample: np.ndarray, reg_covar: float | str, structure: Structure, row_count: float
) -> Floor:
    """The automatic floor is a millionth of the squared usual step between a column's values.

    That follows the column's unit but, unlike its variance, not how far apart its clusters lie.
    `row_count` is the number of rows that `sample` stands for, counting repeats.
    """
    d, size = sample.shape[1], sample.dtype.itemsize
    spreads = np.subtract(sample.max(axis=0), sample.min(axis=0), dtype=float)
    is_varying = _find_varying_columns(spreads, sample.dtype)
    if not isinstance(reg_covar, str):
        return fixed_floor(d, reg_covar)
    ordered = np.sort(sample.T, axis=1).astype(np.float64)
    steps = np.sort(np.diff(ordered, prepend=ordered[:, :1]), axis=1)
    n_positive = np.count_nonzero(steps, axis=1)
    resolution = steps[np.arange(d), -1 - n_positive // 2]
    resolution[~is_varying] = resolution[is_varying].min() if is_varying.any() else 1
    absolute = _SHARE_OF_RESOLUTION * resolution**2
    if reg_covar == "rounding":
        max_level_count = max(
            row_count // _ROWS_PER_LEVEL,
            min(_LOW_CARDINALITY, row_count // _ROWS_PER_LOW_CARDINALITY_LEVEL),
        )
        coarse = is_varying & (n_positive < max_level_count)
        rounding = _SHARE_OF_ROUNDING * steps[coarse, -n_positive[coarse]] ** 2
        absolute[coarse] = np.maximum(absolute[coarse], rounding)
    if structure.full:
        # Across a dependency the floor is all the variance there is. If the relative floor set it,
        # narrow components would gain likelihood for nothing.
        is_dependent = is_varying.copy()
        is_dependent[is_varying] = _find_dependent_columns(
            sample[:, is_varying] / resolution[is_varying], _RELATIVE_FLOOR[size]
        )
        filled_lengths = resolution * n_positive * is_dependent  # the range without its gaps
        absolute = np.maximum(absolute, _DEPENDENT_FLOOR[size] * filled_lengths**2)
    absolute = np.maximum(absolute, 16 * np.finfo(sample.dtype).tiny)
    return Floor(absolute, _RELATIVE_FLOOR[size], resolution)


def _find_dependent_columns(sample: np.ndarray, tolerance: float) -> np.ndarray:
    """Return a mask of the columns that take part in an exact linear dependency.

    The test is on the directions between rows. In a covariance matrix, one far row or a few far
    clusters would look like a dependency.
    """
    n, d = sample.shape
    if not 1 < d <= min(n // 2, _MAX_DEPENDENCY_COLUMNS):
        return np.zeros(d, bool)
    differences = np.diff(sample, axis=0)
    directions = differences / np.maximum(abs(differences).max(axis=1, keepdims=True), 1)
    directions /= np.linalg.norm(directions, axis=0)
    with limit_blas_threads(d):
        eigenvalues, eigenvectors = np.linalg.eigh(directions.T @ directions)
    null_space = eigenvectors[:, eigenvalues < tolerance * _ROUNDING_MARGIN]
    return np.asarray((null_space**2).sum(axis=1) > _MIN_DEPENDENCY_LOADING)


def _find_varying_columns(spreads: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A column too narrow for `dtype` counts as constant, unless no other column varies."""
    low, high = _SAFE_SPREADS[dtype.itemsize]
    is_varying = spreads >= low
    unsafe = np.flatnonzero(spreads > high if is_varying.any() else spreads > 0)
    if len(unsafe):
        raise ValueError(
            f"Column {unsafe[0]} of X spans {spreads[unsafe[0]]:.3g}, so {dtype} cannot hold its "
            f"variance and precision. Rescale it{', or pass float64' * (dtype == np.float32)}."
        )
    return is_varying
