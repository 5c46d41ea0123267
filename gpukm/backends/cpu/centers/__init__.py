"""Assignment, centre updates and seeding."""

import numpy as np

from gpukm.backends.cpu import pool
from gpukm.backends.cpu.centers import moves, seeding
from gpukm.backends.cpu.centers.assignment import Assignment
from gpukm.backends.cpu.centers.exact import own_distances
from gpukm.backends.cpu.centers.sums import COST, WEIGHT
from gpukm.backends.host_centers import HostCenters, Seed
from gpukm.protocols import Chunk
from gpukm.protocols.centers import Draw, Move, Nearest


class CpuCenters(HostCenters):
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
        centers = np.require(centers, np.float64, ["C", "W"])
        # Out of the cache while it changes, so that an interrupt cannot leave it half updated.
        state = chunk.cache.pop("nearest", None)
        if state is None or state.centers.shape != centers.shape:
            state = Assignment(chunk, centers)
        if sums or cost or not state.is_labelled_for(centers):
            state.update(chunk, centers, with_sums=sums or cost)

        closest = np.empty(chunk.n_rows if distances else 0)
        if distances:
            data, assigned = chunk.data, state.labels
            pool.run(
                lambda s: own_distances(data[s], centers, assigned[s], closest[s]), state.spans
            )
        found = Nearest(
            (state.labels.copy() if state.lasting else state.labels) if labels else None,
            closest if distances else None,
            state.table[:, WEIGHT].copy() if sums else None,
            state.table[:, : chunk.n_columns].copy() if sums else None,
            state.table[:, COST:WEIGHT].sum().reshape(1) if cost else None,
        )
        if state.lasting:
            state.centers = centers.copy()  # the caller may change its own
            chunk.cache["nearest"] = state
        return found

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
        moved, single = np.empty(centers.shape), dtype == np.float32
        gain = moves.move(centers, sums.weights, sums.offsets, behind, single, unit_length, moved)
        return Move(moved, behind, gain, len(behind) - int(np.count_nonzero(behind)))

    def draw_rows(
        self,
        chunk: Chunk,
        uniforms: np.ndarray,
        closest: np.ndarray | None = None,
        floor: float = 0.0,
    ) -> Draw:
        weights = np.empty(0) if chunk.weights is None else chunk.weights
        if closest is not None:
            rows, total = seeding.draw(weights, closest, floor, uniforms)
            if total > 0:
                return Draw(rows, total / (closest[rows] + floor))
        density = np.ones(chunk.n_rows) if chunk.weights is None else weights
        rows, total = seeding.draw(weights[:0], density, 0, uniforms)
        return Draw(rows, np.full(len(rows), total))

    def best_seed(
        self, chunk: Chunk, candidates: np.ndarray, closest: np.ndarray | None = None
    ) -> Seed:
        tiles = chunk.cache.get("tiles") or seeding.make_tiles(chunk)
        if tiles.values.nbytes + tiles.weights.nbytes <= chunk.cache_bytes:
            chunk.cache["tiles"] = tiles
        closest = np.full(chunk.n_rows, np.inf) if closest is None else closest
        best, nearer = seeding.best_candidate(tiles, candidates, closest)
        return Seed(candidates[best, None], nearer)
