"""Batch training of a self-organising map, and how well a map fits."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree
from sklearn.utils.extmath import randomized_svd

from gpukm.algorithms.sampling import gather, host_weights, rows_in_budget, uniform_sample
from gpukm.linalg import limit_blas_threads
from gpukm.protocols import Array, Backend, Chunk, Rows
from gpukm.protocols.centers import Nearest

_START_SPAN = 2.5  # standard deviations
_START_VALUES, _START_ROWS = 1 << 18, 1024  # of the sample that gives the principal components
_NEIGHBOUR_REACH = 1.5  # past a square's diagonal, short of a hexagon's second ring
_DISTANCES_AT_ONCE = 1 << 21
_KERNEL_VALUES_AT_ONCE = 1 << 16
_MOST_SHRINKS = 8
_REVIVING_RADIUS, _REVIVING_STEP = 0.5, 0.1  # on the grid; of the neighbour's own spread
_LEAST_PULL = 1e-250  # of the total weight; less has lost digits to underflow


class Lattice(NamedTuple):
    """Node i stands at `(ys[rows[i]], xs[columns[i]])`, one unit from its nearest neighbours."""

    ys: np.ndarray
    xs: np.ndarray
    rows: np.ndarray
    columns: np.ndarray

    @property
    def positions(self) -> np.ndarray:
        return np.column_stack([self.ys[self.rows], self.xs[self.columns]])

    def smooth(self, values: np.ndarray, radius: float) -> np.ndarray:
        """Sum the nodes' (k, d) values under a Gaussian about each node, one axis at a time."""
        plane = np.zeros((len(self.ys), len(self.xs), values.shape[1]))
        plane[self.rows, self.columns] = values
        plane = _smooth_first_axis(plane, self.ys, radius)
        return _smooth_first_axis(plane.swapaxes(0, 1), self.xs, radius)[self.columns, self.rows]


def _smooth_first_axis(plane: np.ndarray, positions: np.ndarray, radius: float) -> np.ndarray:
    """Apply the Gaussian along axis 0, holding a bounded part of its matrix at a time."""
    smoothed, step = np.empty(plane.shape), max(1, _KERNEL_VALUES_AT_ONCE // len(positions))
    for start in range(0, len(positions), step):
        kernel = np.exp(-0.5 * ((positions[start : start + step, None] - positions) / radius) ** 2)
        np.einsum("yi,ijd->yjd", kernel, plane, out=smoothed[start : start + step])
    return smoothed


def make_lattice(height: int, width: int, *, hexagonal: bool) -> Lattice:
    """Nodes in row order. In a hexagonal grid, odd rows are shifted half a unit to the right."""
    rows, columns = np.divmod(np.arange(height * width), width)
    if not hexagonal:
        return Lattice(np.arange(float(height)), np.arange(float(width)), rows, columns)
    ys, xs = np.arange(height) * np.sqrt(0.75), np.arange(2 * width) / 2
    return Lattice(ys, xs, rows, 2 * columns + rows % 2)


def principal_start(rows: Rows, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Nodes on the plane of the first two principal components, the longer side along the first."""
    size = min(max(_START_VALUES // rows.n_columns, _START_ROWS), max(rows_in_budget(rows), 64))
    chunk = gather(rows, uniform_sample(rows, size, rng))
    weights = host_weights(rows.backend, chunk)
    sample = rows.backend.download_rows(chunk).astype(np.float64)
    shares = weights / weights.sum()
    mean = np.einsum("i,ij", shares, sample)
    with limit_blas_threads(max(sample.shape)):
        _, deviations, axes = randomized_svd(
            (sample - mean) * np.sqrt(shares)[:, None], 2, n_iter=4, transpose=False, random_state=0
        )
    axes *= np.sign(axes[np.arange(len(axes)), np.abs(axes).argmax(axis=1)])[:, None]
    halves = np.ptp(positions, axis=0) / 2
    steps = (positions - positions.min(axis=0) - halves) / np.where(halves > 0, halves, 1)
    steps = steps[:, np.argsort(-halves, kind="stable")[: len(axes)]]
    return mean + np.einsum("ij,j,jk->ik", _START_SPAN * steps, deviations, axes)


def train(
    rows: Rows, nodes: np.ndarray, lattice: Lattice, radii: np.ndarray, on_step: Callable[[], Any]
) -> np.ndarray:
    """For each radius, move every node to the mean of all rows, weighted by grid distance."""
    for index, radius in enumerate(radii, start=1):
        nodes, weights, offsets = _assign(rows, nodes)
        revives = radius < _REVIVING_RADIUS and index < len(radii) and not weights.all()
        costs = _costs(rows, nodes) if revives else None
        origin = nodes[weights.argmax()]  # far from 0, sums about 0 would lose the map's detail
        own = np.column_stack([weights, offsets + weights[:, None] * (nodes - origin)])
        shared = lattice.smooth(own / rows.total_weight, radius)
        pulled = shared[:, :1] > _LEAST_PULL
        moved = origin + shared[:, 1:] / np.where(pulled, shared[:, :1], 1)
        nodes = np.where(pulled, moved, nodes)
        if costs is not None:
            _revive(nodes, weights, costs, lattice.positions)
        nodes = nodes.astype(rows.dtype).astype(np.float64)
        on_step()
    return nodes


def quantization_error(rows: Rows, nodes: np.ndarray) -> float:
    def distances(backend: Backend, chunk: Chunk) -> np.ndarray:
        return np.sqrt(backend.download(backend.nearest(chunk, nodes, distances=True).distances))

    return _mean(rows, distances)


def topographic_error(rows: Rows, nodes: np.ndarray, positions: np.ndarray) -> float:
    step = max(1, min(_DISTANCES_AT_ONCE, rows.memory_limit // 64) // (len(nodes) + rows.n_columns))

    def apart(backend: Backend, chunk: Chunk) -> np.ndarray:
        parts, points = [], backend.upload(nodes)
        for start in range(0, chunk.n_rows, step):
            part = backend.take(chunk, np.arange(start, min(start + step, chunk.n_rows)))
            distances = backend.download(backend.distances(part, points))
            best = distances.argmin(axis=1)
            distances[np.arange(len(best)), best] = np.inf
            gaps = positions.take(best, axis=0) - positions.take(distances.argmin(axis=1), axis=0)
            parts.append(np.einsum("ij,ij->i", gaps, gaps) > _NEIGHBOUR_REACH**2)
        return np.concatenate(parts)

    return _mean(rows, apart)


def _assign(rows: Rows, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The nodes, and the weights and offsets of their rows.

    If one node won every row, all would move to the same mean and never part again. So the map is
    first shrunk about that mean until the rows reach a second node.
    """
    for shrinks_left in range(_MOST_SHRINKS, -1, -1):
        sums = rows.reduce(partial(_sums, nodes))
        weights, offsets = map(rows.backend.download, (sums.weights, sums.offsets))
        if np.count_nonzero(weights) > 1 or not shrinks_left or not np.ptp(nodes, axis=0).any():
            break
        best = weights.argmax()
        nodes = nodes[best] + offsets[best] / weights[best] + (nodes - nodes[best]) / 2
    return nodes, weights, offsets


def _costs(rows: Rows, nodes: np.ndarray) -> np.ndarray:
    def step(backend: Backend, chunk: Chunk) -> Array:
        labels = backend.nearest(chunk, nodes, labels=True).labels
        return backend.moments(chunk, labels, nodes).scatter

    return rows.backend.download(rows.reduce(step)).sum(axis=1)


def _revive(nodes: np.ndarray, weights: np.ndarray, costs: np.ndarray, at: np.ndarray) -> None:
    """Move empty nodes up to their costliest neighbours, to take the rows on their own side.

    Otherwise a node can stay in a gap for ever while the next one holds two groups.
    """
    pairs = KDTree(at).query_pairs(_NEIGHBOUR_REACH, output_type="ndarray")
    pairs = np.concatenate([pairs, pairs[:, ::-1]])
    pairs = pairs[(weights[pairs[:, 0]] == 0) & (costs[pairs[:, 1]] > 0)]
    for side in (0, 1):  # each node joins one pair
        pairs = pairs[np.argsort(-costs[pairs[:, 1]], kind="stable")]
        pairs = pairs[np.unique(pairs[:, side], return_index=True)[1]]
    empty, full = pairs.T
    gaps = nodes[empty] - nodes[full]
    reach = _REVIVING_STEP * np.sqrt(costs[full] / weights[full])
    shares = reach / np.maximum(np.sqrt(np.einsum("ij,ij->i", gaps, gaps)), reach)
    nodes[empty] = nodes[full] + shares[:, None] * gaps


def _sums(nodes: np.ndarray, backend: Backend, chunk: Chunk) -> Nearest:
    return backend.nearest(chunk, nodes, sums=True)


def _mean(rows: Rows, per_row: Callable[[Backend, Chunk], np.ndarray]) -> float:
    def step(backend: Backend, chunk: Chunk) -> Array:
        weights = host_weights(backend, chunk)
        return backend.upload(np.sum(per_row(backend, chunk) * weights, keepdims=True))

    return float(rows.backend.download(rows.reduce(step))[0] / rows.total_weight)
