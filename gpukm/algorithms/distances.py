"""The names of metrics, and what a user's square or condensed distances must satisfy."""

import math

import numpy as np

from gpukm.protocols import MAX_MAGNITUDE, Backend
from gpukm.protocols.metrics import METRICS
from gpukm.protocols.trees import Distances

POINTS_PER_GIVEN_DISTANCE = 8  # what a given matrix costs, as a comparison with so many points

_ALIASES = {"l2": "euclidean", "l1": "manhattan", "cityblock": "manhattan"}
_ASYMMETRY = 1e-5  # of the largest distance; matrices made by products are off by rounding
_FLOAT32_ROUNDING = 100 * float(np.finfo(np.float32).eps)
_MAX_CANCELLATION = 100  # how much smaller than 1 a distance of the form 1 - similarity may be


def resolve_metric(name: object, *also: str) -> str:
    """The primitives' name for a metric, from scikit-learn's or SciPy's."""
    allowed = [*METRICS, *_ALIASES, *also]
    if not (isinstance(name, str) and name in allowed):
        raise ValueError(f"metric must be one of {', '.join(map(repr, allowed))}. Got {name!r}.")
    return _ALIASES.get(name, name)


def count_points(shape: tuple[int, ...]) -> int:
    """How many points a square or condensed matrix of this shape is about."""
    if len(shape) == 2 and shape[0] == shape[1]:
        return shape[0]
    if len(shape) != 1:
        raise ValueError(f"Distance matrix should be square, got matrix of shape {shape}.")
    n = math.isqrt(2 * shape[0]) + 1
    if n * (n - 1) != 2 * shape[0]:
        raise ValueError(
            f"A condensed distance matrix has n (n - 1) / 2 values, but this one has {shape[0]}. "
            "If these are observations of one variable, reshape them with X.reshape(-1, 1)."
        )
    return n


def checked_distances(backend: Backend, distances: np.ndarray) -> Distances:
    """From C-ordered floats. A square matrix must be known to be finite."""
    n = count_points(distances.shape)
    rows, values = np.arange(n), distances.reshape(-1)
    values.flags.writeable = False
    if distances.ndim == 2:
        _check_square(backend, values.reshape(n, n))
        return Distances(values, rows * n, is_square=True)
    low, high = float(values.min()), float(values.max())
    if not (low >= -_compute_zero_tolerance(high) and high <= MAX_MAGNITUDE):
        index = values.argmin() if low < 0 else values.argmax()
        raise ValueError(
            f"Distances must lie between 0 and {MAX_MAGNITUDE:g}, but entry {index} of the "
            f"condensed matrix is {values[index]}."
        )
    return Distances(values, rows * (2 * n - 3 - rows) // 2 - 1, is_square=False)


def _compute_zero_tolerance(largest: float) -> float:
    """How far from 0 rounding may leave a distance of 0, even a small one taken from 1.

    A float64 matrix may hold distances that were computed in float32.
    """
    return _FLOAT32_ROUNDING * max(largest, min(1.0, _MAX_CANCELLATION * largest))


def _check_square(backend: Backend, matrix: np.ndarray) -> None:
    least, largest, asymmetry = backend.matrix_extremes(matrix)
    rounding = _compute_zero_tolerance(largest)
    if (diagonal := np.abs(matrix.diagonal())).max() > rounding:
        raise ValueError(
            "The precomputed distance matrix contains non-zero elements on the diagonal, "
            f"as at row {diagonal.argmax()}. Use np.fill_diagonal(X, 0)."
        )
    if least < -rounding:
        row, column = divmod(int(matrix.argmin()), len(matrix))
        raise ValueError(
            "The precomputed distance matrix has negative values, "
            f"as at row {row}, column {column}."
        )
    for row in range(len(matrix)) if asymmetry > _ASYMMETRY * largest else ():
        if (apart := abs(matrix[row] - matrix[:, row]) > _ASYMMETRY * largest).any():
            raise ValueError(
                "The precomputed distance matrix is not symmetric, "
                f"as at row {row}, column {apart.argmax()}."
            )
