"""The E step on strips of rows. Bound by multiply-adds: d²/2, 2d or d per row and component."""

from typing import Any

import numpy as np

from gpukm.backends.cpu.jit import inline
from gpukm.backends.cpu.mixture.strips import exp, log, strip_lanes
from gpukm.backends.cpu.simd import bits, load, splat, store, where
from gpukm.backends.cpu.vector import fma
from gpukm.protocols.mixture import AMBIGUOUS


@inline
def _gap(strip: np.ndarray, mean: np.ndarray, column: int) -> Any:
    lanes = strip_lanes(strip)
    return load(strip, column * lanes, lanes) - mean[column]


@inline
def _white_column(strip: np.ndarray, mean: np.ndarray, triangle: np.ndarray, at: int) -> Any:
    total = _gap(strip, mean, at) * triangle[at, at]
    for column in range(at):
        total = fma(_gap(strip, mean, column), triangle[at, column], total)
    return total


@inline
def _four_white_columns(strip: np.ndarray, mean: np.ndarray, triangle: np.ndarray, at: int) -> Any:
    """Columns `at` to `at + 3` of the whitened rows: the triangle's corner, then the rest."""
    first, second, third, fourth = (
        triangle[at],
        triangle[at + 1],
        triangle[at + 2],
        triangle[at + 3],
    )
    gap = _gap(strip, mean, at)
    a, b, c, d = gap * first[at], gap * second[at], gap * third[at], gap * fourth[at]
    gap = _gap(strip, mean, at + 1)
    b, c, d = fma(gap, second[at + 1], b), fma(gap, third[at + 1], c), fma(gap, fourth[at + 1], d)
    gap = _gap(strip, mean, at + 2)
    c, d = fma(gap, third[at + 2], c), fma(gap, fourth[at + 2], d)
    d = fma(_gap(strip, mean, at + 3), fourth[at + 3], d)
    for column in range(at):
        gap = _gap(strip, mean, column)
        a, b = fma(gap, first[column], a), fma(gap, second[column], b)
        c, d = fma(gap, third[column], c), fma(gap, fourth[column], d)
    return a, b, c, d


@inline
def full_distances(strip: np.ndarray, mean: np.ndarray, triangle: np.ndarray) -> Any:
    """Squared Mahalanobis distances. The odd columns go first, where the triangle is narrow."""
    total = splat(strip.dtype.type(0), strip_lanes(strip))
    for at in range(len(mean) % 4):
        white = _white_column(strip, mean, triangle, at)
        total = fma(white, white, total)
    for at in range(len(mean) % 4, len(mean), 4):
        a, b, c, d = _four_white_columns(strip, mean, triangle, at)
        total = fma(a, a, fma(b, b, fma(c, c, fma(d, d, total))))
    return total


@inline
def whiten(strip: np.ndarray, origin: np.ndarray, triangle: np.ndarray) -> None:
    """In place, so from the last column to the first."""
    lanes, odd = strip_lanes(strip), len(origin) % 4
    for at in range(len(origin) - 4, odd - 1, -4):
        a, b, c, d = _four_white_columns(strip, origin, triangle, at)
        store(strip, at * lanes, a)
        store(strip, (at + 1) * lanes, b)
        store(strip, (at + 2) * lanes, c)
        store(strip, (at + 3) * lanes, d)
    for at in range(odd - 1, -1, -1):
        store(strip, at * lanes, _white_column(strip, origin, triangle, at))


@inline
def diagonal_distances(
    strip: np.ndarray, means: np.ndarray, scales: np.ndarray, distances: np.ndarray
) -> None:
    """Squared scaled distances to all means, two at a time so that a load serves both."""
    k, d = means.shape
    lanes = strip_lanes(strip)
    for one in range(0, k, 2):
        other = min(one + 1, k - 1)
        a = b = splat(strip.dtype.type(0), lanes)
        if scales.shape[1] == 1:
            for column in range(d):
                left, right = _gap(strip, means[one], column), _gap(strip, means[other], column)
                a, b = fma(left, left, a), fma(right, right, b)
            a, b = a * scales[one, 0] * scales[one, 0], b * scales[other, 0] * scales[other, 0]
        else:
            for column in range(d):
                left = _gap(strip, means[one], column) * scales[one, column]
                right = _gap(strip, means[other], column) * scales[other, column]
                a, b = fma(left, left, a), fma(right, right, b)
        store(distances, one * lanes, a)
        store(distances, other * lanes, b)


@inline
def largest_density(shares: np.ndarray, log_scales: np.ndarray, log_background: float) -> Any:
    """Each row's largest log density and its label, as a float, from squared distances."""
    lanes = strip_lanes(shares)
    top = splat(shares.dtype.type(-np.inf), lanes)
    label = splat(shares.dtype.type(0), lanes)
    for component in range(len(log_scales)):
        value = fma(load(shares, component * lanes, lanes), -0.5, log_scales[component])
        label = where(value > top, component, label)
        top = max(value, top)
    return max(top, log_background), where(top < log_background, -1, label)


@inline
def find_certain_labels(shares: np.ndarray, score_bounds: np.ndarray) -> Any:
    """Return each row's label as a float, or AMBIGUOUS unless its lower bound exceeds all other
    upper bounds. `shares` are squared distances; an overflow makes the row ambiguous.
    """
    lanes = strip_lanes(shares)
    max_upper = splat(score_bounds[-1, 0], lanes)
    max_lower = splat(score_bounds[-1, 2], lanes)
    second_upper = splat(shares.dtype.type(-np.inf), lanes)
    label = splat(shares.dtype.type(-1), lanes)
    total = splat(shares.dtype.type(0), lanes)
    for component in range(len(score_bounds) - 1):
        distance = load(shares, component * lanes, lanes)
        upper = fma(distance, score_bounds[component, 1], score_bounds[component, 0])
        lower = fma(distance, score_bounds[component, 3], score_bounds[component, 2])
        label = where(upper > max_upper, component, label)
        second_upper = max(second_upper, min(upper, max_upper))
        max_upper = max(upper, max_upper)
        max_lower = max(lower, max_lower)
        total += distance
    return where(max_lower > second_upper, where(total < np.inf, label, AMBIGUOUS), AMBIGUOUS)


@inline
def exponentiate(
    shares: np.ndarray,
    top: Any,
    log_scales: np.ndarray,
    log_cutoffs: np.ndarray,
    log_background: float,
    survivors: np.ndarray,
) -> Any:
    """Turn squared distances into densities over the largest, and mark in `survivors` the lanes
    that are not cut off to 0. Gives the log density, the background's share and the sum of all.
    """
    lanes = strip_lanes(shares)
    below = log_background - top
    total = background = where(below > log_cutoffs[-1], exp(below), 0)
    for component in range(len(log_scales)):
        below = fma(load(shares, component * lanes, lanes), -0.5, log_scales[component]) - top
        counts = below > log_cutoffs[component]
        survivors[component] = bits(counts)
        share = splat(shares.dtype.type(0), lanes)
        if survivors[component]:
            share = where(counts, exp(below), 0)
            total += share
        store(shares, component * lanes, share)
    return top + log(total), background, total
