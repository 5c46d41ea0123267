"""Assignment, centre updates and seeding."""

import numpy as np
from scipy.spatial.distance import cdist

from gpukm.backends.host import row_blocks
from gpukm.backends.host_centers import HostCenters, Seed
from gpukm.protocols import Chunk
from gpukm.protocols.centers import Draw, Move, Nearest


def sum_by_label(values: np.ndarray, labels: np.ndarray, k: int) -> np.ndarray:
    """The (k, d) sums of the rows of `values`, added in row order."""
    d = values.shape[1]
    cells = labels.astype(np.intp, copy=False)[:, None] * d + np.arange(d)
    return np.bincount(cells.ravel(), values.ravel(), k * d).reshape(k, d)


class ReferenceCenters(HostCenters):
    def nearest(
        self,
        chunk: Chunk,
        centers: np.ndarray,
        *,
        labels: bool = False,
        distances: bool = False,
        sums: bool = False,
        cost: bool = False,
    ) -> Nearest:
        k, d = centers.shape
        assigned = np.empty(chunk.n_rows, np.int32)
        closest = np.empty(chunk.n_rows if distances else 0)
        weights, offsets, total = np.zeros(k), np.zeros((k, d)), np.zeros(1)
        for block in row_blocks(chunk.n_rows, k + d):
            rows = chunk.data[block]
            assigned[block] = winners = cdist(rows, centers, "sqeuclidean").argmin(axis=1)
            if not (distances or sums or cost):
                continue
            row_weights = None if chunk.weights is None else chunk.weights[block]
            gaps = rows - centers.take(winners, axis=0)
            weighted = gaps if row_weights is None else gaps * row_weights[:, None]
            if distances:
                closest[block] = np.einsum("ij,ij->i", gaps, gaps)
            if sums:
                weights += np.bincount(winners, row_weights, k)
                offsets += sum_by_label(weighted, winners, k)
            if cost:
                total += np.einsum("ij,ij", weighted, gaps)
        return Nearest(
            assigned if labels else None,
            closest if distances else None,
            weights if sums else None,
            offsets if sums else None,
            total if cost else None,
        )

    def move_centers(
        self,
        centers: np.ndarray,
        sums: Nearest,
        dtype: np.dtype,
        *,
        seen: np.ndarray | None = None,
        keep: float = 1.0,
        unit_length: bool = False,
    ) -> Move:
        behind = sums.weights if seen is None else keep * seen + sums.weights
        moved = centers + sums.offsets / np.where(behind > 0, behind, 1)[:, None]
        if unit_length:
            lengths = np.linalg.norm(moved, axis=1, keepdims=True)
            moves = (lengths > 0) & (behind > 0)[:, None]
            moved = np.divide(moved, lengths, out=centers.copy(), where=moves)
        moved = moved.astype(dtype, copy=False).astype(np.float64, copy=False)
        steps = moved - centers
        gain = float(np.einsum("i,ij,ij", sums.weights, steps, steps))
        return Move(moved, behind, gain, len(behind) - int(np.count_nonzero(behind)))

    def draw_rows(
        self,
        chunk: Chunk,
        uniforms: np.ndarray,
        closest: np.ndarray | None = None,
        floor: float = 0.0,
    ) -> Draw:
        density = np.ones(chunk.n_rows) if closest is None else closest + floor
        running = (density if chunk.weights is None else density * chunk.weights).cumsum()
        total = running[-1]
        if total == 0 and closest is not None:
            return self.draw_rows(chunk, uniforms)
        rows = running.searchsorted(np.minimum(uniforms * total, np.nextafter(total, 0)), "right")
        return Draw(rows, total / density[rows])

    def best_seed(
        self, chunk: Chunk, candidates: np.ndarray, closest: np.ndarray | None = None
    ) -> Seed:
        points = chunk.data[candidates]

        def reach(block: slice, points: np.ndarray) -> np.ndarray:
            squared = cdist(points, chunk.data[block], "sqeuclidean")
            return squared if closest is None else np.minimum(squared, closest[block])

        blocks = row_blocks(chunk.n_rows, len(points) + chunk.n_columns)
        costs = np.zeros(len(points))
        for block in blocks:
            last = reach(block, points)
            costs += (last if chunk.weights is None else last * chunk.weights[block]).sum(axis=1)
        best = costs.argmin()
        earlier = [reach(block, points[best, None])[0] for block in blocks[:-1]]
        return Seed(candidates[best, None], np.concatenate([*earlier, last[best]]))
