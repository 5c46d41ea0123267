"""Center primitives that the host backends compose from their inner loops."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpukm.protocols import Chunk
from gpukm.protocols.centers import BatchStep, LloydSteps

_SAMPLED_SCORES_PER_RESULT = 256


class Seed(NamedTuple):
    """The result of a host backend's `best_seed(chunk, candidates, closest)`."""

    row: np.ndarray  # (1,) int64: the first candidate that leaves the least weighted `closest`
    closest: np.ndarray  # (n,) float64, squared distance to the nearest seed, this one included


def find_highest_scores(
    scores: np.ndarray, weights: np.ndarray | None, count: int, floor: float
) -> tuple[np.ndarray, np.ndarray]:
    """The primitive of this name, for scores and weights on the host."""
    if weights is not None:
        scores = np.where(weights > 0, scores, floor)
    # Any distinct scores put a threshold under the highest ones, which spares sorting them all.
    sampled = np.unique(scores[:: max(1, len(scores) // (_SAMPLED_SCORES_PER_RESULT * count))])
    threshold = sampled[-count] if len(sampled) >= count else floor
    eligible = np.flatnonzero((scores >= threshold) & (scores > floor))
    distinct, first = np.unique(scores[eligible], return_index=True)
    return distinct[::-1][:count].copy(), eligible[first[::-1][:count]]


class HostCenters:
    def run_lloyd_steps(
        self, chunk: Chunk, centers: np.ndarray, max_steps: int, min_gain: float, unit_length: bool
    ) -> LloydSteps:
        """The host has no waits to save, so it leaves every step to the caller."""
        return LloydSteps(centers, np.inf, 0, True)

    def iter_batch_steps(
        self: Any,
        pool: Chunk,
        batch_indices: np.ndarray,
        keeps: np.ndarray,
        centers: np.ndarray,
        seen: np.ndarray,
        unit_length: bool,
    ) -> Iterator[BatchStep]:
        for indices, keep in zip(batch_indices, keeps.tolist(), strict=True):
            sums = self.nearest(self.take(pool, indices), centers, sums=True, cost=True)
            centers, seen, gain, _ = self.move_centers(
                centers, sums, pool.dtype, seen=seen, keep=keep, unit_length=unit_length
            )
            yield BatchStep(centers, seen, float(sums.cost[0]), gain)

    def replace_centers(
        self, centers: np.ndarray, indices: np.ndarray, points: np.ndarray
    ) -> np.ndarray:
        replaced = centers.copy()
        replaced[indices] = points
        return replaced

    def choose_seeds(self: Any, chunk: Chunk, uniforms: np.ndarray) -> np.ndarray:
        seeds, closest = [], None
        for step, trial_uniforms in enumerate(uniforms):
            trials = self.draw_rows(chunk, trial_uniforms if step else trial_uniforms[:1], closest)
            row, closest = self.best_seed(chunk, trials.rows, closest)
            seeds.append(row)
        return np.concatenate(seeds)

    def choose_farthest_seeds(self: Any, chunk: Chunk, uniform: float, k: int) -> np.ndarray:
        has_weight = True if chunk.weights is None else chunk.weights > 0
        seeds, closest = [self.draw_rows(chunk, np.array([uniform])).rows], None
        while len(seeds) < k:
            closest = self.best_seed(chunk, seeds[-1], closest).closest
            seeds.append(np.where(has_weight, closest, -1).argmax(0, keepdims=True))
        return np.concatenate(seeds)

    def find_highest_scores(
        self, chunk: Chunk, scores: np.ndarray, count: int, floor: float
    ) -> tuple[np.ndarray, np.ndarray]:
        return find_highest_scores(scores, chunk.weights, count, floor)
