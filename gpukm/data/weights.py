"""Checking the weights of rows."""

import numbers
from typing import Any

import numpy as np

from gpukm.data.sources import to_host


def check_weights(sample_weight: Any, n_rows: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    if isinstance(sample_weight, numbers.Real):
        sample_weight = np.full(n_rows, float(sample_weight))
    weights = _as_float64(sample_weight)
    require_one_per_row(weights.shape, n_rows)
    with np.errstate(over="ignore"):
        require_total(float(usable_weights(weights).sum()))
    return weights


def usable_weights(values: Any, first_row: int = 0) -> np.ndarray:
    """The weights of consecutive rows, as float64 on the host."""
    weights = _as_float64(values)
    if len(weights) and not (weights.min() >= 0 and weights.max() < np.inf):
        row = int(((weights >= 0) & (weights < np.inf)).argmin())
        raise ValueError(
            f"sample_weight must be finite and not negative, but is {weights[row]} "
            f"at row {first_row + row}."
        )
    return weights


def require_one_per_row(shape: tuple[int, ...], n_rows: int) -> None:
    if shape != (n_rows,):
        raise ValueError(f"sample_weight.shape == {shape}, expected {(n_rows,)}!")


def require_total(total: float) -> None:
    if total == 0:
        raise ValueError("Sample weights must contain at least one non-zero number.")
    if total == np.inf:
        raise ValueError("The sum of sample_weight overflows. Divide the weights by a constant.")


def _as_float64(values: Any) -> np.ndarray:
    if np.ma.isMaskedArray(values):
        return np.ma.filled(values.astype(np.float64), np.nan)
    weights = np.asarray(to_host(values))
    if weights.dtype.kind in "cmM":
        raise ValueError(f"sample_weight must hold real numbers, not {weights.dtype}.")
    return weights.astype(np.float64, copy=False)
