"""Direct float64 differences: the distances that users get, and the judge of close calls."""

from typing import Any

import numpy as np

from gpukm.backends.cpu.jit import as_index, inline, kernel
from gpukm.backends.cpu.simd import DOUBLE_LANES, LANES, convert, lane_sum, load, load_first, splat
from gpukm.backends.cpu.vector import fma


@inline
def gaps(data: np.ndarray, row: int, centers: np.ndarray, center: int, column: int) -> Any:
    """`DOUBLE_LANES` columns of row minus centre, with zeros past the end."""
    d = data.shape[1]
    if d - column >= DOUBLE_LANES:
        values = convert(load(data, row * d + column, DOUBLE_LANES), np.float64)
        return values - load(centers, center * d + column, DOUBLE_LANES)
    values = convert(load_first(data, row * d + column, d - column, DOUBLE_LANES), np.float64)
    return values - load_first(centers, center * d + column, d - column, DOUBLE_LANES)


@inline
def squared_distance(data: np.ndarray, row: int, centers: np.ndarray, center: int) -> float:
    d = data.shape[1]
    whole = d - d % LANES
    total = 0.0
    if whole:
        wide = splat(0.0, LANES)
        for column in range(0, whole, LANES):
            values = convert(load(data, row * d + column, LANES), np.float64)
            gap = values - load(centers, center * d + column, LANES)
            wide = fma(gap, gap, wide)
        total = lane_sum(wide)
    for column in range(whole, d, DOUBLE_LANES):
        rest = gaps(data, row, centers, center, column)
        total += lane_sum(rest * rest)
    return total


@kernel
def recheck(
    data: np.ndarray, row: int, centers: np.ndarray, candidates: np.ndarray, count: int
) -> int:
    """The label that the numerical contract gives, which must be among the candidates."""
    best, second, winner = np.inf, np.inf, 0
    for index in range(count):
        value = squared_distance(data, row, centers, as_index(candidates[index]))
        second = min(second, max(best, value))
        if value < best:
            best, winner = value, candidates[index]
    close = best * (1 + (data.shape[1] + 8) * 2.0**-50) + 1e-300
    if second > close:
        return winner
    best = np.inf  # so close that the order of the additions matters
    for index in range(count):
        center, value = as_index(candidates[index]), 0.0
        if squared_distance(data, row, centers, center) <= close:
            for column in range(data.shape[1]):
                gap = data[row, column] - centers[center, column]
                value += gap * gap
            if value < best or (value == best and center < winner):
                best, winner = value, center
    return winner


@kernel
def own_distances(
    data: np.ndarray, centers: np.ndarray, labels: np.ndarray, result: np.ndarray
) -> None:
    for row in range(len(data)):
        result[row] = squared_distance(data, row, centers, as_index(labels[row]))
