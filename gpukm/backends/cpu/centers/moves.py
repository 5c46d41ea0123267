"""The centre update."""

import math

import numpy as np

from gpukm.backends.cpu.centers.exact import squared_distance
from gpukm.backends.cpu.jit import kernel


@kernel
def move(
    centers: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    behind: np.ndarray,
    single: bool,
    unit_length: bool,
    moved: np.ndarray,
) -> float:
    """Fill `moved`, rounded to float32 if `single`, and return the gain."""
    k, d = centers.shape
    gain = 0.0
    for center in range(k):
        weight = behind[center] if behind[center] > 0 else 1.0
        for column in range(d):
            moved[center, column] = centers[center, column] + offsets[center, column] / weight
        if unit_length:
            length = 0.0
            for column in range(d):
                length += moved[center, column] ** 2
            stays, length = length == 0 or behind[center] == 0, math.sqrt(length)
            for column in range(d):
                scaled = moved[center, column] / length
                moved[center, column] = centers[center, column] if stays else scaled
        if single:
            for column in range(d):
                moved[center, column] = np.float32(moved[center, column])
        gain += weights[center] * squared_distance(moved, center, centers, center)
    return gain


@kernel
def squared_moves(old: np.ndarray, new: np.ndarray, moves: np.ndarray, gaps: np.ndarray) -> None:
    """How far each centre has moved and, for scale, how far it is from the next one."""
    for center in range(len(new)):
        moves[center] = squared_distance(new, center, old, center)
        gaps[center] = squared_distance(new, center, new, (center + 1) % len(new))
