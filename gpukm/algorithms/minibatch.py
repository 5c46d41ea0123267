"""Mini-batch k-means: each centre is a running mean of the rows that it has been given."""

import statistics
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from gpukm.algorithms.sampling import host_weights, iter_batch_indices
from gpukm.protocols import Array, Backend, Chunk, Rows
from gpukm.protocols.centers import BatchStep, Nearest

# The cost is smoothed over this many batches, or this many rows per centre if that is more. A
# window that grew with n would make the number of steps grow with it.
_WINDOW_BATCHES, _WINDOW_ROWS_PER_CENTER = 12, 200
_FORGETTING = 5  # the batch of step t counts as t ** 5: early labels came from poor centres
_ROWS_PER_CENTER_BETWEEN_REASSIGNMENTS = 10
_MOST_REASSIGNED = 64
_STEPS_PER_DRAW = 32  # a GPU waits once for this many steps
_NEGLIGIBLE_LOSS = 0.25  # of an average cluster's cost


@dataclass
class RunningMeans:
    centers: Array  # (k, d) float64
    seen: np.ndarray  # (k,) the weight behind each centre
    cost: float = 0.0  # of the rows behind the centres, when they were assigned
    n_steps: int = 0

    def update(self, backend: Backend, sums: Nearest, dtype: np.dtype, unit_length: bool) -> float:
        """Take in one batch's sums, forgetting nothing, and return the batch's cost."""
        move = backend.move_centers(
            self.centers, sums, dtype, seen=self.seen, unit_length=unit_length
        )
        cost = float(backend.download(sums.cost)[0])
        self.record_step(BatchStep(move.centers, backend.download(move.seen), cost, move.gain), 1.0)
        return cost

    def record_step(self, step: BatchStep, keep: float) -> None:
        self.centers, self.seen = step.centers, step.seen
        self.cost, self.n_steps = keep * self.cost + step.cost, self.n_steps + 1

    def find_low_weight_centers(self, ratio: float) -> np.ndarray:
        return np.flatnonzero(self.seen < ratio * self.seen.max())

    def reassign(
        self, backend: Backend, batch: Chunk, ratio: float, rng: np.random.Generator
    ) -> None:
        """Move starved centres to costly rows, but only centres that would hardly be missed.

        A small cluster far from the others is starved too, and keeps its centre.
        """
        seen, starved = self.seen.copy(), self.find_low_weight_centers(ratio)
        if not len(starved):
            return
        starved = rng.permutation(starved)[:_MOST_REASSIGNED]
        centers = backend.download(self.centers).copy()
        gaps = cdist(centers[starved], centers, "sqeuclidean")
        row_weight = host_weights(backend, batch).mean()
        spare: list[int] = []
        for center, to_others in zip(starved.tolist(), gaps, strict=True):
            to_others[[center, *spare]] = np.inf
            loss = max(seen[center], row_weight) * to_others.min()
            if loss < _NEGLIGIBLE_LOSS * self.cost / len(seen):
                spare.append(center)
        if not spare:
            return
        closest = backend.nearest(batch, self.centers, distances=True).distances
        drawn = backend.download(backend.draw_rows(batch, rng.random(len(spare)), closest).rows)
        drawn = np.unique(drawn)
        spare = spare[: len(drawn)]
        centers[spare] = backend.download_rows(backend.take(batch, drawn))
        seen[spare] = row_weight
        self.centers, self.seen = backend.upload(centers), seen


def reassignment_due(n_steps: int, k: int, batch_size: int) -> bool:
    return n_steps % max(-(-_ROWS_PER_CENTER_BETWEEN_REASSIGNMENTS * k // batch_size), 5) == 0


def minibatch(
    rows: Rows,
    centers: np.ndarray,
    rng: np.random.Generator,
    *,
    batch_size: int,
    max_steps: int,
    tol: float,
    patience: int | None,
    reassignment_ratio: float,
    unit_length: bool,
    on_step: Callable[[], Any],
) -> tuple[RunningMeans, float, float]:
    """Step until the smoothed cost has not fallen for `patience` steps, or a step gains little.

    Also gives that smoothed cost and the median cost of the last batches, both scaled to all rows.
    """
    backend, k = rows.backend, len(centers)
    state = RunningMeans(backend.upload(centers), np.zeros(k))
    window = max(_WINDOW_BATCHES, _WINDOW_ROWS_PER_CENTER * k / batch_size)
    smoothing = 1 / max(min(window, rows.n_rows / batch_size), 1)
    smoothed, lowest, stalled = 0.0, np.inf, 0
    recent_costs: deque[float] = deque(maxlen=_WINDOW_BATCHES)
    for step, pool, indices in _iter_steps(rows, state, batch_size, max_steps, unit_length, rng):
        on_step()
        share = max(smoothing, 1 / state.n_steps)
        recent_costs.append(step.cost * rows.n_rows / len(indices))
        smoothed += share * (recent_costs[-1] - smoothed)
        if share == smoothing:  # an average of fewer batches could set a record by luck
            stalled = 0 if smoothed < lowest else stalled + 1
            lowest = min(lowest, smoothed)
        out_of_patience = patience is not None and stalled >= max(patience, 1)
        if state.n_steps >= max_steps or out_of_patience or step.gain < tol * step.cost:
            break
        is_due = reassignment_due(state.n_steps, k, batch_size)
        if is_due and len(state.find_low_weight_centers(reassignment_ratio)):
            state.reassign(backend, backend.take(pool, indices), reassignment_ratio, rng)
        del pool  # so that it is freed before the next one is gathered
    return state, smoothed, statistics.median(recent_costs)


def _iter_steps(
    rows: Rows,
    state: RunningMeans,
    batch_size: int,
    max_steps: int,
    unit_length: bool,
    rng: np.random.Generator,
) -> Iterator[tuple[BatchStep, Chunk, np.ndarray]]:
    """Advance `state` by a batch, and yield the step with the batch's pool and indices.

    The backend may run ahead. Its later steps are discarded if the caller changes the centers.
    """
    for pool, batch_indices in iter_batch_indices(rows, batch_size, rng, _STEPS_PER_DRAW):
        while len(batch_indices := batch_indices[: max_steps - state.n_steps]):
            previous_counts = state.n_steps + np.arange(len(batch_indices))
            keeps = (previous_counts / (previous_counts + 1)) ** _FORGETTING
            steps = rows.backend.iter_batch_steps(
                pool, batch_indices, keeps, state.centers, state.seen, unit_length
            )
            for step, keep in zip(steps, keeps.tolist(), strict=True):
                state.record_step(step, keep)
                yield step, pool, batch_indices[0]
                batch_indices = batch_indices[1:]
                if state.centers is not step.centers:
                    break
            del steps
        del pool
