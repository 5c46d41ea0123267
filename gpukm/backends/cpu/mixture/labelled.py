"""Moments for given labels, wholly in float64."""

import numpy as np

from gpukm.backends.cpu.jit import kernel
from gpukm.backends.cpu.mixture.sums import (
    add_listed_offsets,
    add_listed_squares,
    add_outer_products,
)


@kernel
def add_labelled_moments(
    data: np.ndarray,
    row_weights: np.ndarray,
    labels: np.ndarray,
    means: np.ndarray,
    lists: np.ndarray,
    listed_weights: np.ndarray,
    panels: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    scatter: np.ndarray,
) -> None:
    """Empty `row_weights` are ones and empty `labels` zeros. `scatter` is (k, d or 1, d).

    A tile's rows are chained by label. `lists` is (3, at least k and a tile's length), all -1.
    """
    heads, links, rows = lists[0], lists[1], lists[2]
    for start in range(0, len(data), len(listed_weights)):
        tile = data[start : start + len(listed_weights)]
        for row in range(len(tile) - 1, -1, -1):
            label = labels[start + row] if len(labels) else 0
            links[row], heads[label] = heads[label], row
        for first in range(len(tile)):
            label = labels[start + first] if len(labels) else 0
            if heads[label] < 0:
                continue
            row, count, total = first, 0, 0.0
            while row >= 0:
                weight = row_weights[start + row] if len(row_weights) else 1.0
                rows[count], listed_weights[count] = row, weight
                row, count, total = links[row], count + 1, total + weight
            heads[label] = -1
            weights[label] += total
            listed, mean, offset = rows[:count], means[label], offsets[label]
            if scatter.shape[1] == 1:
                add_listed_squares(tile, listed, listed_weights, mean, offset, scatter[label])
            else:
                add_listed_offsets(tile, listed, listed_weights, mean, offset, panels, False)
                add_outer_products(panels, count, scatter[label])
