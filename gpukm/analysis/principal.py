"""The principal axes of the coordinates, which the CCC and the biplot share."""

from typing import NamedTuple

import numpy as np

from gpukm.algorithms.criteria import measure_spread
from gpukm.analysis.cases import Cases
from gpukm.protocols import Rows


class Axes(NamedTuple):
    mean: np.ndarray  # (coordinates,)
    squares: np.ndarray  # the sum of squares along each axis, descending
    loadings: np.ndarray  # (coordinates, 2) of the first two; a lone column's second is zeros


def principal_axes(cases: Cases, rows: Rows) -> Axes:
    is_wide = cases.n_columns > cases.n_rows  # the scatter matrix would then outgrow the data
    _, [mean], [scatter] = measure_spread(rows, full=not is_wide)
    if is_wide:
        roots = 1 if cases.weights is None else np.sqrt(cases.weights)[:, None]
        gaps = (cases.encode(slice(None)) - mean) * roots
        directions, lengths, _ = np.linalg.svd(gaps.T, full_matrices=False)
        squares = lengths**2
    else:
        ascending, directions = np.linalg.eigh(scatter)
        squares, directions = np.maximum(ascending[::-1], 0), directions[:, ::-1]
    loadings = np.pad(directions[:, :2], [(0, 0), (0, int(len(squares) == 1))])
    signs = np.sign(loadings[np.abs(loadings).argmax(axis=0), [0, 1]])
    return Axes(mean, squares, loadings * signs)
