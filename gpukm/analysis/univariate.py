"""Weighted statistics of one column."""

from typing import Any

import numpy as np


def observed(values: np.ndarray, *beside: np.ndarray | None) -> list[Any]:
    """A column's present values in float64, and the same rows of each array `beside` it."""
    rows = ~missing if (missing := np.isnan(values)).any() else slice(None)
    others = [None if array is None else array[rows] for array in beside]
    return [values[rows].astype(np.float64, copy=False), *others]


def moments(values: np.ndarray, weights: np.ndarray | None, sizes: np.ndarray) -> np.ndarray:
    """(runs, 3): the weight, mean and population deviation of each run of `sizes` values.

    A constant gives exactly itself and 0, and tiny values do not vanish.
    """
    starts = sizes.cumsum() - sizes
    counts = sizes if weights is None else np.add.reduceat(weights, starts)

    def average(terms: np.ndarray) -> np.ndarray:
        return np.add.reduceat(terms if weights is None else terms * weights, starts) / counts

    gaps = values - values[starts].repeat(sizes)
    unit = max(gaps.max(initial=0), -gaps.min(initial=0)) or 1.0
    gaps /= unit
    shifts = average(gaps)
    gaps -= shifts.repeat(sizes)
    deviations = unit * np.sqrt(average(np.square(gaps, out=gaps)))
    return np.column_stack([counts, values[starts] + unit * shifts, deviations])


def quantiles(values: np.ndarray, weights: np.ndarray | None, shares: list[float]) -> np.ndarray:
    """Linear interpolation, as if each value were repeated by its weight."""
    if weights is not None:
        order = values.argsort()
        ends = weights[order].cumsum() / min(weights.mean(), 1)
    places = np.multiply(shares, len(values) - 1 if weights is None else ends[-1] - 1)
    ranks = np.floor(places) + np.array([[0], [1]])
    if weights is None:
        ranks = np.minimum(ranks, len(values) - 1).astype(np.intp)
        below, above = np.partition(values, ranks.ravel())[ranks]
    else:
        below, above = values[order.take(ends.searchsorted(ranks, "right"), mode="clip")]
    return below + (above - below) * (places - ranks[0])
