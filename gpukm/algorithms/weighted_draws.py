"""Drawing rows by mass, with a result that does not depend on how the rows are chunked.

A row's mass is its weight or, given centers, `weight * (squared distance + mean squared distance)`.
Each uniform picks the row at which the running sum of all masses passes that fraction of their
total. Rows in one chunk are searched by the backend. Otherwise each pass sums the masses of cells
of consecutive rows, and the next pass divides only the cells that were picked.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpukm.protocols import Array, Backend, Chunk, Rows
from gpukm.protocols.centers import Draw

_MIN_CELL_COUNT, _MAX_CELL_COUNT = 1 << 15, 1 << 22
_BYTES_PER_CELL = 64
_MIN_FAN_OUT_BITS = 4


class _Cells(NamedTuple):
    """Ranges of 2**range_bits rows from each of `starts`, divided into cells of 2**cell_bits."""

    starts: np.ndarray
    range_bits: int
    cell_bits: int

    @property
    def fan_out(self) -> int:
        return 1 << (self.range_bits - self.cell_bits)


def draw_by_mass(rows: Rows, uniforms: np.ndarray, centers: Array | None = None) -> Draw:
    """Return, on the host, a row for each of the ascending `uniforms` and its importance weight."""
    max_cell_count = min(
        max(rows.memory_limit // _BYTES_PER_CELL, _MIN_CELL_COUNT), _MAX_CELL_COUNT
    )
    starts, range_bits = np.zeros(1, np.int64), (rows.n_rows - 1).bit_length()
    ranges, fractions = np.zeros(len(uniforms), np.int64), uniforms
    floor = total = 0.0
    while True:
        fan_out_bits = max((max_cell_count // len(starts)).bit_length() - 1, _MIN_FAN_OUT_BITS)
        cells = _Cells(starts, range_bits, max(range_bits - fan_out_bits, 0))
        step = partial(_draw_or_sum_cells, rows.n_rows, uniforms, centers, cells)
        parts: Any = rows.reduce(step, _join_lists)
        if isinstance(parts, Draw):
            return parts
        weights, costs = sums = np.zeros((2, len(starts) * cells.fan_out))
        for first_cell, part in parts:
            sums[:, first_cell : first_cell + part.shape[1]] += part
        if not total:
            floor = costs.sum() / weights.sum() or 1.0
            total = costs.sum() + floor * weights.sum()
        masses = costs + floor * weights
        picked, fractions = _search_cells(masses, ranges * cells.fan_out, cells.fan_out, fractions)
        picked_starts = starts[picked // cells.fan_out] + (
            picked % cells.fan_out << cells.cell_bits
        )
        if cells.cell_bits == 0:
            return Draw(picked_starts, total * weights[picked] / masses[picked])
        starts, ranges = np.unique(picked_starts, return_inverse=True)
        range_bits = cells.cell_bits


def _join_lists(_: Backend, left: Any, right: Any) -> Any:
    return left + right


def _search_cells(
    masses: np.ndarray, first_cells: np.ndarray, cell_count: int, fractions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the cell at each fraction of a range's mass, and the fraction within that cell."""
    running = np.concatenate([[0], masses.cumsum()])
    low, high = running[first_cells], running[first_cells + cell_count]
    targets = np.minimum(low + fractions * (high - low), np.nextafter(high, 0))
    picked = running.searchsorted(targets, "right") - 1
    return picked, (targets - running[picked]) / masses[picked]


def _draw_or_sum_cells(
    row_count: int,
    uniforms: np.ndarray,
    centers: Array | None,
    cells: _Cells,
    backend: Backend,
    chunk: Chunk,
) -> Draw | list[tuple[int, np.ndarray]]:
    if chunk.n_rows < row_count:
        return _sum_cells(centers, cells, backend, chunk)
    if centers is None:
        drawn = backend.draw_rows(chunk, uniforms)
    else:
        nearest = backend.nearest(chunk, centers, distances=True, cost=True)
        weight = row_count if chunk.weights is None else backend.download(chunk.weights).sum()
        mean_cost = backend.download(nearest.cost)[0] / weight
        drawn = backend.draw_rows(chunk, uniforms, nearest.distances, mean_cost)
    return Draw(*map(backend.download, drawn))


def _sum_cells(
    centers: Array | None, cells: _Cells, backend: Backend, chunk: Chunk
) -> list[tuple[int, np.ndarray]]:
    """Return the first cell that the chunk touches, with the (2, cell count) weights and costs."""
    range_starts = cells.starts - chunk.start
    starts, stops = np.clip([range_starts, range_starts + (1 << cells.range_bits)], 0, chunk.n_rows)
    lengths = stops - starts
    if not lengths.any():
        return []
    positions = np.arange(lengths.sum())
    indices = positions + np.repeat(stops - lengths.cumsum(), lengths)
    # The offset that a row would have if all ranges lay end to end.
    range_offsets = (np.arange(len(starts)) << cells.range_bits) - range_starts
    cell_indices = (indices + np.repeat(range_offsets, lengths)) >> cells.cell_bits
    part = chunk if len(indices) == chunk.n_rows else backend.take(chunk, indices)
    weights = np.ones(part.n_rows) if part.weights is None else backend.download(part.weights)
    costs = np.zeros(part.n_rows)
    if centers is not None:
        costs = weights * backend.download(backend.nearest(part, centers, distances=True).distances)
    boundaries = np.flatnonzero(np.diff(cell_indices, prepend=-1))
    return [(int(cell_indices[0]), np.add.reduceat([weights, costs], boundaries, axis=1))]
