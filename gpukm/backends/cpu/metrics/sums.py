"""Summing distances by cluster, for both sides of each pair."""

from typing import Any

import numpy as np

from gpukm.backends.cpu import simd
from gpukm.backends.cpu.jit import inline, kernel
from gpukm.backends.cpu.metrics import products, tiles
from gpukm.backends.cpu.simd import lanes_of, load, load_first, store


@inline
def _add_down(block: np.ndarray, labels: np.ndarray, count: int, sums: Any, point: int) -> None:
    """Add each row of distances to its cluster's sums for `count` points."""
    lanes = lanes_of(block)
    top = 0
    while top < len(labels):
        bottom = top + 1
        while bottom < len(labels) and labels[bottom] == labels[top]:
            bottom += 1
        at = labels[top] * sums.shape[1] + point
        for done in range(0, count, lanes):
            total = load(block, top * block.shape[1] + done, lanes)
            for index in range(top + 1, bottom):
                total += load(block, index * block.shape[1] + done, lanes)
            store(sums, at + done, simd.convert(total, sums) + load(sums, at + done, lanes))
        top = bottom


@inline
def _add_across(block: np.ndarray, labels: np.ndarray, height: int, sums: Any, row: int) -> None:
    """Add each column of distances to its cluster's sums for `height` rows."""
    lanes = lanes_of(block)
    left = 0
    while left < len(labels):
        right = len(labels) if labels[-1] == labels[left] else left + 1
        while right < len(labels) and labels[right] == labels[left]:
            right += 1
        whole = right - (right - left) % lanes
        for index in range(height):
            start = index * block.shape[1]
            total = load_first(block, start + whole, right - whole, lanes)
            for done in range(left, whole, lanes):
                total += load(block, start + done, lanes)
            sums[labels[left], row + index] += simd.lane_sum(total)
        left = right


@kernel
def add_distances(
    rows: np.ndarray,
    row_labels: np.ndarray,
    point_sums: np.ndarray,
    points: np.ndarray,
    point_labels: np.ndarray,
    row_sums: np.ndarray,
    metric: int,
    panels: np.ndarray,
    centered: products.Centered,
    block: np.ndarray,
) -> None:
    """Sum distances by ascending labels, through a `block` that stays in the first-level cache.

    `point_sums` is padded to whole vectors. Without `point_labels`, `row_sums` is left alone.
    """
    for point in range(0, len(points), block.shape[1]):
        count = min(block.shape[1], len(points) - point)
        tiles.pack(points, point, count, panels)
        group = points[point : point + count]
        by_products = products.center_panels(group, panels, centered)
        for row in range(0, len(rows), len(block)):
            height = min(len(block), len(rows) - row)
            some, corner = rows[row : row + height], np.intp(0)
            if by_products:
                products.fill(some, group, panels, centered, metric, block, corner)
            else:
                tiles.fill(some, panels, count, metric, block, corner)
            _add_down(block, row_labels[row : row + height], count, point_sums, point)
            _add_across(block, point_labels[point : point + count], height, row_sums, row)
